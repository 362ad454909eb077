"""Graphs for the inbox's page, beside those of `pauses.py`."""

import operator
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, Field

from consistency import Policy, idempotent_node, request_approval


class Refund(MessagesState, total=False):
    given: dict[str, Any]
    amount: Decimal | None
    done: Annotated[list, operator.add]


def review(state):
    given = state["given"]
    args = {"amount": Decimal("19.90"), "customer": given["customer"], "notify": True}
    policy = Policy(**given["policy"]) if "policy" in given else None
    decision = request_approval(
        "refund", args, description="Refund a broken kettle.", policy=policy
    )
    amount = decision.args["amount"] if decision.approved else None
    return {"amount": amount, "done": [[repr(amount), decision.by, decision.comment]]}


@idempotent_node()
def pay(state):
    return {"done": [f"paid {state['amount']}"]}


builder = StateGraph(Refund).add_node(review).add_node(pay).add_edge(START, "review")
builder.add_conditional_edges("review", lambda state: "pay" if state["amount"] else "__end__")
refunds = builder.compile()


class Trip(BaseModel):
    seats: int = Field(description="How many people travel.")
    budget: Decimal
    cabin: Literal["economy", "business"]
    note: str | None = None


class Planning(TypedDict, total=False):
    done: Any


def plan(state):
    return {"done": repr(interrupt("Plan the trip.", response_schema=Trip))}


trip = StateGraph(Planning).add_node(plan).add_edge(START, "plan").compile()


def draft(state):
    request = {
        "action_request": {"action": "send_email", "args": {"to": "a@example.com"}},
        "config": {"allow_accept": True, "allow_edit": True, "allow_ignore": True},
    }
    return {"done": interrupt([request])}


inbox = StateGraph(Planning).add_node(draft).add_edge(START, "draft").compile()
