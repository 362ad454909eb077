"""Claims runs and executes them concurrently, all on one event loop."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from consistency.base.connections import postgres
from consistency.base.connections.loops import spawn
from consistency.base.connections.outages import Outage
from consistency.effects import ledger
from consistency.engine.attempt import RunAttempt
from consistency.queue.claims import Claim, claim_runs, waiting_suspects
from consistency.queue.recovery import fence_out
from consistency.records.runs.models import Attempt
from portal.deployment import Deployment
from portal.live.topics import Topic, announce
from portal.monitoring.logs import log_ids
from portal.worker.node_threads import NodeThreads, current_fence

logger = logging.getLogger(__name__)

# A halted run first waits for its effects in flight.
LONGEST_HALT = ledger.GRACE + 3


@dataclass(frozen=True)
class InFlight:
    attempt: RunAttempt
    task: asyncio.Task[None]
    claimed_at: float


class Runner:
    """Other threads may use the attributes. Call the methods only on the runner's own loop."""

    def __init__(
        self, deployments: Mapping[str, Deployment], slots: int, only: list[int] | None
    ) -> None:
        self.id = uuid.uuid4()
        self.deployments = deployments
        self.slots = slots
        self.only = only
        self.threads = NodeThreads(slots)
        self.in_flight: dict[int, InFlight] = {}
        self.is_draining = False
        # A run cannot start without its lock, and must not start unless heartbeats get through.
        self.may_claim_until = 0.0
        # Set in a crash isolation process, once none of the runs in `only` is left.
        self.is_done = False
        self._outage = Outage(logger, "Looking for runs")
        self._not_in_flight: set[int] = set()
        self._wakeup = asyncio.Event()
        self._may_have_backlog = False
        self._owned: tuple[float, list[Any]] | None = None

    @property
    def may_claim(self) -> bool:
        return not self.is_draining and time.monotonic() < self.may_claim_until

    def wake(self) -> None:
        self._wakeup.set()

    def on_heartbeat(self, asked_at: float, owned: list[Any]) -> None:
        self._owned = asked_at, owned
        self.wake()

    async def serve(self) -> None:
        asyncio.get_running_loop().set_default_executor(self.threads)
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            with self._outage.surviving(postgres.DatabaseDown):
                await self._reconcile()
                await self._claim()

    async def drain(self, seconds: float) -> None:
        """Hand every run over: at its next step boundary, or after `seconds` wherever it is."""
        self.is_draining = True
        for stop, wait in ((RunAttempt.drain, seconds), (RunAttempt.halt, LONGEST_HALT)):
            for run in self.in_flight.values():
                stop(run.attempt)
            if self.in_flight:
                await asyncio.wait([run.task for run in self.in_flight.values()], timeout=wait)

    async def _claim(self) -> None:
        free = self.slots - len(self.in_flight)
        if not self.may_claim or self.is_done:
            return
        async for claim in claim_runs(self.id, self.deployments, free, self.only):
            free -= 1
            attempt = RunAttempt(claim, self.deployments[claim.graph_id])
            if self.is_draining:
                attempt.halt()
            task = spawn(self._run(claim, attempt))
            self.in_flight[claim.fence_number] = InFlight(attempt, task, time.monotonic())
        self._may_have_backlog = free <= 0
        if self._may_have_backlog and len(self.in_flight) < self.slots:
            self.wake()  # Runs have ended meanwhile.
        if self.only and not self.in_flight:
            self.is_done = all(
                run.id not in self.only for run in await waiting_suspects(self.deployments)
            )

    async def _run(self, claim: Claim, attempt: RunAttempt) -> None:
        current_fence.set(claim.fence_number)
        names = "thread_id", "run_id", "graph_id", "attempt"
        log_ids.set({name: getattr(claim, name) for name in names})
        announce(Topic.RUNS)
        try:
            await attempt.run()
        except Exception as error:
            # Otherwise a worker would claim the run again and hit the same error, for ever.
            logger.exception("Could not conclude run %s.", claim.run_id)
            with contextlib.suppress(Exception):
                await attempt.give_up(error)
        finally:
            del self.in_flight[claim.fence_number]
            announce(Topic.RUNS)
            if self._may_have_backlog or self.deployments[claim.graph_id].concurrency:
                self.wake()

    async def _reconcile(self) -> None:
        """Compare the runs in flight with the last heartbeat's. Never overlaps with `_claim`."""
        if self._owned is None:
            return
        (asked_at, owned), self._owned = self._owned, None
        stops = {row.fence: row.stop for row in owned}
        for fence, run in self.in_flight.items():
            is_taken_away = fence not in stops and run.claimed_at < asked_at
            if is_taken_away or stops.get(fence):
                run.attempt.halt()
        # Postgres may say that this worker owns a run that is not in flight. After one heartbeat,
        # the run may just have finished. After two, the reply to its claim must have been lost.
        earlier, self._not_in_flight = self._not_in_flight, stops.keys() - self.in_flight.keys()
        for row in owned:
            if row.fence in earlier:
                await fence_out(row, Attempt.Cause.HANDOVER)
