"""A Postgres that is unsupported, full, read-only, short of connections or behind PgBouncer."""

import contextlib
import os
import re
import subprocess

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver

from consistency.operations.threads import converting
from portal.importing.sources import opened
from tests.graphs import pauses
from tests.support.browser import Operator
from tests.support.cluster import GRAPHS, Cluster
from tests.support.disk import small_disk
from tests.support.pgbouncer import pgbouncer
from tests.support.proxy import Proxy
from tests.support.servers import INTERLOCK, with_path
from tests.support.waiting import wait_for

OTHER_SESSIONS = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid()
"""


def new_database(servers, name, encoding="UTF8"):
    with psycopg.connect(servers.postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding} LOCALE 'C'")
    return with_path(servers.postgres.url, name)


def refusal(servers, command, url):
    env = os.environ | {"DATABASE_URL": url, "REDIS_URL": servers.redis.url}
    done = subprocess.run(
        [*INTERLOCK, command], env=env, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(("command", "encoding"), [("migrate", "LATIN1"), ("worker", "SQL_ASCII")])
def test_database_that_is_not_utf8_is_refused_by_name(servers, command, encoding):
    url = new_database(servers, f"in_{encoding.lower()}", encoding)

    assert f"in the encoding {encoding}. Interlock needs UTF-8" in refusal(servers, command, url)


def test_old_postgres_is_refused_by_name(servers):
    def as_old(data):
        return re.sub(rb"(?<=server_version\0)\d\d", b"13", data)

    with Proxy(servers.postgres.url, as_old) as proxy:
        line = refusal(servers, "worker", proxy.url)

    assert re.search(r"names Postgres 13\.\d+\. Interlock needs Postgres 14 or later", line)


async def test_import_through_pgbouncer_reads_only_and_leaves_nothing_behind(servers):
    source = new_database(servers, "shared_source")
    with PostgresSaver.from_conn_string(source) as saver:
        saver.setup()
        graph = pauses.nested.copy({"checkpointer": saver})
        graph.invoke({"given": "Ship it?"}, {"configurable": {"thread_id": "order"}})

    with pgbouncer(source) as url, contextlib.ExitStack() as stack:
        async with opened(url, []) as found:
            assert found.names == ["order"]
            for _ in range(8):  # Enough for psycopg to prepare a statement, if it may.
                assert await converting.listed(found.saver, "order")
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                found.saver.delete_thread("order")

        # Each keeps its transaction open, so together they get all of PgBouncer's connections.
        for other in [stack.enter_context(psycopg.connect(url)) for _ in range(4)]:
            assert other.execute("SHOW transaction_read_only").fetchone() == ("off",)
            assert other.execute("SELECT name FROM pg_prepared_statements").fetchall() == []


def readiness(cluster):
    reply = cluster.http.get("/ready")
    assert reply.status_code == (503 if reply.json()["problems"] else 200)
    return reply.json()


def test_ready_says_that_the_disk_is_full_for_as_long_as_runs_are_refused(servers, tmp_path):
    cluster = Cluster(servers, tmp_path, GRAPHS / "encrypted.json")
    run = {"assistant_id": "card", "input": {"card": "1"}}
    with small_disk() as disk, disk.holding(cluster.database_url), cluster:
        assert readiness(cluster) == {"ready": True, "problems": {}}

        with disk.full():
            assert cluster.http.post("/runs", json=run).status_code == 503
            problems = wait_for(lambda: readiness(cluster)["problems"])
            assert problems == {
                "database": "Postgres cannot store anything more: its disk is full."
            }

        wait_for(lambda: readiness(cluster)["ready"])
        assert cluster.http.post("/runs/wait", json=run).json()["receipt"] == "1"
        assert not cluster.sql("SELECT 1 FROM pg_class WHERE relname ~ 'interlock_probe'")


def test_ready_warns_of_few_connections_and_says_when_postgres_is_read_only(servers, tmp_path):
    with Cluster(servers, tmp_path, GRAPHS / "encrypted.json") as cluster:
        ((name,),) = cluster.sql("SELECT current_database()")
        assert "warnings" not in readiness(cluster)

        cluster.sql(f"ALTER DATABASE {name} CONNECTION LIMIT 6")
        said = readiness(cluster)
        assert said["ready"]
        assert "CONNECTION LIMIT allows 6" in said["warnings"]["connections"]
        assert "running out of connections" in Operator(cluster).read("/admin/")

        cluster.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        cluster.sql(OTHER_SESSIONS)
        wait_for(lambda: "database" in readiness(cluster)["problems"])
