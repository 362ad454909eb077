"""No request, to the admin or the API, may use up the process that they share."""

import contextlib
import re
import socket

import psutil
import pytest

from portal.admin.site.handler import PAGES_AT_ONCE
from tests.support.waiting import wait_for


def request(cluster, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", cluster.webs[0].port), timeout=20)
    connection.sendall(f"{head}\r\nHost: 127.0.0.1\r\n\r\n".encode() + body)
    return connection


def test_slow_middleware_and_abandoned_requests_stall_nothing_and_leak_no_thread(cluster, tmp_path):
    def threads():
        return psutil.Process(cluster.webs[0].pid).num_threads()

    cluster.http.get("/admin/login/")
    at_rest, thread = threads(), cluster.new_thread()
    slow = f"GET /admin/login/ HTTP/1.1\r\nX-Hold: {tmp_path}"
    stream = f"GET /threads/{thread}/stream HTTP/1.1\r\nx-api-key: {cluster.api_key}"
    try:
        with contextlib.ExitStack() as abandoned:
            for _ in range(100):
                request(cluster, slow).close()
                abandoned.enter_context(request(cluster, slow))
                abandoned.enter_context(request(cluster, stream))
                abandoned.enter_context(request(cluster, f"{slow}\r\nContent-Length: 9", b"a"))
            wait_for(lambda: len([*tmp_path.iterdir()]) >= PAGES_AT_ONCE, what="requests are held")
            assert cluster.http.get(f"/threads/{thread}").is_success
            assert threads() <= at_rest + PAGES_AT_ONCE + 4
        assert cluster.http.get("/ok").is_success
    finally:
        (tmp_path / "go").touch()

    assert cluster.http.get("/admin/login/").is_success
    wait_for(lambda: threads() <= at_rest + 4, what="the threads end")


@pytest.mark.parametrize("path", ["/admin/login/", "/static/portal/admin.css", "/threads"])
def test_large_body_is_refused_before_it_has_all_come(cluster, path):
    head = f"POST {path} HTTP/1.1\r\nx-api-key: {cluster.api_key}\r\nContent-Length: {2**40}"

    with request(cluster, head, b"x" * (2**20 + 1)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_endless_header_is_cut_off(cluster):
    with pytest.raises(ConnectionError):
        request(cluster, "GET /ok HTTP/1.1\r\nX: " + "x" * 2**25).close()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/runs", {"assistant_id": "support", "stream_mode": ["x", "y"]}),
        ("/runs", {"assistant_id": "support", "config": {"tags": [1, 2]}}),
        ("/threads/search", {"extract": {"a": 1, "b": 2}}),
        ("/store/namespaces", {"prefix": [1, 2]}),
    ],
)
def test_checking_stops_at_the_first_wrong_item(cluster, path, body):
    detail = cluster.http.post(path, json=body).json()["detail"]

    assert len(re.findall(r"\w\.[01ab]: ", detail)) == 1, detail
