"""The graphs of the committed database dump. Add versions; never change what the old ones did."""

import os
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import interrupt

from consistency import ConvertField, RenameNode, idempotent_call, request_approval, versioned

VERSION = int(os.environ["STORED_VERSION"])


def extend(log, writes):
    return [*log, *(item for write in writes for item in write)]


class Order(TypedDict, total=False):
    card: str
    messages: Annotated[list, add_messages]
    log: Annotated[list, DeltaChannel(extend)]
    amount: Decimal
    receipt: str
    answers: list
    # The versions that it has been migrated to.
    versions: list[int]


@idempotent_call(key_fields=["card"])
def charge(card):
    with Path(os.environ["STORED_CHARGES"]).open("a") as charges:
        charges.write(f"{card}\n")
    return f"receipt for {card}"


def price(state):
    if state["card"].startswith("declined"):
        raise ValueError(state["card"])
    reply = AIMessage(f"Charging {state['card']}. " * 20)
    return {"amount": Decimal("19.90"), "messages": [reply], "log": ["priced"], "versions": []}


def pay(state):
    """Paused after its effect, so that each answer replays that."""
    receipt = charge(state["card"])
    first = interrupt({"card": state["card"]})
    decision = request_approval("ship", {"card": state["card"]}, description=state["card"])
    return {"receipt": receipt, "answers": [first, decision.approved], "log": ["paid"]}


def noting(version):
    return ConvertField("versions", lambda versions: [*versions, version])


MIGRATIONS = {1: [noting(2)], 2: [noting(3), RenameNode("pay", "settle")]}
builder = StateGraph(Order).add_sequence([price, ("pay" if VERSION < 3 else "settle", pay)])
builder.add_edge(START, "price")
orders = versioned(builder.compile(), {old: MIGRATIONS[old] for old in range(1, VERSION)})

inner = StateGraph(Order).add_node(price).add_edge(START, "price")
outer = StateGraph(Order).add_node("inner", inner.compile(interrupt_before=["price"]))
gated = outer.add_edge(START, "inner").compile()
