"""A cluster that starts at version 1 of `payments`, and can add processes at version 3."""

import contextlib
import json
import os
import signal
import subprocess

from langgraph_sdk import get_sync_client

from tests.support.cluster import GRAPHS, Cluster
from tests.support.servers import INTERLOCK
from tests.support.waiting import wait_for

NEW = {"PAYMENTS_VERSION": "3"}
HEARTBEAT = "UPDATE consistency_worker SET heartbeat_at = now() + %s::interval WHERE pid = ANY(%s)"


class Rollout(Cluster):
    def __init__(self, servers, folder):
        self.traps = folder
        super().__init__(
            servers, folder, GRAPHS / "deploys.json", env={"PAYMENTS_TRAPS": str(folder)}
        )

    def add_new_processes(self):
        """`sdk` stays with the old web process. `url`, for operators, moves to the new one."""
        web, worker = self.start_web(env=NEW, wait=False), self.start_worker(env=NEW, wait=False)
        self.wait_for_web(web)
        self.wait_for_worker(worker)
        self.url, self.new_sdk = web.url, get_sync_client(url=web.url, api_key=self.api_key)
        return worker

    def paused(self, amount):
        thread = self.new_thread()
        self.sdk.runs.wait(thread, "payments", input={"amount": amount})
        return thread

    def state(self, *arguments, env=NEW):
        """Run `interlock state`, and return its exit code and what it says of the graph."""
        command = [*INTERLOCK, "state", *arguments, "--json"]
        done = subprocess.run(command, env=self.env | env, capture_output=True, text=True)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        return done.returncode, report.get("error") or report["graphs"][0]

    @contextlib.contextmanager
    def frozen(self, workers):
        """They count as alive throughout, however slow the machine is."""
        pids = [each.pid for each in workers]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            self.sql(HEARTBEAT, "1 min", pids)
            yield
            self.sql(HEARTBEAT, "0", pids)
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    def kill_in_trap(self, amount):
        """Kill the worker that is migrating this amount."""
        trap = self.traps / str(amount)
        pid = int(wait_for(trap.read_text, 60, "a worker is in the migration"))
        self.kill(next(each for each in self.workers if each.pid == pid))
        trap.unlink()

    def backfill(self):
        return self.sql("SELECT * FROM consistency_backfill ORDER BY id")[-1]
