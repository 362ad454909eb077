"""Heartbeats and the sweep for abandoned runs, on a thread that no graph's node can block."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from consistency.base.connections import postgres, redis
from consistency.base.connections.loops import spawn
from consistency.base.connections.outages import Outage
from consistency.queue import events, workers
from consistency.queue.recovery import QUIET_IF_DISCONNECTED, Sweeper, fence_out
from consistency.records.runs.models import Attempt
from portal.worker.loop_watch import LoopWatch
from portal.worker.runner import Runner

logger = logging.getLogger(__name__)

INTERVAL = 0.5
# The worker claims runs only for this many seconds after a successful heartbeat.
CLAIM_WITHIN = 3.0


class Heartbeat:
    def __init__(self, runner: Runner, run_loop: asyncio.AbstractEventLoop) -> None:
        self.runner = runner
        self._run_loop, self._run_loop_watch = run_loop, LoopWatch(run_loop)
        self._beat_now = asyncio.Event()
        self._is_redis_up = False
        self._has_subscribed = False
        self._beat_at: float | None = None
        self._outage_at = float("-inf")
        self._tasks: list[asyncio.Task[None]] = []
        self.is_loop_wedged = False

    async def start(self) -> None:
        channel = events.worker_channel(self.runner.id)
        # Other workers check for this subscription to see whether this worker is alive.
        presence = redis.listen(channel, lambda _: self._beat_now.set(), self._on_subscribed)
        loops = presence, self._beat(), self._ping(), self._watch_run_loop(), self._sweep()
        self._tasks = [spawn(loop) for loop in loops]

    async def leave(self) -> None:
        """Hand over the runs that the drain left behind. The process must end right after this."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks, timeout=1)
        with contextlib.suppress(postgres.DatabaseDown):
            for run in await self._send_beat(is_consuming=False):
                await fence_out(run, Attempt.Cause.HANDOVER)
            await workers.forget_workers(leaving=self.runner.id)

    async def _send_beat(self, *, is_consuming: bool) -> list[Any]:
        runner, served = self.runner, self.runner.deployments.items()
        schemas = {name: each.schema.id if each.schema else None for name, each in served}
        return await workers.beat(
            runner.id, schemas, is_spare=bool(runner.only), is_consuming=is_consuming
        )

    def _on_subscribed(self) -> None:
        if self._has_subscribed:
            self._outage_at = time.monotonic()  # The other workers are reconnecting too.
        self._has_subscribed = self._is_redis_up = True
        self._beat_now.set()

    async def _beat(self) -> None:
        runner, outage = self.runner, Outage(logger, "The heartbeat")
        while True:
            self._beat_now.clear()
            asked_at = time.monotonic()
            is_responsive = not self._run_loop_watch.is_blocked
            is_consuming = self._is_redis_up and is_responsive and not runner.is_draining
            try:
                owned = await self._send_beat(is_consuming=is_consuming)
            except Exception as error:
                if not isinstance(error, postgres.DatabaseDown):
                    outage.report(error)
                self._outage_at = time.monotonic()
            else:
                outage.end()
                if self._is_late():
                    self._outage_at = time.monotonic()
                self._beat_at = time.monotonic()
                runner.may_claim_until = time.monotonic() + CLAIM_WITHIN if self._is_redis_up else 0
                fences = {row.fence for row in owned}
                self.is_loop_wedged = self._run_loop_watch.is_wedged(fences, runner.in_flight)
                self._run_loop.call_soon_threadsafe(runner.on_heartbeat, asked_at, owned)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL):
                    await self._beat_now.wait()

    def _is_late(self) -> bool:
        """Whether a heartbeat is overdue. The same cause may have delayed the other workers."""
        return bool(self._beat_at and time.monotonic() - self._beat_at > QUIET_IF_DISCONNECTED)

    def _seconds_since_outage(self) -> float:
        """Seconds since the last outage, which would also explain another worker's silence."""
        return 0 if self._is_late() else time.monotonic() - self._outage_at

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            self._is_redis_up = await redis.is_usable() and self._has_subscribed

    async def _watch_run_loop(self) -> None:
        watch = self._run_loop_watch
        while True:
            was_blocked = watch.is_blocked
            watch.sample()
            if watch.is_blocked and not was_blocked:
                run = self.runner.in_flight.get(watch.culprit or 0)
                logger.warning(
                    "%s is blocking the event loop, and with it every run of this worker. "
                    "Await the slow call, or make it from a sync node.",
                    f"Run {run.attempt.claim.run_id}" if run else "Something",
                )
            await asyncio.sleep(INTERVAL)

    async def _sweep(self) -> None:
        sweeper, outage = Sweeper(), Outage(logger, "Looking for abandoned runs")
        while not self.runner.only:
            await asyncio.sleep(INTERVAL)
            with outage.surviving(postgres.DatabaseDown):
                await sweeper.sweep(self._seconds_since_outage)
                await workers.forget_workers()
