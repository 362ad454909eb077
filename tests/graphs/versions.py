"""Graphs with a past. `payout` is at version 2 while the file `$VERSION_2` exists."""

import os
from pathlib import Path
from typing import NotRequired, TypedDict

from langgraph.graph import START, StateGraph

from consistency import ConvertField, Policy, RenameField, request_approval, versioned

BANKS = {"4111-1111-1111-1111": "first", "4222-2222-2222-2222": "second"}


def one_step(schema, node):
    return StateGraph(schema).add_node("work", node).add_edge(START, "work").compile()


class Checkout(TypedDict):
    cents: int
    discount_cents: NotRequired[int]
    charged: NotRequired[int]


checkout = versioned(
    one_step(Checkout, lambda state: {"charged": state["cents"] - state.get("discount_cents", 0)}),
    {1: RenameField("discount", "discount_cents")},
)
chat = one_step(TypedDict("Chat", {"text": str}), lambda state: None)


def pay(state):
    decision = request_approval("pay", {"amount": state["amount"]}, policy=Policy(approvals=2))
    return {"paid": decision.args["amount"] if decision else 0}


def known_card(card):
    return BANKS[card] and card


def payout():
    version = 2 if Path(os.environ["VERSION_2"]).exists() else 1
    card = "card" if version == 1 else "card_number"
    graph = one_step(TypedDict("Payout", {"amount": int, card: str, "paid": NotRequired[int]}), pay)
    changes = [
        ConvertField("amount", lambda amount: int(amount) * 100),
        RenameField("card", "card_number"),
        ConvertField("card_number", known_card),
    ]
    return graph if version == 1 else versioned(graph, {1: changes})
