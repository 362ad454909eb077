import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.rig import ALL_STEPS, Rig, Run, beats, frozen, in_parallel
from tests.support.waiting import wait_for

PAUSE = """
INSERT INTO consistency_graph VALUES ('pausable', %s)
ON CONFLICT (graph_id) DO UPDATE SET is_paused = excluded.is_paused
"""


def failed_run(rig):
    run = rig.start("steps", input={"how": "fail", "log": ["in"]})
    assert run.join()["__error__"]["error"] == "ConnectionError"
    assert (run.status(), run.thread_status()) == ("error", "error")
    return run


def test_retry_carries_on_from_the_last_good_step_and_only_once(rig):
    failed = failed_run(rig)
    again = Run(rig, failed.thread, rig.http.post(f"{failed.path}/retry").json()["run_id"])
    assert "__error__" in again.join()
    failed.release()

    replies = in_parallel(lambda _: rig.http.post(f"{again.path}/retry"), range(8))

    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 7
    (retry,) = [
        Run(rig, failed.thread, each.json()["run_id"]) for each in replies if each.is_success
    ]
    assert retry.join()["log"] == ["in", *ALL_STEPS]
    assert failed.nodes() == ["first", "middle", "middle", "middle", "last"]
    assert rig.http.post(f"{retry.path}/retry").status_code == 409
    assert rig.http.post(f"{failed.path}/retry").status_code == 409


def test_the_retry_command_restarts_a_run_that_timed_out(rig):
    run = rig.start("hasty", "hold")
    assert run.join()["__error__"]["error"] == "RunTimeout"

    done = rig.command("retry", run.release().id)

    assert Run(rig, run.thread, done.stdout.strip()).join()["log"] == ALL_STEPS
    assert done.stderr == ""


def test_the_log_says_where_a_run_failed_but_not_what_its_error_holds(rig):
    with rig.logging() as logged:
        run = failed_run(rig)

    (line,) = logged().splitlines()
    assert f"Run {run.id} of steps raised ConnectionError at " in line
    assert line.endswith("in misbehave.")
    assert "hunter2" not in line


def test_listed_errors_are_retried_with_a_backoff_that_is_no_part_of_the_timeout(rig):
    healing, hopeless, unlisted = (rig.start("retried", how) for how in ("fail", "fail", "bug"))
    behind = healing.then()
    wait_for(lambda: healing.causes() == ["error"] * 2)
    healing.release()

    assert behind.join()["log"] == ALL_STEPS * 2
    assert hopeless.join()["__error__"]["error"] == "ConnectionError"
    first, second = (b.at - a.at for a, b in itertools.pairwise(hopeless.entries()))
    assert first >= 1.5 and second >= 3
    assert (unlisted.status(), len(unlisted.entries())) == ("error", 1)
    assert hopeless.then().join()["log"] == ["first", *ALL_STEPS]


def test_a_delayed_run_waits_without_holding_up_its_thread(rig):
    asked_at = time.time()
    delayed = rig.start("steps", input={"log": ["delayed"]}, after_seconds=2)

    assert delayed.then().join()["log"] == ALL_STEPS
    assert delayed.join()["log"] == [*ALL_STEPS, "delayed", *ALL_STEPS]
    assert delayed.entered(2).at >= asked_at + 2


@pytest.mark.soak
def test_a_paused_graph_starts_nothing_and_the_wait_is_no_part_of_the_timeout(rig):
    edited = rig.start("pausable")
    edited.join()
    crashed = rig.start("pausable", "hold")
    pid = crashed.entered().pid
    rig.sql(PAUSE, True)
    rig.kill(rig.worker_with(pid))
    accepted = rig.start("pausable")
    edit = {"json": {"values": {"log": ["edit"]}}, "headers": {"Idempotency-Key": "paused"}}

    with ThreadPoolExecutor() as pool:
        pool.submit(rig.with_workers, 2)
        listed = pool.submit(rig.command, "graphs", "pause", "pausable")
        refused = rig.http.post(
            f"/threads/{edited.thread}/state", **edit
        )  # Longer than the timeout.
    assert listed.result().stdout == "pausable\tpaused\tdefault\n"
    assert refused.status_code == 503
    assert "not changed" in refused.text
    assert (crashed.status(), accepted.status()) == ("pending", "pending")
    rig.start("steps").assert_ran_once()
    rig.command("graphs", "resume", "pausable")

    accepted.assert_ran_once()
    crashed.entered(2)
    beats(rig, 2)
    assert crashed.release().join()["log"] == ALL_STEPS
    assert edited.state()["values"]["log"] == ALL_STEPS
    assert rig.http.post(f"/threads/{edited.thread}/state", **edit).is_success
    assert edited.state()["values"]["log"] == [*ALL_STEPS, "edit"]


