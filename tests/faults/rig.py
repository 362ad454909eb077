"""A cluster that serves `graphs/faults.py`, and what the tests ask of it."""

import contextlib
import json
import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
from celery import Celery

from tests.support.cluster import GRAPHS, Cluster
from tests.support.waiting import wait_for

ALL_STEPS = ["first", "middle", "last"]
BRISK = {"INTERLOCK_LEASE_SECONDS": "4", "INTERLOCK_DRAIN_SECONDS": "2"}


def in_parallel(function, items, width=16):
    with ThreadPoolExecutor(width) as pool:
        return list(pool.map(function, items))


def measured(what, seconds):
    """Shown by `pytest -rP`."""
    print(f"measured: {what}: {seconds:.1f} s")


@contextlib.contextmanager
def frozen(*pids):
    def send(number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):  # Postgres's sessions come and go.
                os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


class Rig(Cluster):
    def __init__(self, servers, folder, *, env=None, config=GRAPHS / "faults.json", **counts):
        env = {"FAULTS_FOLDER": str(folder), **(env or {})}
        super().__init__(servers, folder, config, env=env, **counts)
        self.lease = float(env.get("INTERLOCK_LEASE_SECONDS", 20))

    def with_workers(self, count):
        """Replace those that an earlier test has ended."""
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) > count:
            self.stop(self.workers.pop())
        while len(self.workers) < count:
            self.start_worker(wait=False)
        for worker in self.workers:
            self.wait_for_worker(worker)
        return self

    def stop(self, worker):
        worker.terminate()
        assert worker.wait(40) == 0

    def worker_with(self, pid):
        return next(worker for worker in self.workers if worker.pid == pid)

    def worker_id(self, worker):
        """It changes when the process restarts itself."""
        query = "SELECT id FROM consistency_worker WHERE pid = %s ORDER BY started_at DESC"
        return next((row.id for row in self.sql(query, worker.pid)), None)

    def start(self, graph, how=None, *, thread=None, seconds=0, headers=None, **options):
        thread = thread or str(uuid.uuid4())
        if "command" not in options:
            options.setdefault("input", {"how": how, "seconds": seconds})
        body = {"assistant_id": graph, "if_not_exists": "create", **options}
        reply = self.http.post(f"/threads/{thread}/runs", json=body, headers=headers)
        assert reply.status_code == 200, reply.text
        return Run(self, thread, reply.json()["run_id"], headers)

    def journal(self, name):
        path = self.folder / f"{name}.journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [SimpleNamespace(**json.loads(line)) for line in lines]

    def problems(self):
        reply = self.http.get("/ready")
        assert reply.status_code == (503 if reply.json()["problems"] else 200)
        return reply.json()["problems"]

    def deliver_wake_ups(self, count):
        """Return once workers have taken them all."""
        options = {"global_keyprefix": "interlock:celery:"}
        with Celery(broker=self.redis_url, set_as_current=False) as app:
            app.conf.broker_transport_options = options
            for _ in range(count):
                app.send_task("interlock.wake", queue="default")
        wait_for(lambda: not self.redis().llen("interlock:celery:default"), 60)

    @contextlib.contextmanager
    def logging(self):
        """Yield a function that returns what has been logged since."""
        start = self.log.stat().st_size
        yield lambda: self.log.read_bytes()[start:].decode()

    def postgres_pids(self):
        server = psutil.Process(self.servers.postgres.pid)
        return [server.pid, *(child.pid for child in server.children())]


class Run:
    def __init__(self, rig, thread, run_id, headers=None):
        self.rig, self.thread, self.id, self.headers = rig, thread, run_id, headers
        self.path = f"/threads/{thread}/runs/{run_id}"

    def _get(self, path):
        return self.rig.http.get(path, headers=self.headers).raise_for_status().json()

    def join(self):
        return self._get(f"{self.path}/join")

    def status(self):
        return self._get(self.path)["status"]

    def thread_status(self):
        return self._get(f"/threads/{self.thread}")["status"]

    def state(self):
        return self._get(f"/threads/{self.thread}/state")

    def row(self):
        return self.rig.sql("SELECT * FROM consistency_run WHERE run_id = %s", self.id)[0]

    def causes(self):
        """Why each earlier attempt ended."""
        query = "SELECT cause FROM consistency_attempt WHERE run_id = %s ORDER BY id"
        return [row.cause for row in self.rig.sql(query, self.row().id)]

    def nodes(self):
        return [entry.node for entry in self.rig.journal(self.thread)]

    def entries(self, node="middle"):
        return [entry for entry in self.rig.journal(self.thread) if entry.node == node]

    def entered(self, times=1, node="middle", timeout=60):
        """Wait until the node has started that often, and return that entry."""
        wait_for(lambda: len(self.entries(node)) >= times, timeout, f"{node} starts, {times}x")
        return self.entries(node)[times - 1]

    def release(self):
        (self.rig.folder / f"{self.thread}.go").touch()
        return self

    def cancel(self, action="interrupt", wait=True):
        return self.rig.http.post(f"{self.path}/cancel", params={"action": action, "wait": wait})

    def then(self, graph="steps", how=None, **options):
        return self.rig.start(graph, how, thread=self.thread, **options)

    def events(self):
        parts = self.rig.sdk.runs.join_stream(self.thread, self.id, last_event_id="-1")
        return [(part.event, part.data) for part in parts]

    def assert_ran_once(self):
        assert self.join()["log"] == self.nodes() == ALL_STEPS
        assert self.status() == "success"


def beats(rig, count):
    """Wait until some worker has had that many more chances to take work."""
    since = time.time() + count * 0.5
    query = "SELECT 1 FROM consistency_worker WHERE heartbeat_at > to_timestamp(%s)"
    wait_for(lambda: rig.sql(query, since))
