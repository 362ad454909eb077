"""Statements that are left out or set apart for speed, and what must still hold."""

import asyncio
import itertools
import operator
from typing import Annotated

import pytest
from langgraph.graph import START
from langgraph.types import interrupt

from consistency.base.connections import postgres
from consistency.storage.checkpoints import blob_cache, queries
from consistency.storage.encoding.steps import MissingRows
from portal import searching
from tests.support.holds import StoredThread, config_for, new_connection, noise, put, sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

Log = state(log=Annotated[list, operator.add])


def noting(name):
    return lambda _: {"log": [name]}


async def test_a_subgraph_is_looked_for_only_when_it_may_have_run_before(monkeypatch):
    asked, newest = [], queries.newest

    async def counting(thread, ns, *args, **kwargs):
        asked.append(ns.partition(":")[0])
        return await newest(thread, ns, *args, **kwargs)

    monkeypatch.setattr(queries, "newest", counting)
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


async def test_a_question_whose_answer_waits_behind_another_is_not_asked_again():
    nodes = dict.fromkeys("ab", lambda _: {"log": [interrupt("?")]})
    thread = Thread(graph_of(Log, nodes, [(START, "a"), (START, "b")]))
    assert await thread.run({"log": []}) is None

    for question in await thread.questions():
        await thread.send(resume={question.interrupt_id: question.nodes[0]})
    await thread.work()

    assert sorted((await thread.values())["log"]) == ["a", "b"]
    assert thread.count("pendingaction") == 2


async def read(thread):
    reader = thread.reader()
    return (await reader.aget_tuple(config_for(reader))).checkpoint["channel_values"]


async def test_reading_again_fetches_only_the_new_parts_of_a_state(monkeypatch):
    thread, pages = StoredThread(), [noise(n) for n in range(17)]
    saver, fetch, fetched = thread.saver(), postgres.fetch, []

    async def counting(statement, **params):
        rows = await fetch(statement, **params)
        fetched.extend(rows if statement is queries.BLOB_TREES else ())
        return rows

    monkeypatch.setattr(postgres, "fetch", counting)
    for count, new_blobs in [(16, 18), (16, 0), (17, 1), (8, 0)]:
        await put(saver, pages=pages[:count])
        fetched.clear()
        assert await read(thread) == {"pages": pages[:count]}
        assert len(fetched) == new_blobs


async def test_what_was_read_lately_stands_in_for_no_other_threads_rows_and_no_writers():
    one, other = StoredThread(), StoredThread()
    for thread in (one, other):
        await put(thread.saver(), page=noise(1))
    assert await read(one) == {"page": noise(1)}
    sql("DELETE FROM consistency_blob WHERE thread_id IN (%s, %s)", one.key, other.key)

    for config in (other.reading(), one.writing()):
        with pytest.raises(MissingRows):
            await config["configurable"]["__pregel_checkpointer"].aget_tuple(config)


async def test_one_large_state_does_not_push_out_the_others():
    thread = StoredThread()
    await put(thread.saver(), page="x" * (blob_cache.LARGEST + 1))
    before = blob_cache._cache().currsize

    assert len((await read(thread))["page"]) == blob_cache.LARGEST + 1
    assert blob_cache._cache().currsize == before


@pytest.mark.parametrize("total", [0, 4, 5, 6, *range(103, 109), 300])
@pytest.mark.parametrize("offset", [0, 2, 500])
async def test_a_page_knows_the_total_however_far_off_the_end_is(total, offset):
    query = "SELECT n FROM generate_series(1, %(total)s::int) AS n"

    rows, counted = await searching.page(query, {"total": total}, "n DESC", 5, offset)

    assert [row.n for row in rows] == list(range(total, 0, -1))[offset : offset + 5]
    assert counted == total


async def test_statements_that_follow_each_other_use_the_same_connection():
    async def backend():
        return (await postgres.fetch_one("SELECT pg_backend_pid() AS pid, pg_sleep(0.002)")).pid

    while len(set(await asyncio.gather(backend(), backend()))) < 2:
        pass

    # The pool may still be growing, and a new connection counts as the last to come back.
    used = [await backend() for _ in range(10)]
    assert any(one == other for one, other in itertools.pairwise(used))


async def test_slow_searches_keep_no_other_statement_waiting():
    with new_connection() as blocker:
        blocker.execute("SELECT pg_advisory_lock(7)")
        slow = "SELECT FROM pg_advisory_xact_lock_shared(7)"
        searches = asyncio.gather(*(postgres.search(slow) for _ in range(postgres.POOL_SIZE)))
        await asyncio.sleep(0)

        assert (await postgres.fetch_one("SELECT 1 AS one")).one == 1

    await searches
