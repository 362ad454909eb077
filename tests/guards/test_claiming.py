"""Which runs a worker may claim, and what it may still record once it has lost one."""

import asyncio
import contextlib
import operator
import uuid
from typing import Annotated

import pytest

from consistency.base.connections import postgres, redis
from consistency.operations.runs.accept import accept_run
from consistency.operations.runs.cancel import cancel_run
from consistency.queue import claims, events, status
from consistency.queue.recovery import Sweeper
from consistency.records.installation import restores
from consistency.records.principal import Principal, Scope
from consistency.records.runs.models import Attempt, RunStatus, Stop
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.rows import NewRun
from consistency.records.runs.spec import FORMAT, RunSpec
from tests.support.holds import new_connection, sql
from tests.support.waiting import wait_for
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("tidy_database")

LOG = state(log=Annotated[list, operator.add])
INPUT = {"log": []}
SUCCESS = Outcome(status=RunStatus.SUCCESS, is_at_rest=True)
LOCK_THREAD = "SELECT FROM consistency_thread WHERE id = %s FOR NO KEY UPDATE"
WAITING = """
SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()
"""
ADD_WORKER = """
INSERT INTO consistency_worker (id, host, pid, graphs, is_spare, is_consuming, heartbeat_at)
VALUES (%s, 'guards', 1, '{}', %s, true, now() - make_interval(secs => %s))
"""


@pytest.fixture
def tidy_database(database):
    """Leaves no open run, worker or deadline for other tests to come upon."""
    (before,) = sql("SELECT coalesce(max(id), 0) AS run FROM consistency_run")
    yield
    ended = "status = 'error', finished_at = now(), ready_at = NULL"
    sql(f"UPDATE consistency_run SET {ended} WHERE id > %s AND finished_at IS NULL", before.run)
    sql("UPDATE consistency_pendingaction SET review_at = NULL WHERE asked_by_id > %s", before.run)
    sql("DELETE FROM consistency_worker WHERE host = 'guards'")


def noting(**options):
    return Thread(graph_of(LOG, {"note": lambda _: {"log": ["noted"]}}), **options)


def client_of(thread, scopes=(Scope.ANSWER,)):
    return Principal(thread.row.client_id, "test", scopes)


async def submit(thread, input=None, *, new=None, **options):
    """Like `Thread.send`, with `new` for fields of the `NewRun`."""
    run = NewRun(**{"graph_id": thread.name, "spec": RunSpec(input=input)} | (new or {}))
    return await accept_run(client_of(thread), "thread", run, **options)


async def claim_all(thread, worker=None, **options):
    graphs = {thread.name: thread.deployment}
    return [each async for each in claims.claim_runs(worker or uuid.uuid4(), graphs, 9, **options)]


async def started(thread):
    run = await thread.send(INPUT)
    (claim,) = await claim_all(thread)
    return run, claim


def row_of(run):
    return sql("SELECT * FROM consistency_run WHERE id = %s", run.id)[0]


def change(run, columns):
    sql(f"UPDATE consistency_run SET {columns} WHERE id = %s", run.id)


def until_waiting(count=1):
    return asyncio.to_thread(wait_for, lambda: len(sql(WAITING)) >= count, 10)


@contextlib.contextmanager
def uncommitted(statement, *params):
    with new_connection() as other, other.transaction():
        other.execute(statement, params)
        yield


async def race(thread, *calls):
    """Let all the calls get as far as the thread's row, and return their results or errors."""
    with uncommitted(LOCK_THREAD, thread.key):
        results = asyncio.gather(*calls, return_exceptions=True)
        await until_waiting(len(calls))
    return await results


@contextlib.asynccontextmanager
async def restored_copy():
    await restores.hold("test")
    try:
        yield
    finally:
        await restores.confirm("test")


@pytest.mark.parametrize(
    "columns",
    [f"order_format = {FORMAT + 1}", "ready_at = now() + interval '1 hour'", "crashes = 9"],
    ids=["newer", "delayed", "suspect"],
)
async def test_run_is_not_claimed(columns):
    thread = noting()
    change(await thread.send(INPUT), columns)

    assert await claim_all(thread) == []


async def test_run_of_a_paused_graph_is_not_claimed():
    thread = noting()
    await thread.send(INPUT)
    sql("INSERT INTO consistency_graph (graph_id, is_paused) VALUES (%s, true)", thread.name)

    claimed = await claim_all(thread)

    sql("DELETE FROM consistency_graph WHERE graph_id = %s", thread.name)
    assert claimed == []


