"""Graphs that wait for a file, and one that fails on request."""

import logging
import os
import time
from pathlib import Path
from typing import TypedDict

from langgraph.graph import START, StateGraph

from consistency import idempotent_node


class Job(TypedDict, total=False):
    folder: str
    fails: bool
    worker: int


def wait_for_release(state):
    with Path(state["folder"], "calls").open("a") as calls:
        calls.write(f"{os.getpid()}\n")
    while not Path(state["folder"], "release").exists():
        time.sleep(0.02)
    return {"worker": os.getpid()}


def check(state):
    logging.getLogger("shop").warning('Checking "stock"\nnow')
    if state["fails"]:
        raise LookupError("Out of stock.")


def only(name, node):
    return StateGraph(Job).add_node(name, node).add_edge(START, name).compile()


slow = only("fetch_prices", wait_for_release)
charging = only("charge", idempotent_node()(wait_for_release))
checked = only("check", check)
