"""Finding the run that kills its worker, without failing the other runs of that worker.

Runs that have been through two crashes are split among child processes. After each further crash
they are split again, until the run that causes the crashes has a process to itself.
"""

import asyncio
import contextlib
import logging
import subprocess
import time
from typing import Any

from consistency.base.connections import postgres
from consistency.base.connections.outages import Outage
from consistency.queue.claims import waiting_suspects
from portal.worker.launch import Launch
from portal.worker.runner import Runner

logger = logging.getLogger(__name__)

MAX_CHILDREN = 8
WAYS_TO_SPLIT = 4


class CrashIsolation:
    def __init__(self, runner: Runner, queues: list[str], launch: Launch) -> None:
        self.launch = launch
        self.runner = runner
        self.queues = queues
        # The ids of the runs that each child process was given.
        self._children: dict[subprocess.Popen[bytes], list[int]] = {}
        self._is_stopping = False

    async def serve(self) -> None:
        outage = Outage(logger, "Starting a process for crash isolation")
        while not self._is_stopping:
            self._children = {
                child: runs for child, runs in self._children.items() if child.poll() is None
            }
            with outage.surviving(postgres.DatabaseDown):
                if self.runner.may_claim:
                    self._start_for(await waiting_suspects(self.runner.deployments))
            await asyncio.sleep(0.5)

    def terminate(self) -> None:
        self._is_stopping = True
        for child in list(self._children):
            child.terminate()

    def wait(self, until: float) -> None:
        for child in list(self._children):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(0, until - time.monotonic()))
            child.kill()

    def _start_for(self, suspects: list[Any]) -> None:
        given = {run for runs in self._children.values() for run in runs}
        waiting = sorted((run for run in suspects if run.id not in given), key=lambda run: run.id)
        shared = [run for run in waiting if not run.lone_crashes]
        # A run that has already crashed a process on its own is given its own process again.
        groups = [[run] for run in waiting if run.lone_crashes]
        groups += [shared[start::WAYS_TO_SPLIT] for start in range(min(WAYS_TO_SPLIT, len(shared)))]
        for group in groups[: MAX_CHILDREN - len(self._children)]:
            if not self._is_stopping:
                ids = [run.id for run in group]
                options = ["--queues", *self.queues, "--only", *map(str, ids)]
                self._children[self.launch.start("worker", *options)] = ids
