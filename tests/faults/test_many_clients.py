import asyncio
import itertools
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.faults.rig import ALL_STEPS, in_parallel
from tests.support.waiting import wait_for

SESSIONS = """
SELECT count(*) AS open, count(*) FILTER (WHERE state = 'idle in transaction') AS held
FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
"""


def appended_thread(rig):
    run = rig.start("appender", input={"item": -1, "edits": []})
    run.join()
    return run


def request_bytes(rig, method, path, body=b""):
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {rig.api_key}\r\n"
    return f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def test_read_change_write_with_if_match_loses_no_update(rig):
    run = appended_thread(rig)
    path, statuses = f"/threads/{run.thread}", []

    def add(number):
        """Half of the writers edit the state, and half send it as a run's input."""
        while True:
            read = rig.http.get(f"{path}/state")
            values = {"edits": [*read.json()["values"]["edits"], number]}
            as_run = "runs/wait", {"assistant_id": "appender", "input": values}
            route, body = as_run if number % 2 else ("state", {"values": values})
            tag = {"If-Match": read.headers["ETag"]}
            reply = rig.http.post(f"{path}/{route}", json=body, headers=tag)
            statuses.append(reply.status_code)
            if reply.status_code != 412:
                return

    in_parallel(add, range(20), width=4)

    assert set(statuses) == {200, 412}
    assert sorted(run.state()["values"]["edits"]) == list(range(20))


def test_if_match_is_refused_where_other_runs_could_go_first(rig):
    held = rig.start("steps", "hold")
    paused, queued = held.then("asks"), held.then("asks")
    held.release()
    paused.join()
    tag = {"If-Match": rig.http.get(f"/threads/{paused.thread}/state").headers["ETag"]}
    path, body = f"/threads/{paused.thread}/runs", {"assistant_id": "asks", "input": {}}

    assert rig.http.post(path, json=body | {"after_seconds": 5}, headers=tag).status_code == 422
    assert rig.http.post(path, json=body, headers=tag).status_code == 412
    queued.cancel()
    assert rig.http.post(path, json=body, headers=tag).status_code == 200


@pytest.mark.parametrize("strategy", ["enqueue", "reject", "interrupt", "rollback"])
def test_fifty_appends_mixed_with_state_updates_leave_one_consistent_chain(rig, strategy):
    first = appended_thread(rig)
    path = f"/threads/{first.thread}"

    def write(number):
        if number % 3 == 0:
            return rig.http.post(f"{path}/state", json={"values": {"edits": [number]}})
        body = {"assistant_id": "appender", "input": {"item": number}}
        return rig.http.post(f"{path}/runs/wait", json=body | {"multitask_strategy": strategy})

    replies = [write(0), *in_parallel(write, range(1, 75), width=5)]

    items = first.state()["values"]["items"]
    statuses = {run["run_id"]: run["status"] for run in rig.sdk.runs.list(first.thread, limit=99)}
    assert len(set(items)) == len(items) > 1
    for number, reply in enumerate(replies):
        assert reply.status_code in (
            (200, 409) if strategy == "reject" or not number % 3 else (200,)
        )
        status = statuses.get(reply.headers.get("Content-Location", "").rpartition("/")[2])
        # An interrupted run keeps its step if that had finished.
        assert status == "interrupted" or (number in items) == (status == "success")
    assert (len(items) == 51) == (strategy == "enqueue")
    history = rig.sdk.threads.get_history(first.thread, limit=1000)
    assert all(a["parent_checkpoint"] == b["checkpoint"] for a, b in itertools.pairwise(history))
    edits = {n for each in history for n in each["values"].get("edits", [])}
    assert edits == {n for n in range(0, 75, 3) if replies[n].is_success}


