"""Finding the run that kills its worker, without failing those that shared the process.

Runs that have been through two crashes are split among spare processes, and split again after each
further crash, until the culprit has a process to itself.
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

MOST_SPARES = 8
WAYS_TO_SPLIT = 4


class CrashIsolation:
    def __init__(self, runner: Runner, queues: list[str], launch: Launch) -> None:
        self.launch = launch
        self.runner = runner
        self.queues = queues
        # Each process, and the runs given to it.
        self._given: dict[subprocess.Popen[bytes], list[int]] = {}
        self._is_ending = False

    async def serve(self) -> None:
        outage = Outage(logger, "Starting a spare process")
        while not self._is_ending:
            self._given = {
                spare: runs for spare, runs in self._given.items() if spare.poll() is None
            }
            with outage.surviving(postgres.DatabaseDown):
                if self.runner.may_claim:
                    self._start_for(await waiting_suspects(self.runner.deployments))
            await asyncio.sleep(0.5)

    def terminate(self) -> None:
        self._is_ending = True
        for spare in list(self._given):
            spare.terminate()

    def wait(self, until: float) -> None:
        for spare in list(self._given):
            with contextlib.suppress(subprocess.TimeoutExpired):
                spare.wait(max(0, until - time.monotonic()))
            spare.kill()

    def _start_for(self, suspects: list[Any]) -> None:
        given = {run for runs in self._given.values() for run in runs}
        waiting = sorted((run for run in suspects if run.id not in given), key=lambda run: run.id)
        crowd = [run for run in waiting if not run.lone_crashes]
        groups = [[run] for run in waiting if run.lone_crashes]
        groups += [crowd[start::WAYS_TO_SPLIT] for start in range(min(WAYS_TO_SPLIT, len(crowd)))]
        for group in groups[: MOST_SPARES - len(self._given)]:
            if not self._is_ending:
                ids = [run.id for run in group]
                options = ["--queues", *self.queues, "--only", *map(str, ids)]
                self._given[self.launch.start("worker", *options)] = ids
