"""Finding the run that kills its worker, without failing those that shared the process.

Runs that have been through two crashes are split among spare processes, and split again after each
further crash, until the culprit has a process to itself.
"""

import asyncio
import contextlib
import subprocess
import sys
from typing import Any

from consistency.connections import postgres
from consistency.runs.claims import waiting_suspects
from portal.worker.runner import Runner

MOST_SPARES = 8
WAYS_TO_SPLIT = 4


class Spares:
    def __init__(self, runner: Runner, queues: list[str]) -> None:
        self.runner = runner
        self.queues = queues
        # Each process, and the runs given to it.
        self._given: dict[subprocess.Popen[bytes], list[int]] = {}

    async def serve(self) -> None:
        while not self.runner.is_draining:
            self._given = {
                spare: runs for spare, runs in self._given.items() if spare.poll() is None
            }
            with contextlib.suppress(postgres.DatabaseDown):
                if self.runner.may_claim:
                    self._start_for(await waiting_suspects(self.runner.limits))
            await asyncio.sleep(0.5)

    def terminate(self) -> None:
        for spare in list(self._given):
            spare.terminate()

    def wait(self, seconds: float) -> None:
        for spare in list(self._given):
            with contextlib.suppress(subprocess.TimeoutExpired):
                spare.wait(seconds)
            spare.kill()

    def _start_for(self, suspects: list[Any]) -> None:
        given = {run for runs in self._given.values() for run in runs}
        waiting = sorted((run for run in suspects if run.id not in given), key=lambda run: run.id)
        crowd = [run for run in waiting if not run.lone_crashes]
        groups = [[run] for run in waiting if run.lone_crashes]
        groups += [crowd[start::WAYS_TO_SPLIT] for start in range(min(WAYS_TO_SPLIT, len(crowd)))]
        for group in groups[: MOST_SPARES - len(self._given)]:
            command = [
                "worker",
                "--queues",
                *self.queues,
                "--only",
                *(str(run.id) for run in group),
            ]
            spare = subprocess.Popen([sys.executable, "-P", "-m", "portal", *command])
            self._given[spare] = [run.id for run in group]
