"""Heartbeats and sweeps, on a thread of their own so that no node can hold them up."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from redis.exceptions import RedisError

from consistency.connections import postgres, redis
from consistency.connections.loops import spawn
from consistency.runs import events, workers
from consistency.runs.recovery import QUIET_IF_DISCONNECTED, Sweeper
from portal.worker.runner import Runner

logger = logging.getLogger(__name__)

INTERVAL = 0.5
# A run loop that has not looked for work for this long does not count as consuming.
UNRESPONSIVE_AFTER = 10.0


class Pulse:
    def __init__(self, runner: Runner, on_run_loop: Callable[..., Any]) -> None:
        self.runner = runner
        self._on_run_loop = on_run_loop
        self._is_nudged = asyncio.Event()
        self._is_redis_up = False
        self._has_subscribed = False
        self._beat_at: float | None = None
        self._troubled_at = float("-inf")
        self._tasks: list[asyncio.Task[None]] = []
        # Blocking the loop is allowed, but not past the end of a run that is on it.
        self.is_loop_wedged = False

    async def start(self) -> None:
        channel = events.worker_channel(self.runner.id)
        # The subscription itself is the sign of life that other workers look for.
        presence = redis.listen(channel, lambda _: self._is_nudged.set(), self._on_subscribed)
        self._tasks = [
            spawn(work) for work in (presence, self._beat(), self._ping(), self._sweep())
        ]

    async def leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks, timeout=1)
        with contextlib.suppress(postgres.DatabaseDown):
            await workers.forget_workers(leaving=self.runner.id)

    def _on_subscribed(self) -> None:
        if self._has_subscribed:
            self._troubled_at = time.monotonic()  # The other workers are reconnecting too.
        self._has_subscribed = self._is_redis_up = True
        self._is_nudged.set()

    async def _beat(self) -> None:
        runner = self.runner
        while True:
            self._is_nudged.clear()
            asked_at = time.monotonic()
            is_responsive = asked_at - runner.looked_at < UNRESPONSIVE_AFTER
            is_consuming = self._is_redis_up and is_responsive and not runner.is_draining
            try:
                owned = await workers.beat(
                    runner.id,
                    list(runner.deployments),
                    is_spare=bool(runner.only),
                    is_consuming=is_consuming,
                )
            except Exception as error:
                logger.warning("Missed a heartbeat: %s", error)
                self._troubled_at = time.monotonic()
                self._on_run_loop(runner.wake)
            else:
                self._note_beat()
                runner.may_claim = self._is_redis_up
                ended = set(runner.in_flight) - {row.fence for row in owned}
                self.is_loop_wedged = bool(ended) and not is_responsive
                self._on_run_loop(runner.on_heartbeat, asked_at, owned)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL):
                    await self._is_nudged.wait()

    def _note_beat(self) -> None:
        if self._is_late():
            self._troubled_at = time.monotonic()
        self._beat_at = time.monotonic()

    def _is_late(self) -> bool:
        """Whatever held this worker up may have held the others up as well."""
        return bool(self._beat_at and time.monotonic() - self._beat_at > QUIET_IF_DISCONNECTED)

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            try:
                await redis.client().ping()
                self._is_redis_up = self._has_subscribed
            except RedisError:
                self._is_redis_up = False

    async def _sweep(self) -> None:
        sweeper = Sweeper()
        while not self.runner.only:
            await asyncio.sleep(INTERVAL)
            calm_for = 0 if self._is_late() else time.monotonic() - self._troubled_at
            try:
                await sweeper.sweep(calm_for)
                await workers.forget_workers()
            except postgres.DatabaseDown:
                pass
            except Exception:
                logger.exception("Could not look for abandoned runs.")
