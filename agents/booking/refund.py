"""Look up a booking's charge, ask two operators, refund."""

from typing import Any, Literal, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command

from consistency import Policy, idempotent_call, request_approval

from . import provider
from .graph import money


class Input(TypedDict, total=False):
    charge_id: str


class Refund(Input, total=False):
    status: Literal["nothing_to_refund", "awaiting_approval", "rejected", "approved", "refunded"]
    refund: dict[str, Any]
    refund_id: str | None


async def look_up(state: Input) -> Command[Literal["approve"]]:
    charge = await provider.find_charge(str(state.get("charge_id", "")).strip())
    if not charge or not charge["refundable_cents"]:
        return Command(update={"status": "nothing_to_refund", "refund": {}, "refund_id": None})
    refund = {
        "charge_id": charge["id"],
        "amount_cents": charge["refundable_cents"],
        "currency": charge["currency"],
    }
    update = {"status": "awaiting_approval", "refund": refund, "refund_id": None}
    return Command(update=update, goto="approve")


def approve(state: Refund) -> Command[Literal["pay_back"]]:
    """For a partial refund, an operator lowers the amount."""
    refund = state["refund"]
    most = money(refund["amount_cents"], refund["currency"])
    description = f"Refund up to {most} of {refund['charge_id']}."
    decision = request_approval(
        "refund", refund, description=description, policy=Policy(approvals=2)
    )
    if not decision.approved:
        return Command(update={"status": "rejected"})
    return Command(update={"status": "approved", "refund": decision.args}, goto="pay_back")


@idempotent_call(name="refund", approval="refund", on_unknown="retry")
async def send_refund(**refund: Any) -> str:
    return await provider.create("/refunds", refund)


async def pay_back(state: Refund) -> Refund:
    return {"status": "refunded", "refund_id": await send_refund(**state["refund"])}


builder = StateGraph(Refund, input_schema=Input)
builder.add_node(look_up)
builder.add_node(approve)
builder.add_node(pay_back)
builder.add_edge(START, "look_up")
graph = builder.compile(name="refund")
