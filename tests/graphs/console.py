"""A support agent that looks an order up, refunds it and sends a receipt."""

import asyncio
import uuid
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.config import get_stream_writer
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import interrupt
from pydantic import SecretStr, TypeAdapter

from consistency import Policy, idempotent_node, request_approval


class Case(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    order: str
    card_number: str
    amount: int
    payee: dict
    # A folder. The mail server is down while it holds `down`, and slow while it holds `slow`.
    # With `stammer`, the model breaks off in the middle of the card's number.
    world: str


def look_up(state):
    call = {"id": "1", "name": "find_order", "args": {"order": state["order"]}}
    found = ToolMessage("Delivered damaged. Paid 84 EUR.", tool_call_id="1", name="find_order")
    return {"amount": 84, "messages": [AIMessage("", tool_calls=[call]), found]}


def review(state):
    card = state["card_number"]
    args = {"amount": state["amount"], "payee": {"name": "Customer", "card_number": card}}
    return request_approval("refund", args, description=f"Refund to card {card}").args


@idempotent_node()
def refund(state):
    with Path(state["world"], "refunds").open("a") as refunds:
        refunds.write(f"{state['amount']}\n")
    return {"messages": [AIMessage(f"I have refunded 84 EUR to {state['card_number']}.")]}


@idempotent_node(key_fields=["order"], scope="global")
def refund_once(state):
    return {"messages": [AIMessage(f"Refunded to {state['card_number']}.")]}


async def send_receipt(state):
    get_stream_writer()(f"Sending the receipt for {state['card_number']}")
    words = f"Your card {state['card_number']} is refunded"
    draft = FakeListChatModel(
        responses=[words[:26] if Path(state["world"], "stammer").exists() else words]
    )
    await draft.ainvoke("Write the receipt.")
    while Path(state["world"], "slow").exists():
        await asyncio.sleep(0.05)
    if Path(state["world"], "down").exists():
        raise ConnectionError(f"The mail server refused the receipt for {state['card_number']}.")
    if state["order"] == "none":
        raise LookupError("There is no address for that order.")
    return {"messages": [AIMessage("The receipt is on its way.")]}


def build(review):
    builder = StateGraph(Case).add_node(look_up).add_node("review", review)
    builder.add_node(refund).add_node(send_receipt).add_edge(START, "look_up")
    builder.add_conditional_edges(
        "look_up",
        lambda s: "review" if s["order"].startswith("B") else "refund",
        ["review", "refund"],
    )
    builder.add_edge("review", "refund").add_edge("refund", "send_receipt")
    return builder.add_edge("send_receipt", END).compile()


def review_by_card(state):
    return request_approval(f"refund {state['card_number']}", {"amount": state["amount"]}).args


def review_under_policy(state):
    return request_approval("refund", {"amount": state["amount"]}, policy=Policy()).args


# No input holds this card, so only the state can tell that it is a secret.
STORED_CARD = "5500-6666-7777-1234"
CARD_IN_SCHEMA = "3400-8888-9999-0005"


def fetch_card(state):
    if state["order"] == "wrapped":
        return {"payee": {"token": SecretStr(STORED_CARD)}}
    notes = "A regular customer. " * (50 if state["order"] == "long" else 1)
    return {"payee": {"notes": notes, "card_number": STORED_CARD}}


def charge(state):
    if state["order"] == "cut":  # Pydantic leaves out the middle of what it quotes.
        TypeAdapter(int).validate_python(
            f"Charge {STORED_CARD}, and no other than {STORED_CARD} at once"
        )
    if state["order"] == "long message":  # Its first 10,000 characters are stored.
        raise PermissionError("x" * 9990 + STORED_CARD)
    if state["order"] == "long traceback":  # Its last 50,000 are, with LangGraph's note.
        note = f"\nDuring task with name 'charge' and id '{uuid.uuid4()}'\n"
        raise PermissionError("x" * 10_000 + STORED_CARD + "x" * (49_990 - len(note)))
    raise PermissionError(f"The bank refused {STORED_CARD}.")


def choose_card(state):
    if state["order"] == "long name":  # Its first 120 characters are stored.
        return request_approval("x" * 110 + STORED_CARD, {}).args
    choice = {"enum": [CARD_IN_SCHEMA, STORED_CARD, "cash"], "description": f"Was {STORED_CARD}."}
    new_card = {"type": "string", "default": CARD_IN_SCHEMA}
    schema = {"type": "object", "properties": {"pay_to": choice, "card_number": new_card}}
    return {"payee": interrupt("Where to?", response_schema=schema)}


def extend(old, writes):
    return [*old, *(item for write in writes for item in write)]


class Logged(TypedDict, total=False):
    order: str
    amount: int
    log: Annotated[list, DeltaChannel(extend)]
    snapshotted: Annotated[list, DeltaChannel(extend, snapshot_frequency=15)]


def note_down(state):
    """Writes the card once, in the field that the order names, and then 19 other entries."""
    count = state.get("amount", 0)
    entry = count or {"notes": "A regular customer. " * 50, "card_number": STORED_CARD}
    return {state["order"]: [entry], "amount": count + 1}


logged = (
    StateGraph(Logged)
    .add_node(note_down)
    .add_node("charge", charge)
    .add_edge(START, "note_down")
    .add_conditional_edges("note_down", lambda s: "note_down" if s["amount"] < 20 else "charge")
    .compile()
)
choosing = (
    StateGraph(Case).add_sequence([fetch_card, choose_card]).add_edge(START, "fetch_card").compile()
)

charging = StateGraph(Case).add_sequence([fetch_card, charge]).add_edge(START, "fetch_card")
stored = charging.compile()
stored_inside = (
    StateGraph(Case).add_node("inner", charging.compile()).add_edge(START, "inner").compile()
)
support = build(review)
governed = build(review_under_policy)
by_card = build(review_by_card)
nested = StateGraph(Case).add_node("inner", build(review)).add_edge(START, "inner").compile()
keyed = StateGraph(Case).add_node(refund_once).add_edge(START, "refund_once").compile()