def test_polling_a_wide_parallel_graph_sees_only_whole_checkpoints(rig):
    run, sizes = rig.start("wide", input={"count": 60, "log": []}), set()

    def poll(_):
        while run.status() in ("pending", "running"):
            sizes.add(len(run.state()["values"].get("log", [])))
            for checkpoint in rig.sdk.threads.get_history(run.thread, limit=2):
                log = checkpoint["values"].get("log", [])
                assert log == list(range(60)) * (len(log) // 60)

    in_parallel(poll, range(2))

    assert run.join()["log"] == list(range(60)) * 5
    assert sizes - {0, 300}


async def test_three_hundred_idle_streams_and_joins_leave_the_pool_to_other_calls(rig):
    runs = [rig.start("steps", "hold") for _ in range(10)]

    async def follow(run, route):
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.webs[0].port)
        writer.write(request_bytes(rig, "GET", f"{run.path}/{route}"))
        assert b" 200 " in await reader.readline()
        return reader, writer

    followers = await asyncio.gather(
        *(follow(run, route) for run in runs for route in ("stream", "join") * 15)
    )

    for _ in range(5):
        rig.start("steps").assert_ran_once()
        assert rig.start("steps", "hold").cancel().is_success
    # A pool of 5 for the web process, and three for each worker: runs, heartbeat and jobs.
    # Each process has one more to record its keys, and each worker two for the ORM.
    assert rig.sql(SESSIONS)[0].open <= 5 + 2 * 3 * 5 + 3 + 2 * 2
    for run in runs:
        run.release()
    for reader, writer in followers:
        assert b'["first","middle","last"]' in await reader.read()
        writer.close()


def test_abandoned_requests_leave_no_connections_threads_or_descriptors_behind(rig):
    web, run = psutil.Process(rig.webs[0].pid), rig.start("steps", "hold")
    body = json.dumps({"assistant_id": "steps", "input": {}, "multitask_strategy": "reject"})
    requests = [
        request_bytes(rig, "GET", f"{run.path}/stream"),
        request_bytes(rig, "GET", f"{run.path}/join"),
        request_bytes(rig, "GET", f"/threads/{run.thread}/state"),
        request_bytes(rig, "POST", f"/threads/{run.thread}/runs/wait", body.encode()),
        request_bytes(rig, "GET", "/ready"),
    ]

    def abandon(number):
        request, moment = requests[number % 5], number % 3
        with socket.create_connection(("127.0.0.1", rig.webs[0].port)) as connection:
            connection.sendall(request if moment else request[:-5])
            if moment == 2:
                assert connection.recv(1)

    def clients():
        return [each for each in web.net_connections() if each.laddr.port == rig.webs[0].port]

    run.entered()
    threads, descriptors, connected = web.num_threads(), web.num_fds(), len(clients())
    with rig.logging() as logged:
        # Who hangs up waits for nothing, so all 500 at once would queue for longer than the pool
        # allows on a slow machine. A whole request takes its turn behind those of each burst.
        for first in range(0, 500, 20):
            in_parallel(abandon, range(first, first + 20))
            assert run.status() == "running"

        wait_for(lambda: len(clients()) <= connected and not rig.sql(SESSIONS)[0].held)
        assert web.num_threads() <= threads + 4  # The event loop's own, started on demand.
        assert web.num_fds() <= descriptors + 5 + 16  # The two pools may have filled.
        run.release().assert_ran_once()
        assert logged() == ""


@pytest.mark.soak
def test_a_stream_and_a_wait_that_are_idle_for_two_minutes_still_deliver(rig):
    run = rig.start("steps", "sleep", seconds=120, stream_mode=["custom"])

    with ThreadPoolExecutor() as pool:
        wait, started_at = pool.submit(run.join), time.time()
        # The client gives up after 60 s of silence, and does not reconnect.
        stream = rig.http.get(f"{run.path}/stream").text

    assert time.time() - started_at > 100
    assert "event: custom" in stream
    assert "event: gap" not in stream
    assert wait.result()["log"] == ALL_STEPS
