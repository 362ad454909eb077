"""Interlock and Aegra, each with a database of its own on the same Postgres and Redis."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import psycopg

from benchmarks.api import Api
from portal.stack.ports import free_port
from tests.support.cluster import Cluster
from tests.support.proxy import with_port
from tests.support.servers import Servers, with_path
from tests.support.waiting import wait_for

HERE = Path(__file__).parent
# Its fastest set-up that survives a crash.
AEGRA_SETTINGS = {
    "REDIS_BROKER_ENABLED": "true",
    "WORKER_COUNT": "3",
    "N_JOBS_PER_WORKER": "100",
    "REDIS_MAX_CONNECTIONS": "1000",
    "OTEL_TARGETS": "",
    "LANGSMITH_TRACING": "false",
    "LOG_LEVEL": "WARNING",
}
STATEMENTS = """
SELECT coalesce(sum(calls), 0) FROM pg_stat_statements
WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@dataclass
class System:
    name: str
    api: Api
    database_url: str
    pids: list[int]
    worker_pids: list[int]
    server_pids: list[int]

    @property
    def is_peer(self):
        return self.name == "Aegra"

    def statements(self):
        return self._number(STATEMENTS)

    def stored_bytes(self):
        return self._number("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")

    def _number(self, query):
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            connection.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
            return int(connection.execute(query).fetchone()[0])


class Bench(contextlib.ExitStack):
    """With `delay`, both systems reach Postgres through a proxy that adds that many seconds."""

    def __init__(self, folder, delay):
        super().__init__()
        self.folder, self.delay = folder, delay

    def start_servers(self):
        self.servers = self.enter_context(Servers(self.folder))
        postgres = self.servers.postgres
        self._administer("ALTER SYSTEM SET shared_preload_libraries = pg_stat_statements")
        postgres.stop()
        postgres.start()
        self.port = postgres.port
        if self.delay:
            self.port = free_port()
            ports = map(str, (self.port, postgres.port, self.delay))
            self._spawn([sys.executable, HERE / "slow_link.py", *ports], os.environ)
        self.server_pids = [postgres._process.pid, self.servers.redis._process.pid]

    def interlock(self, workers):
        folder = self.folder / f"interlock-{workers}"
        folder.mkdir()
        cluster = Cluster(self.servers, folder, HERE / "langgraph.json", workers=workers)
        cluster.env["DATABASE_URL"] = with_port(cluster.database_url, self.port)
        self.enter_context(cluster)
        return System(
            "Interlock" if workers == 1 else f"Interlock, {workers} workers",
            Api(cluster.url, cluster.api_key),
            cluster.database_url,
            [process.pid for process in cluster.processes],
            [process.pid for process in cluster.workers],
            self.server_pids,
        )

    def aegra(self, environment):
        self._administer("CREATE DATABASE aegra")
        database_url, port = with_path(self.servers.postgres.url, "aegra"), free_port()
        graphs = json.loads((HERE / "langgraph.json").read_text())["graphs"]
        shared = {name: path for name, path in graphs.items() if path.startswith("./graphs.py")}
        (self.folder / "aegra.json").write_text(json.dumps({"graphs": shared}))
        shutil.copy(HERE / "graphs.py", self.folder)
        urls = {
            "DATABASE_URL": with_port(database_url, self.port),
            "REDIS_URL": with_path(self.servers.redis.url, 0),
        }
        env = os.environ | AEGRA_SETTINGS | urls
        command = [environment / "bin/uvicorn", "aegra_api.main:app", "--host", "127.0.0.1"]
        command += ["--port", str(port), "--loop", "uvloop", "--no-access-log"]
        # Two processes would race each other to create the tables.
        for workers in ("1", "2"):
            process = self._spawn([*command, "--workers", workers], env)
            wait_for(lambda: _is_up(f"http://127.0.0.1:{port}/health"), 120, "Aegra answers")
            if workers == "1":
                _end(process)
        api = Api(f"http://127.0.0.1:{port}", "")
        return System("Aegra", api, database_url, [process.pid], [], self.server_pids)

    def _administer(self, statement):
        with psycopg.connect(self.servers.postgres.url, autocommit=True) as connection:
            connection.execute(statement)

    def _spawn(self, command, env):
        with (self.folder / "peers.log").open("ab") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            process = subprocess.Popen(command, env=env, cwd=self.folder, **options)
        self.callback(_end, process)
        return process


def _end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_up(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url).is_success
