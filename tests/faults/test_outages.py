import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest

from tests.faults.rig import ALL_STEPS, BRISK, Rig, beats, frozen, in_parallel, measured
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

CUT = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid()
"""


@contextlib.contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


@contextlib.contextmanager
def read_only(rig):
    """It answers pings and refuses writes, like a full Redis or one that has been demoted."""
    rig.redis().config_set("min-replicas-to-write", 1)
    # So that Celery asks for its next message now, and is refused.
    for client in rig.redis().client_list():
        rig.redis().client_unblock(client["id"])
    try:
        yield
    finally:
        rig.redis().config_set("min-replicas-to-write", 0)


def assert_log_is_calm(rig, log):
    assert "Traceback" not in log
    assert rig.servers.redis.password not in log
    assert rig.servers.postgres.password not in log
    assert len(log.splitlines()) < 40


def live_through_redis_outage(rig, outage):
    ending, lasting, cancelled = runs = [rig.start("steps", "hold") for _ in range(3)]
    for run in runs:
        run.entered()

    with ThreadPoolExecutor() as pool, rig.logging() as logged:
        wait, stream = pool.submit(ending.join), pool.submit(ending.events)
        with outage:
            wait_for(lambda: rig.problems().keys() == {"redis", "workers"})
            asked_at = time.time()
            accepted = rig.start("steps")
            measured("accepting a run without Redis", time.time() - asked_at)
            cancel = pool.submit(cancelled.cancel)
            ending.release()

            assert wait.result()["log"] == ALL_STEPS
            assert stream.result()[-1] == ("end", {"run_id": ending.id, "status": "success"})
            assert cancel.result().is_success
            assert (cancelled.status(), accepted.status()) == ("interrupted", "pending")
        back_at = time.time()

        for run in (ending, accepted, lasting.release()):
            run.assert_ran_once()
            assert run.causes() == []
        measured("first run after Redis is back", accepted.entered().at - back_at)
        assert cancelled.release().nodes() == ["first", "middle"]
        rig.deliver_wake_ups(3)
        assert rig.problems() == {}
        assert "Redis is failing" in logged()
        assert_log_is_calm(rig, logged())


def test_runs_waits_streams_and_cancels_go_on_while_redis_is_down(rig):
    live_through_redis_outage(rig, stopped(rig.servers.redis))


def test_they_go_on_while_redis_refuses_writes(rig):
    live_through_redis_outage(rig, read_only(rig))


def test_they_go_on_while_redis_is_frozen(rig):
    live_through_redis_outage(rig, frozen(rig.servers.redis.pid))


@pytest.mark.soak
def test_they_go_on_while_traffic_to_redis_is_silently_dropped(servers, tmp_path):
    rig = Rig(servers, tmp_path, workers=2)

    @contextlib.contextmanager
    def dropping():
        proxy.is_dropping = True
        yield
        proxy.is_dropping = False

    with Proxy(rig.redis_url) as proxy:
        rig.env["REDIS_URL"] = proxy.url
        with rig:
            live_through_redis_outage(rig, dropping())
    assert proxy.dropped


def test_emptying_and_restarting_redis_under_load_unseats_no_run(rig):
    held = rig.start("steps", "hold")
    held.entered()
    lock = f"interlock:lock:{held.row().thread_id}"
    token, runs = rig.redis().get(lock), []

    for fault in (rig.redis().flushall, rig.servers.redis.start) * 3:
        runs += [rig.start("steps", "sleep", seconds=0.2) for _ in range(5)]
        fault()

    wait_for(lambda: rig.redis().get(lock) == token, what="the holder takes its lock again")
    for run in (*runs, held.release()):
        run.assert_ran_once()


def test_the_api_says_503_while_postgres_is_down_and_runs_then_finish(rig):
    finishing, lasting = runs = [rig.start("steps", "hold") for _ in range(2)]
    for run in runs:
        run.entered()
    body = {"assistant_id": "steps", "input": {}, "if_not_exists": "create"}
    requests = [
        lambda: rig.http.post("/threads/refused/runs", json=body),
        lambda: rig.http.get(finishing.path),
        lasting.cancel,
    ]

    with (
        rig.logging() as logged,
        rig.http.stream("GET", f"{finishing.path}/join") as wait,
        ThreadPoolExecutor() as pool,
    ):
        with stopped(rig.servers.postgres):
            finishing.release()
            replies = [pool.submit(request) for request in requests]
            assert rig.problems().keys() == {"database"}
            assert [reply.result().status_code for reply in replies] == [503] * 3
            assert rig.http.get("/ok").is_success
            assert finishing.nodes() == ["first", "middle"]
        back_at = time.time()
        wait.read()

        assert wait.json()["log"] == ALL_STEPS
        measured("next step after Postgres is back", finishing.entered(node="last").at - back_at)
        beats(rig, 4)
        for run in runs:
            run.release().assert_ran_once()
        assert rig.http.get("/threads/refused").status_code == 404
        assert "Postgres is failing" in logged()
        assert_log_is_calm(rig, logged())


@pytest.mark.soak
def test_a_postgres_frozen_for_longer_than_the_lease_gives_503_and_unseats_no_run(rig):
    run = rig.start("steps", "hold")
    run.entered()

    with frozen(*rig.postgres_pids()):
        thaw_at = time.time() + rig.lease + 2
        while time.time() < thaw_at:
            assert rig.http.get(run.path).status_code == 503
            assert rig.problems().keys() == {"database"}
    beats(rig, 6)

    run.release().assert_ran_once()


@pytest.mark.soak
def test_a_sweep_that_waited_out_a_frozen_postgres_unseats_no_run(own_servers, tmp_path):
    with Rig(own_servers, tmp_path, env=BRISK, workers=2) as rig:
        run = rig.start("steps", "hold")
        run.entered()
        beats(rig, 4)

        with frozen(*rig.postgres_pids()):
            time.sleep(rig.lease + 1)
        beats(rig, 3)

        run.release().assert_ran_once()


def test_runs_and_the_api_recover_after_traffic_to_postgres_was_silently_dropped(servers, tmp_path):
    rig = Rig(servers, tmp_path, env={"INTERLOCK_STATEMENT_SECONDS": "1"})
    with Proxy(rig.database_url) as proxy:
        rig.env["DATABASE_URL"] = proxy.url
        with rig:
            run = rig.start("steps", "hold")
            run.entered()

            proxy.is_dropping = True
            run.release()
            assert rig.http.get(run.path).status_code == 503
            proxy.is_dropping = False

            wait_for(lambda: rig.problems() == {}, 60)
            run.assert_ran_once()


def test_cutting_sessions_under_load_loses_and_doubles_nothing(rig):
    threads, cuts = [rig.new_thread() for _ in range(4)], []

    def append(item):
        body = {"assistant_id": "appender", "input": {"item": item}}
        path, key = f"/threads/{threads[item % 4]}/runs", {"Idempotency-Key": f"cut-{item}"}
        while (reply := rig.http.post(path, json=body, headers=key)).status_code == 503:
            pass
        reply.raise_for_status()
        if item % 8 == 7:
            with contextlib.suppress(psycopg.OperationalError):
                cuts.extend(rig.sql(CUT))

    in_parallel(append, range(120), width=4)

    open_runs = "SELECT 1 FROM consistency_run WHERE finished_at IS NULL AND graph_id = 'appender'"
    wait_for(lambda: not rig.sql(open_runs), 60)
    assert len(cuts) > 15
    for number, thread in enumerate(threads):
        items = rig.sdk.threads.get_state(thread)["values"]["items"]
        assert sorted(items) == list(range(number, 120, 4))


def test_a_run_still_runs_if_the_web_process_dies_between_commit_and_publish(rig):
    web = rig.start_web(env={"FAULTS_DIE_BEFORE_PUBLISH": "1"})
    thread = rig.new_thread()

    with pytest.raises(httpx.TransportError):
        rig.http.post(
            f"{web.url}/threads/{thread}/runs", json={"assistant_id": "steps", "input": {}}
        )

    assert web.wait(20) == -9
    (run,) = rig.sdk.runs.list(thread)
    assert rig.sdk.runs.join(thread, run["run_id"])["log"] == ALL_STEPS
