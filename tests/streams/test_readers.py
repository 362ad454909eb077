"""Many readers, slow readers, and readers that come and go."""

import asyncio
import contextlib
import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from consistency.base.connections import orm
from consistency.base.connections.postgres import POOL_SIZE, SEARCH_POOL_SIZE
from tests.streams.test_thread_streams import events_in
from tests.support.waiting import wait_for


def request_for(cluster, path):
    return (
        f"GET {path} HTTP/1.0\r\nHost: localhost\r\nx-api-key: {cluster.api_key}\r\n\r\n".encode()
    )


def start_counting(cluster, **graph_input):
    thread = cluster.new_thread()
    options = {"stream_mode": "custom", "stream_resumable": True}
    run = cluster.sdk.runs.create(thread, "counter", input=graph_input, **options)
    return thread, f"/threads/{thread}/runs/{run['run_id']}"


@contextlib.contextmanager
def stalled_reader(cluster, path):
    """It has asked, and reads nothing until the test does."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.connect(("127.0.0.1", cluster.webs[0].port))
        connection.sendall(request_for(cluster, f"{path}/stream"))
        with connection.makefile("rb") as lines:
            assert b" 200 " in lines.readline()
            yield lines


def numbers_in(lines):
    """Each event's number, or its name if it has none."""
    pairs = itertools.pairwise(lines)
    return [
        json.loads(data[6:]).get("number", name[7:].strip().decode())
        for name, data in pairs
        if name.startswith(b"event: ")
    ]


def test_slow_and_reconnecting_readers_each_get_all_5000_events_in_order(cluster, tmp_path):
    gate = tmp_path / "gate"
    _, path = start_counting(cluster, count=5000, padding=2000, gate=str(gate))

    def reconnecting(every):
        heard, last_id = [], "-1"
        for web in itertools.cycle(cluster.webs):
            url, headers = f"{web.url}{path}/stream", {"Last-Event-ID": last_id}
            with cluster.http.stream("GET", url, headers=headers) as response:
                for name, data, last_id in itertools.islice(events_in(response), every):  # noqa: B007
                    heard.append(data.get("number", name))
                    if heard[-1] == 2499:
                        gate.touch()
            if heard[-1] == "end":
                break
        return heard

    with stalled_reader(cluster, path) as slow, ThreadPoolExecutor() as pool:
        results = [*pool.map(reconnecting, (457, 999, 1733)), numbers_in(slow)]

    assert results == [["metadata", *range(5000), "end"]] * 4


def test_stalled_readers_cost_little_memory_and_are_told_what_they_missed(cluster, tmp_path):
    gate, web = tmp_path / "gate", psutil.Process(cluster.webs[0].pid)
    _, path = start_counting(cluster, count=1200, padding=50_000, gate=str(gate))
    key = f"interlock:events:{path.rpartition('/')[2]}"
    wait_for(lambda: any(id.endswith(b"-601") for id, _ in cluster.redis().xrevrange(key, count=1)))
    before = web.memory_info().rss

    with contextlib.ExitStack() as stack:
        # Each is 30 MB behind.
        readers = [stack.enter_context(stalled_reader(cluster, path)) for _ in range(20)]
        gate.touch()
        assert cluster.http.get(f"{path}/join").json()["count"] == 1200
        assert web.memory_info().rss - before < 100 * 2**20
        assert cluster.redis().memory_usage(key, samples=0) < 45 * 2**20
        heard = numbers_in(readers[0])

    # Sockets go on filling while the run writes, so it may fall behind more than once.
    assert (heard[0], "gap" in heard, heard[-2:]) == ("metadata", True, [1199, "end"])
    assert heard[1] in (0, "gap")
    for before, after in itertools.pairwise(heard[1:-1]):
        assert "gap" in (before, after) or after == before + 1


@pytest.mark.parametrize("route", ["join", "stream"])
def test_reader_that_asked_for_it_cancels_the_run_by_leaving(cluster, tmp_path, route):
    _, path = start_counting(cluster, count=2, gate=str(tmp_path / "never"))

    with cluster.http.stream("GET", f"{path}/{route}?cancel_on_disconnect=1") as response:
        assert response.status_code == 200

    wait_for(lambda: cluster.http.get(path).json()["status"] == "interrupted")


async def test_a_thousand_idle_streams_leave_the_pools_to_other_calls(cluster, tmp_path):
    gate, web = tmp_path / "gate", cluster.webs[0]
    _, run = start_counting(cluster, count=2, gate=str(gate))
    threads = [cluster.new_thread() for _ in range(50)]

    async def follow(path):
        reader, writer = await asyncio.open_connection("127.0.0.1", web.port)
        writer.write(request_for(cluster, f"{path}/stream"))
        assert b" 200 " in await reader.readline()
        return reader, writer

    paths = [run] * 500 + [f"/threads/{thread}" for thread in threads] * 10
    streams = await asyncio.gather(*map(follow, paths))

    for thread in threads:
        assert cluster.sdk.runs.wait(thread, "doubler", input={"n": 1}) == {"n": 2}
    database = cluster.servers.postgres.port
    sockets = psutil.Process(web.pid).net_connections()
    connections = sum(each.raddr[1:] == (database,) for each in sockets)
    assert 1 <= connections <= POOL_SIZE + SEARCH_POOL_SIZE + orm.THREADS + 1  # One records keys.
    gate.touch()
    for path, (reader, writer) in zip(paths, streams, strict=True):
        await reader.readuntil(b"event: end" if path == run else b"run_done")
        writer.close()