async def test_restored_copy_starts_only_new_runs_and_only_once():
    older = noting()
    newer = Thread(older.graph, older.name)
    await older.send(INPUT)
    async with restored_copy():
        run, claim = await started(newer)
        assert claim.id == run.id
        await status.requeue(claim.fence, run.id, Attempt.Cause.HANDOVER)
        assert await claim_all(older) == []
    assert len(await claim_all(older)) == 2


@pytest.mark.parametrize(("silence", "is_claimed"), [(-60, False), (60, True)])
async def test_run_for_another_worker_waits_while_that_one_is_alive(silence, is_claimed):
    thread, other = noting(), uuid.uuid4()
    sql(ADD_WORKER, other, False, silence)
    change(await thread.send(INPUT), f"only_for = '{{{other}}}'")

    assert bool(await claim_all(thread)) == is_claimed


@pytest.mark.parametrize("columns", ["fence = 1", "head_run = head_run + 1"], ids=["fence", "head"])
async def test_ready_run_is_not_claimed_unless_its_thread_is_free_for_it(columns):
    """As a claim finds the thread if another has committed since the claim's snapshot."""
    thread = noting()
    await thread.send(INPUT)
    sql(f"UPDATE consistency_thread SET {columns} WHERE id = %s", thread.key)

    assert await claim_all(thread) == []


async def test_claim_passes_over_a_locked_thread():
    thread = noting()
    await thread.send(INPUT)

    with uncommitted(LOCK_THREAD, thread.key):
        assert await asyncio.wait_for(claim_all(thread), 5) == []


async def test_concurrency_limit_counts_running_runs_and_is_applied_by_one_worker_at_a_time():
    thread = noting(concurrency=1)
    for each in (thread, Thread(thread.graph, thread.name)):
        await each.send(INPUT)

    with uncommitted(claims.TRY_LOCK_GRAPH.replace("%(graph_id)s", "%s"), thread.name):
        assert await claim_all(thread) == []
    assert [len(await claim_all(thread)) for _ in range(2)] == [1, 0]


async def test_worker_that_lost_its_run_can_neither_end_nor_requeue_it():
    thread = noting()
    run, stale = await started(thread)
    await status.requeue(stale.fence, run.id, Attempt.Cause.CRASH)
    (current,) = await claim_all(thread)

    assert await status.finish(stale.fence, run.id, SUCCESS) is None
    assert await status.finish(stale.fence, run.id, Outcome.failed("Late", "")) is None
    await status.requeue(stale.fence, run.id, Attempt.Cause.HANDOVER)

    assert (row_of(run).status, thread.row.fence) == ("running", current.fence.number)


async def test_finishing_run_makes_way_for_one_that_was_queued_behind_it():
    thread = noting()
    run, claim = await started(thread)
    queued = await thread.send(INPUT)

    await status.finish(claim.fence, run.id, SUCCESS)

    assert [each.id for each in await claim_all(thread)] == [queued.id]


@pytest.mark.parametrize(
    ("stops", "ending"),
    [
        ([Stop.INTERRUPT], ("success", "interrupt")),
        ([Stop.ROLLBACK, Stop.INTERRUPT], ("interrupted", "rollback")),
        ([Stop.INTERRUPT, Stop.ROLLBACK], ("interrupted", "rollback")),
    ],
)
async def test_only_a_rollback_overrules_a_run_that_reached_its_end(stops, ending):
    run, claim = await started(noting())
    deadlines = set()
    for stop in stops:
        await cancel_run(run, stop)
        deadlines.add(row_of(run).deadline)

    await status.finish(claim.fence, run.id, SUCCESS)

    assert (row_of(run).status, row_of(run).stop) == ending
    assert len(deadlines) == 1


async def test_cancelled_run_is_not_requeued():
    run, claim = await started(noting())
    await cancel_run(run, Stop.INTERRUPT)

    await status.requeue(claim.fence, run.id, Attempt.Cause.CRASH)

    assert row_of(run).status == "interrupted"


async def test_cancel_changes_nothing_of_a_finished_run():
    thread = noting()
    await thread.run(INPUT)

    assert not await cancel_run(thread.last, Stop.ROLLBACK)
    assert await thread.values() == {"log": ["noted"]}
    unstarted = await thread.send(INPUT)
    assert [await cancel_run(unstarted, Stop.INTERRUPT) for _ in range(2)] == [True, False]


