"""Real web and worker processes on one database, to be used as their users would."""

import contextlib
import json
import os
import secrets
import signal
import ssl
import subprocess
from pathlib import Path

import httpx
import redis
from langgraph_sdk import get_client, get_sync_client

from portal.stack.ports import free_port
from tests.support.forking import Fork, is_client
from tests.support.servers import INTERLOCK
from tests.support.session import Session
from tests.support.waiting import wait_for

GRAPHS = Path(__file__).parents[1] / "graphs"
# Loading the system's certificates for each client would take longer than most tests.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Cluster:
    """`config` is a langgraph.json. `env` is added to every process's environment."""

    def __init__(self, servers, folder, config, *, webs=1, workers=1, env=None, program=INTERLOCK):
        self.servers, self.folder, self.program = servers, folder, program
        self.database_url, self.redis_url = servers.fresh_urls()
        self.api_key = f"ilk_{secrets.token_urlsafe(32)}"
        self.login = {"username": "admin", "password": secrets.token_hex(8)}
        self.env = os.environ | {
            "DATABASE_URL": self.database_url,
            "REDIS_URL": self.redis_url,
            "INTERLOCK_SECRET_KEY": secrets.token_hex(32),
            "INTERLOCK_CONFIG": str(config),
            **(env or {}),
        }
        self.log = folder / "cluster.log"
        self.processes, self.webs, self.workers = [], [], []
        self._counts = webs, workers
        self._session = Session()

    def __enter__(self):
        webs, workers = self._counts
        try:
            self.redis().flushdb()
            for _ in range(webs):
                self.start_web(wait=False)
            for _ in range(workers):
                self.start_worker(wait=False)
            self.command("prepare", input=json.dumps({"api_key": self.api_key, **self.login}))
            for web in self.webs:
                self.wait_for_web(web)
            for worker in self.workers:
                self.wait_for_worker(worker)
        except BaseException:
            self.__exit__()
            raise
        self.url = self.webs[0].url if self.webs else None
        self.sdk = get_sync_client(url=self.url, api_key=self.api_key) if self.url else None
        self.http = httpx.Client(
            base_url=self.url or "", headers={"x-api-key": self.api_key}, timeout=60
        )
        return self

    def __exit__(self, *_):
        for process in self.processes:
            self.kill(process)
        self._session.close()
        if self.log.exists():
            print(self.log.read_text()[-20_000:])  # Shown if a test has failed.

    def start_web(self, *, port=None, env=None, wait=True):
        port = port or free_port()
        web = self._spawn(["web", "--port", str(port)], env)
        web.port, web.url = port, f"http://127.0.0.1:{port}"
        self.webs.append(web)
        if wait:
            self.wait_for_web(web)
        return web

    def start_worker(self, *arguments, env=None, wait=True):
        worker = self._spawn(["worker", *arguments], env)
        self.workers.append(worker)
        if wait:
            self.wait_for_worker(worker)
        return worker

    def wait_for_web(self, web):
        def answers():
            assert web.poll() is None, "The web process has exited."
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{web.url}/ok", verify=NO_CERTIFICATES).is_success

        wait_for(answers, 60, "the web process answers")

    def wait_for_worker(self, worker):
        def consumes():
            assert worker.poll() is None, "The worker has exited."
            query = "SELECT 1 FROM consistency_worker WHERE pid = %s AND is_consuming"
            return self.sql(query, worker.pid)

        wait_for(consumes, 60, "the worker consumes")

    def kill(self, process):
        """SIGKILL, for the process and any that it has started."""
        if not getattr(process, "was_killed", False):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            process.was_killed = True

    def command(self, *arguments, input=None, check=True):
        """Run `interlock` with these arguments."""
        done = subprocess.run(
            [*INTERLOCK, *arguments], env=self.env, input=input, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def new_key(self, client, *scopes):
        options = ["--scopes", *scopes] if scopes else []
        return self.command("keys", "create", client, *options).stdout.strip()

    def async_sdk(self, web=0):
        return get_client(url=self.webs[web].url, api_key=self.api_key)

    def new_thread(self):
        return self.sdk.threads.create()["thread_id"]

    def sql(self, statement, *params):
        return self._session.execute(self.database_url, statement, params or None)

    def redis(self):
        return redis.Redis.from_url(self.redis_url)

    def _spawn(self, arguments, env):
        start = Fork if is_client(self.program) else subprocess.Popen
        with self.log.open("ab") as log:
            process = start(
                [*self.program, *arguments],
                env=self.env | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process
