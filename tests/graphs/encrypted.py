import os
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from consistency import idempotent_node, versioned


class Payment(TypedDict):
    card: str
    receipt: str
    answers: list[str]


@idempotent_node(key_fields=["card"])
def charge(state):
    return {"receipt": state["card"]}


def ask(state):
    return {"answers": [interrupt({"card": state["card"]}) for _ in range(3)]}


builder = StateGraph(Payment).add_sequence([charge, ask]).add_edge(START, "charge")
card = versioned(builder.compile(), {1: []} if "CARD_VERSION" in os.environ else {})