async def test_cancel_waits_for_a_run_that_is_just_finishing():
    thread = noting()
    run, _ = await started(thread)
    finishing = f"""WITH locked AS ({LOCK_THREAD})
        UPDATE consistency_run SET status = 'success', finished_at = now()
        FROM locked WHERE id = %s"""

    with uncommitted(finishing, thread.key, run.id):
        cancelling = asyncio.create_task(cancel_run(run, Stop.ROLLBACK))
        await until_waiting()

    assert (await cancelling, row_of(run).stop) == (False, "")


async def test_input_of_a_cancelled_run_is_not_kept_for_the_run_that_interrupts_it():
    thread = noting()
    run, _ = await started(thread)
    await cancel_run(run, Stop.INTERRUPT)

    await thread.send(INPUT, strategy="interrupt")

    assert not row_of(run).is_input_waiting


async def test_cancel_of_a_run_between_attempts_ends_it_as_one_that_has_begun():
    thread = noting()
    run, claim = await started(thread)
    await status.requeue(claim.fence, run.id, Attempt.Cause.HANDOVER)

    await cancel_run(run, Stop.TIMEOUT)

    assert (row_of(run).status, thread.row.status) == ("timeout", "error")


async def sweep(sweeper=None, calm=3600.0):
    await (sweeper or Sweeper()).sweep(lambda: calm)


@pytest.fixture
def silent_for(monkeypatch):
    """Sweeps then find this run alone, with this silence, however lately Postgres started."""
    fetch = postgres.fetch

    def set_silence(run, seconds):
        async def fetching(statement, **params):
            if "quiet" not in params:
                return await fetch(statement, **params)
            rows = await fetch(statement, quiet=-1e6)
            return [row._replace(silence=seconds) for row in rows if row.id == run.id]

        monkeypatch.setattr(postgres, "fetch", fetching)

    return set_silence


async def test_worker_must_be_seen_disconnected_twice(silent_for):
    (run, _), sweeper = await started(noting()), Sweeper()
    silent_for(run, 2)

    await sweep(sweeper)
    assert row_of(run).status == "running"
    await sweep(sweeper, calm=0)
    assert row_of(run).status == "running"
    await sweep(sweeper)
    assert row_of(run).status == "pending"


async def test_connected_worker_gets_its_lease_and_time_after_an_outage(silent_for, settings):
    (run, claim), sweeper = await started(noting()), Sweeper()
    lease = settings.INTERLOCK_LEASE_SECONDS
    async with redis.client().pubsub() as listening:
        await listening.subscribe(events.worker_channel(claim.worker_id))
        await listening.get_message(timeout=5)

        for silence, calm in [(lease - 1, 3600), (lease - 1, 3600), (lease + 1, 1)]:
            silent_for(run, silence)
            await sweep(sweeper, calm)
            assert row_of(run).status == "running"
        await sweep(sweeper)

    assert row_of(run).status == "pending"


@pytest.mark.parametrize(("is_spare", "ending"), [(True, "error"), (False, "pending")])
async def test_run_fails_for_crashes_only_if_it_was_alone(silent_for, is_spare, ending):
    run, claim = await started(noting())
    sql(ADD_WORKER, claim.worker_id, is_spare, 3600)
    change(run, "lone_crashes = 1")
    silent_for(run, 3600)

    await sweep()

    assert row_of(run).status == ending


async def test_overdue_run_is_told_to_stop_and_then_fenced_out(silent_for):
    run, _ = await started(noting())
    silent_for(run, 0)

    for expected in ("running", "timeout"):
        change(run, "deadline = now() - interval '1 s'")
        await sweep()
        assert (row_of(run).status, row_of(run).stop) == (expected, "timeout")


async def test_deadline_that_passed_with_no_worker_there_does_not_count(silent_for):
    thread = noting()
    run, claim = await started(thread)
    change(run, "deadline = now() - interval '1 day'")
    silent_for(run, 0)

    await sweep()
    await status.requeue(claim.fence, run.id, Attempt.Cause.CRASH)

    assert (row_of(run).stop, row_of(run).deadline) == ("", None)


async def test_timeout_spares_an_attempt_that_the_sweep_has_not_seen(silent_for):
    thread = noting()
    run, _ = await started(thread)
    change(run, "deadline = now() - interval '1 s'")
    silent_for(run, 0)

    with uncommitted("UPDATE consistency_thread SET fence = fence + 1 WHERE id = %s", thread.key):
        sweeping = asyncio.create_task(sweep())
        await until_waiting()
    await sweeping

    assert row_of(run).stop == ""
