import time

import psycopg
import pytest

from tests.faults.rig import ALL_STEPS, beats, frozen, measured
from tests.support.waiting import wait_for

WRITTEN = """
SELECT fence FROM consistency_checkpoint WHERE run_id = %s UNION ALL
SELECT fence FROM consistency_pendingwrite WHERE run_id = %s ORDER BY 1
"""


def start_on_one_worker(rig, start):
    """The other is held back meanwhile, for less than a lease."""
    chosen, other = rig.workers
    with frozen(other.pid):
        runs = start()
        wait_for(lambda: all(run.entries() for run in runs))
    assert {run.entered().pid for run in runs} == {chosen.pid}
    return chosen, runs


def test_a_woken_worker_writes_nothing_emits_nothing_and_starts_no_node(paced):
    rig = paced.with_workers(2)
    options = {"stream_mode": ["custom", "updates"], "stream_resumable": True}
    kinds = {"steps": "hold", "sync_steps": "stick", "nested": "hold", "functional": "hold"}
    victim, runs = start_on_one_worker(
        rig, lambda: [rig.start(*kind, stream_subgraphs=True, **options) for kind in kinds.items()]
    )
    identity = rig.worker_id(victim)

    def record():
        return [
            (
                run.nodes(),
                run.row(),
                rig.sql(WRITTEN, run.id, run.id),
                rig.redis().xrange(f"interlock:events:{run.id}"),
            )
            for run in runs
        ]

    with frozen(victim.pid):
        frozen_at = time.time()
        waited = max(run.entered(2).at for run in runs) - frozen_at
        for run in runs:
            assert run.release().join()["log"][:3] == ALL_STEPS
            assert run.events()[-1][0] == "end"
        before = record()
    rig.stop(rig.workers[1])
    # Its old nodes have long returned by the time that it has run a new one.
    rig.start("steps", "sleep", seconds=1).assert_ran_once()

    assert record() == before
    assert rig.worker_id(victim) == identity
    assert rig.lease - 1 < waited < rig.lease + 10
    measured(f"takeover after a freeze, lease {rig.lease:g} s", waited)


@pytest.mark.soak
def test_a_worker_whose_heartbeat_alone_is_blocked_loses_its_run_and_takes_no_other(paced):
    rig = paced.with_workers(2)
    run = rig.start("steps", "hold")
    pid = run.entered().pid

    with psycopg.connect(rig.database_url) as blocker:
        blocker.execute("SELECT FROM consistency_worker WHERE pid = %s FOR UPDATE", [pid])
        assert run.entered(2).pid != pid
        assert run.release().join()["log"] == ALL_STEPS
        assert pid not in {rig.start("steps").entered().pid for _ in range(6)}

    assert run.nodes() == ["first", "middle", "middle", "last"]


def test_nodes_that_last_three_leases_run_once_whatever_celery_delivers(paced):
    rig, seconds = paced.with_workers(2), 3 * paced.lease
    kinds = [("steps", "sleep"), ("sync_steps", "block"), ("sync_steps", "spin")]
    busy, (bystander, *runs) = start_on_one_worker(
        rig, lambda: [rig.start(*kind, seconds=seconds) for kind in [("steps", "hold"), *kinds]]
    )
    with frozen(rig.workers[1].pid):
        runs.append(rig.start("steps", "block", seconds=seconds))  # This blocks the event loop.
        assert runs[-1].entered().pid == busy.pid

    # That another run on a blocked loop has ended is no reason to restart the worker.
    bystander.cancel(wait=False)
    rig.sql("UPDATE consistency_run SET deadline = now() WHERE run_id = %s", bystander.id)
    bystander.join()
    rig.deliver_wake_ups(20)
    for run in runs:
        run.join()
    rig.deliver_wake_ups(20)
    beats(rig, 1)

    for run in runs:
        run.assert_ran_once()
        assert run.row().attempt == 1


def test_a_node_that_holds_the_interpreter_lock_for_ten_seconds_runs_once(rig):
    run = rig.start("sync_steps", "lock", seconds=10)
    silent = (
        "SELECT 1 FROM consistency_worker WHERE pid = %s AND heartbeat_at < now() - '8 s'::interval"
    )
    pid = run.entered().pid

    wait_for(lambda: rig.sql(silent, pid), what="its heartbeat stops")

    run.assert_ran_once()


def test_sigterm_hands_over_at_the_next_step_boundary(paced):
    rig = paced.with_workers(2)
    leaving, runs = start_on_one_worker(
        rig, lambda: [rig.start(graph, "hold") for graph in ("steps", "nested", "functional")]
    )

    leaving.terminate()
    draining = "SELECT 1 FROM consistency_worker WHERE pid = %s AND NOT is_consuming"
    wait_for(lambda: rig.sql(draining, leaving.pid))
    released_at = time.time()
    for run in runs:
        run.release()

    assert leaving.wait(30) == 0
    for run in runs:
        assert run.join()["log"] == run.nodes()
        assert (run.status(), run.row().crashes, run.row().failures) == ("success", 0, 0)
    for run in runs[:2]:
        assert run.causes() == ["handover"]
        assert run.entered(node="last").pid != leaving.pid
    measured("next step after a drain", runs[0].entered(node="last").at - released_at)


@pytest.mark.soak
@pytest.mark.timeout(300)
def test_a_node_longer_than_the_drain_period_outlasts_more_deploys_than_any_limit(paced):
    rig = paced.with_workers(1)
    runs = [rig.start("steps", "hold"), rig.start("sync_steps", "stick")]

    for deploy in range(1, 6):
        (pid,) = {run.entered(deploy).pid for run in runs}
        rig.worker_with(pid).terminate()
        rig.start_worker(wait=False)

    for run in runs:
        run.entered(6)
        assert run.release().join()["log"] == ALL_STEPS
        assert run.causes() == ["handover"] * 5
        assert (run.status(), run.row().crashes) == ("success", 0)
