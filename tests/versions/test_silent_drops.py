import operator
from typing import Annotated

import pytest
from langgraph.graph import START
from langgraph.types import Command, Send

from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

State = state(amount=int, paid=int)


def pay(_):
    return {"paid": 1}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            {"paid": 9, "amuont": 1},
            "returned the key 'amuont', which is not in the state. The nearest is 'amount'",
        ),
        (Command(update={"paid": 9, "amuont": 1}), "returned the key 'amuont'"),
        (
            Command(update={"paid": 9}, goto="pya"),
            "goes to 'pya', which is not a node. The nearest is 'pay'",
        ),
        ([Command(goto=[Send("pya", {})])], "goes to 'pya'"),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
async def test_dropped_key_or_edge_fails_the_run_before_any_write(result, message, is_nested):
    graph = graph_of(State, {"check": lambda _: result, "pay": pay})
    thread = Thread(graph_of(State, {"inner": graph}) if is_nested else graph)
    assert f"Node 'check' {message}" in await thread.run({"amount": 5})
    assert await thread.values() == {"amount": 5}


async def test_router_that_names_no_node_fails_and_can_be_retried_once_fixed():
    def routed_to(target):
        nodes = {"check": lambda _: {"amount": 6}, "pay": pay}
        return graph_of(State, nodes, [(START, "check"), ("check", lambda _: target)])

    thread = Thread(routed_to("pya"))
    assert "Node 'check' goes to 'pya'" in await thread.run({"amount": 5})
    thread.deploy(routed_to("pay"))
    assert await thread.retry() is None
    assert await thread.values() == {"amount": 6, "paid": 1}


async def test_private_and_ignored_keys_are_exempt():
    inner = graph_of(state(amount=int, private=int), {"work": lambda _: {"private": 1}})
    nodes = {"inner": inner, "called": lambda s: inner.invoke(s), "noisy": lambda _: {"debug": 1}}
    thread = Thread(graph_of(State, nodes), ignore_keys=["debug"])
    assert await thread.run({"amount": 5, "unknown_to_the_graph": 1}) is None


def clashing(paid):
    nodes = {"card": pay, "voucher": pay}
    return graph_of(state(amount=int, paid=paid), nodes, [(START, "card"), (START, "voucher")])


@pytest.mark.parametrize("repair", ["reducer", "edit", "input"])
async def test_parallel_write_conflict_names_both_nodes_and_can_be_repaired(repair):
    thread = Thread(clashing(int))
    assert "Nodes 'card' and 'voucher' wrote 'paid'" in await thread.run({"amount": 5})
    assert await thread.values() == {"amount": 5}
    if repair == "reducer":
        thread.deploy(clashing(Annotated[int, operator.add]))
        assert await thread.retry() is None
    elif repair == "edit":
        assert await thread.run(edit={"values": {"paid": 2}, "as_node": "card"}) is None
    else:
        thread.deploy(graph_of(State, {"card": lambda _: {"paid": 2}, "voucher": lambda _: None}))
        assert await thread.run({"amount": 5}) is None
    assert await thread.values() == {"amount": 5, "paid": 2}
