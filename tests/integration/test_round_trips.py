"""Statements that are left out or set apart for speed, and what must still hold."""

import asyncio
import operator
from typing import Annotated

import pytest
from langgraph.types import interrupt

from consistency.checkpoints import steps
from consistency.connections import postgres
from tests.support.holds import StoredThread, config_for, new_connection, put
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

Log = state(log=Annotated[list, operator.add])


def noting(name):
    return lambda _: {"log": [name]}


async def test_a_subgraph_is_looked_for_only_when_it_may_have_run_before(monkeypatch):
    asked, newest = [], steps.newest

    async def counting(thread, ns, *args, **kwargs):
        asked.append(ns.partition(":")[0])
        return await newest(thread, ns, *args, **kwargs)

    monkeypatch.setattr(steps, "newest", counting)
    ran = []
    asking = {"work": lambda _: ran.append(1), "ask": lambda _: {"log": [interrupt("?")]}}
    thread = Thread(
        graph_of(Log, {"quick": graph_of(Log, {"a": noting("a")}), "slow": graph_of(Log, asking)})
    )

    assert await thread.run({"log": []}) is None
    assert await thread.run(resume="yes") is None

    assert "quick" not in asked
    assert (await thread.values())["log"][-1] == "yes"
    assert ran == [1]


async def test_a_new_subgraph_is_found_once_it_has_stored_something():
    saver = StoredThread().saver()
    parents = {"": (await put(saver, n=1))["configurable"]["checkpoint_id"]}
    caller = {"checkpoint_map": parents, "__pregel_task_id": "task"}
    inner = config_for(saver, checkpoint_ns="inner:task", **caller)
    assert await saver.aget_tuple(inner) is None

    await put(saver, inner, n=2)

    assert (await saver.aget_tuple(inner)).checkpoint["channel_values"] == {"n": 2}


@pytest.mark.parametrize("ns", [None, "user:alice"])
async def test_a_subgraph_with_its_own_memory_keeps_it_from_run_to_run(ns):
    inner = graph_of(Log, {"a": noting("a")}, checkpointer=None if ns else True)

    async def call(_, config):
        if ns:
            config = config | {"configurable": config["configurable"] | {"checkpoint_ns": ns}}
        return {"log": [len((await inner.ainvoke({"log": []}, config))["log"])]}

    thread = Thread(graph_of(Log, {"call": call}))
    for _ in range(2):
        assert await thread.run({"log": []}) is None

    assert (await thread.values())["log"] == [1, 2]


async def test_slow_searches_keep_no_other_statement_waiting():
    with new_connection() as blocker:
        blocker.execute("SELECT pg_advisory_lock(7)")
        slow = "SELECT FROM pg_advisory_xact_lock_shared(7)"
        searches = asyncio.gather(*(postgres.search(slow) for _ in range(postgres.POOL_SIZE)))
        await asyncio.sleep(0)

        assert (await postgres.fetch_one("SELECT 1 AS one")).one == 1

    await searches