def test_a_concurrency_limit_holds_across_workers(rig):
    held = [rig.start("limited", "hold")]
    # Its worker keeps one place and can take no more, so the other worker must count that one.
    with frozen(held[0].entered().pid):
        held += [rig.start("limited", "hold") for _ in range(3)]
        assert held[1].entered().pid == held[2].entered().pid != held[0].entered().pid
        beats(rig, 2)
        assert held[3].status() == "pending"
    runs = in_parallel(lambda _: rig.start("limited", "sleep", seconds=0.1), range(30))
    runs += [run.release() for run in held]
    for run in runs:
        run.assert_ran_once()

    spans = [(run.entered(node="first").at, run.entered(node="last").at) for run in runs]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == 3


def test_a_claim_is_kept_when_a_later_one_in_the_same_pass_fails(rig):
    refuse = "ADD CONSTRAINT refuse CHECK (graph_id <> 'wide' OR status <> 'running')"
    rig.sql(f"ALTER TABLE consistency_run {refuse}")
    try:
        refused, claimed = rig.start("wide", input={"count": 0}), rig.start("limited")
        claimed.entered(node="last", timeout=10)
        assert (refused.status(), claimed.causes()) == ("pending", [])
    finally:
        rig.sql("ALTER TABLE consistency_run DROP CONSTRAINT refuse")

    assert "__error__" not in refused.join()


def test_neither_a_busy_client_nor_a_busy_thread_starves_the_rest(rig):
    other = {"x-api-key": rig.new_key("other")}
    # What it runs on another graph must not count against it here.
    long_run = rig.start("steps", "hold", headers=other)
    blocker = rig.start("single", "hold")
    blocker.entered()
    same_thread = [blocker.then("single") for _ in range(10)]
    backlog = [rig.start("single") for _ in range(30)]
    latecomer = rig.start("single", headers=other)

    blocker.release()

    for run in (latecomer, backlog[-1], same_thread[-1], long_run.release()):
        run.join()
    assert latecomer.row().started_at < backlog[-1].row().started_at
    assert backlog[-1].row().started_at < same_thread[-1].row().started_at


@pytest.mark.soak
def test_runs_wait_for_a_worker_of_their_queue_and_readiness_names_what_is_missing(
    servers, tmp_path
):
    with Rig(servers, tmp_path, workers=0) as rig:
        threads = [rig.new_thread() for _ in range(10)]
        runs = [
            rig.start("appender", thread=threads[n % 10], input={"item": n}) for n in range(100)
        ]
        elsewhere = rig.start("elsewhere")
        assert "steps" in rig.problems()["workers"]
        wait_for(lambda: rig.redis().llen("interlock:celery:side"))
        rig.redis().flushdb()

        rig.start_worker("--queues", "default")
        for n, run in enumerate(runs[-10:]):
            assert run.join()["items"] == list(range(n, 100, 10))
        assert elsewhere.status() == "pending"
        assert rig.problems() == {"workers": "No worker is consuming runs of: elsewhere."}

        side = rig.start_worker("--queues", "side")
        assert elsewhere.entered().pid == side.pid
        wait_for(lambda: rig.problems() == {})
        rig.sql("DELETE FROM django_migrations WHERE app = 'sessions'")
        assert "sessions.0001_initial" in rig.problems()["migrations"]
