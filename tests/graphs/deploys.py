"""One graph at the version in `$PAYMENTS_VERSION`, for old and new processes side by side."""

import operator
import os
import sys
import time
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from consistency import AddField, ConvertField, RenameField, RenameNode, versioned

VERSION = int(os.environ.get("PAYMENTS_VERSION", 1))
FIELD, NODE = ("amount", "review") if VERSION == 1 else ("cents", "confirm")


def to_cents(amount):
    """While there is a file named after the amount, it hangs, and says in which process."""
    trap = Path(os.environ["PAYMENTS_TRAPS"]) / str(amount)
    if trap.exists() and "worker" in sys.argv:
        trap.write_text(str(os.getpid()))
        while trap.exists():
            time.sleep(0.02)
    if trap.with_suffix(".bad").exists():
        raise ValueError(f"Cannot convert {amount}")
    return amount * 100


def review(state):
    interrupt("Pay?")
    return {"paid": [[VERSION, state[FIELD]]]}


fields = {FIELD: int, "paid": Annotated[list, operator.add]}
if VERSION > 1:
    fields["currency"] = str
builder = StateGraph(TypedDict("Payment", fields))
builder.add_node(NODE, review).add_node("price", lambda state: {"paid": ["priced"]})
graph = builder.add_edge(START, NODE).add_edge(START, "price").compile()
if VERSION > 1:
    migrations = {
        1: [RenameField("amount", "cents"), ConvertField("cents", to_cents)],
        2: [AddField("currency", "EUR"), RenameNode("review", "confirm")],
    }
    graph = versioned(graph, migrations)
