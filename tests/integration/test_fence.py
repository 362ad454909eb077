"""Only the thread's current holder writes, and no write is harmed by another in its statement."""

import asyncio

import psycopg
import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from consistency.base.connections import postgres
from consistency.base.locks.errors import FencedOut
from consistency.base.locks.fence import Fence
from consistency.records.incidents import counting
from consistency.storage.checkpoints import commit
from consistency.storage.checkpoints.saver import FencedSaver
from tests.support.holds import (
    HEAD,
    TAKE,
    StoredThread,
    head_values,
    new_connection,
    noise,
    put,
    sql,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def statements(monkeypatch):
    sent, fetch = [], postgres.fetch

    async def noting(statement, **params):
        sent.append(statement)
        return await fetch(statement, **params)

    monkeypatch.setattr(postgres, "fetch", noting)
    return sent


def until_a_statement_waits_for_a_row():
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = %s"
    name = sql("SELECT current_database() AS name")[0].name
    return asyncio.to_thread(wait_for, lambda: sql(waiting, name), 5)


async def test_stale_fence_changes_nothing():
    thread = StoredThread()
    stale = thread.saver()
    first = await put(stale, text=noise(1))
    await put(stale, first, text=noise(2))
    before = thread.stored_bytes()
    thread.saver()

    for change in (
        lambda saver: put(saver, first, text=noise(3)),
        lambda saver: saver.aput_writes(first, [("text", noise(4))], "task"),
        lambda saver: saver.adelete_thread("t"),
        lambda saver: saver.adelete_for_runs(thread.runs),
        lambda saver: saver.aprune(["t"]),
        lambda saver: saver.acopy_thread("t", "t"),
    ):
        for hold in (stale.fences["t"], Fence(thread.key)):
            with pytest.raises(FencedOut):
                await change(FencedSaver({"t": hold}))

    assert thread.stored_bytes() == before


async def test_write_that_meets_an_uncommitted_takeover_is_refused():
    thread = StoredThread()
    saver = thread.saver()

    with new_connection() as takeover, takeover.transaction():
        takeover.execute(TAKE, [thread.key])
        write = asyncio.gather(put(saver, text=noise(1)), return_exceptions=True)
        await until_a_statement_waits_for_a_row()

    assert isinstance((await write)[0], FencedOut)
    assert thread.stored_bytes() == b""


async def test_takeover_waits_for_a_write_that_is_under_way():
    thread = StoredThread()
    saver = thread.saver()

    with new_connection() as takeover:
        async with postgres.transaction():
            change = commit.Commit(saver.fences["t"])
            assert await commit._send([change]) == [True]
            taken = asyncio.create_task(asyncio.to_thread(takeover.execute, TAKE, [thread.key]))
            await until_a_statement_waits_for_a_row()
        await taken


async def test_each_write_is_one_statement(statements):
    saver = StoredThread().saver()

    first = await put(saver, items=[noise(n) for n in range(100)])
    await saver.aput_writes(first, [("items", [noise("new")]), ("other", 1)], "task")
    await put(saver, first, items=[noise(n) for n in range(101)])

    assert statements == [commit.COMMIT] * 3


async def test_concurrent_runs_share_a_statement_in_which_a_stale_one_fails_alone(statements):
    threads = [StoredThread() for _ in range(10)]
    savers = [thread.saver() for thread in threads]
    threads[3].saver()
    # Another thread's fence, current and in the same statement, is no right to this thread.
    savers[7] = FencedSaver({"t": Fence(threads[7].key, savers[0].fences["t"].number)})

    results = await asyncio.gather(
        *(put(saver, text=noise(n)) for n, saver in enumerate(savers)), return_exceptions=True
    )

    assert [each for each in statements if each != counting.COUNT] == [commit.COMMIT]
    for n, thread in enumerate(threads):
        if n in (3, 7):
            assert isinstance(results[n], FencedOut)
            assert thread.stored_bytes() == b""
        else:
            assert await head_values(thread) == {"text": noise(n)}


async def test_malformed_change_fails_alone():
    threads = [StoredThread() for _ in range(5)]
    ids = ["a", "b", "no\0text", "d", "e"]

    results = await asyncio.gather(
        *(put(t.saver(), None, id, text=noise(id)) for t, id in zip(threads, ids, strict=True)),
        return_exceptions=True,
    )

    assert isinstance(results[2], psycopg.DataError)
    assert [bool(thread.stored_bytes()) for thread in threads] == [True, True, False, True, True]


async def test_failed_task_write_stops_the_next_checkpoint():
    saver = StoredThread().saver()
    first = await put(saver, n=1)

    with pytest.raises(psycopg.DataError):
        await saver.aput_writes(first, [("no\0text", 1)], "task")

    with pytest.raises(psycopg.DataError):
        await put(saver, first, n=2)


def test_langgraph_in_strict_mode_gets_no_clone_that_could_keep_a_failure_to_itself():
    saver = StoredThread().saver()
    saver.serde = JsonPlusSerializer(allowed_msgpack_modules=None)

    assert saver.with_allowlist([("some", "Class")]) is saver


async def test_task_may_save_its_answers_twice_in_one_write():
    thread = StoredThread()
    saver = thread.saver()
    first = await put(saver)

    await saver.aput_writes(first, [("__resume__", [1]), ("__resume__", [1, 2]), ("n", 3)], "task")

    writes = (await thread.reader().aget_tuple(HEAD)).pending_writes
    assert writes == [("task", "__resume__", [1, 2]), ("task", "n", 3)]


async def test_head_is_the_last_holders_even_if_its_clock_is_behind():
    thread = StoredThread()
    early = await put(thread.saver(), None, "written at 12:05", n=1)
    late = await put(thread.saver(), early, "written at 12:00", n=2)

    assert await head_values(thread) == {"n": 2}
    assert [each.config async for each in thread.reader().alist(HEAD)] == [late, early]
    assert [each.config async for each in thread.reader().alist(HEAD, before=late)] == [early]
    assert [each.config async for each in thread.reader().alist(HEAD, before=early)] == []


async def test_step_over_the_limit_is_refused_alone(monkeypatch):
    monkeypatch.setattr(commit, "LARGEST_COMMIT", 2**20)
    large, small = StoredThread(), StoredThread()

    refused, _ = await asyncio.gather(
        put(large.saver(), text="x" * 2**21), put(small.saver(), text="x"), return_exceptions=True
    )

    assert str(refused) == "One step may store 1 MB, not 3 MB."
    assert await head_values(small) == {"text": "x"}


async def test_lack_of_memory_is_not_waited_out_like_an_outage(monkeypatch):
    async def exhausted(*args, **kwargs):
        raise psycopg.OperationalError("sending query failed: cannot allocate memory for output")

    saver = StoredThread().saver()
    monkeypatch.setattr(postgres, "_fetch", exhausted)

    with pytest.raises(MemoryError):
        await asyncio.wait_for(put(saver, text="x"), 20)
