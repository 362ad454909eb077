"""Graphs that pay in every way, between two places at which a test can hold them."""

from pathlib import Path

from consistency import idempotent_call, idempotent_node, request_approval
from tests.graphs.effects import chain, charge, pays, send, setting, ship, wait_for_file, waits


def begins(state):
    with Path(setting("journal") + ".begun").open("a") as marks:
        marks.write(".")
    wait_for_file(".begin")
    return {"log": ["begun"]}


@idempotent_call(key_fields=["order"], scope="global")
def invoice(order):
    return send("invoice")


def ships(state):
    return {"log": [ship(state["order"]), invoice(setting("journal")), "long " * 100]}


def reviews(state):
    request_approval("pay", {"order": state["order"], "card": "4242-4242"})


def notes(state):
    return {"log": ["noted"]}


shop = chain(begins, idempotent_node(charge), pays, ships, waits, notes)
reviewed = chain(reviews, pays)
harmless = chain(notes)
