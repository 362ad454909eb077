"""Taking runs from dead workers, and enforcing deadlines. Every worker does this for all."""

import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.conf import settings
from redis.exceptions import RedisError

from consistency.base.connections import postgres, redis
from consistency.base.connections.loops import spawn
from consistency.base.locks.fence import Fence
from consistency.base.locks.thread_lock import RedisThreadLock, lock_token
from consistency.queue import events, status
from consistency.records.runs.models import Attempt, Stop
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.rows import RUNNING_COLUMNS, RunningRun
from consistency.records.runs.transitions import IS_LONG_OVERDUE
from consistency.records.threads.rows import thread_if_exists

logger = logging.getLogger(__name__)

# A dead worker loses its Redis connection at once, so a few missed heartbeats are enough. A worker
# that is connected but silent may be frozen or holding the GIL, and gets the whole lease.
QUIET_IF_DISCONNECTED = 1.5
# One sweep less than the above, so that a dead worker has been seen disconnected twice by then.
WATCHED_AFTER = 0.9
MOST_LONE_CRASHES = 2

TROUBLED = f"""
SELECT {RUNNING_COLUMNS}, run.attempt, run.crashes, run.lone_crashes, silence,
    deadline < now() AND NOT ({IS_LONG_OVERDUE} AND (heartbeat_at > deadline) IS NOT TRUE)
        AS is_overdue,
    worker.is_spare AND count(*) OVER (PARTITION BY run.worker_id) = 1 AS is_alone,
    EXISTS (
        SELECT FROM consistency_checkpoint WHERE thread_id = run.thread_id AND ns = ''
            AND fence = run.fence AND source = 'loop'
    ) AS has_progressed
FROM consistency_run AS run LEFT JOIN consistency_worker AS worker ON worker.id = run.worker_id,
LATERAL (
    -- A claim is a sign of life too, and no worker could send a heartbeat while Postgres was down.
    SELECT extract(
        epoch FROM now() - greatest(heartbeat_at, run.updated_at, pg_postmaster_start_time())
    )::float AS silence
) AS measured
WHERE run.status = 'running' AND (silence > %(quiet)s OR run.deadline < now())
"""


@dataclass(frozen=True)
class TroubledRun(RunningRun):
    attempt: int
    crashes: int
    lone_crashes: int
    # Seconds since its worker's last sign of life.
    silence: float
    is_overdue: bool | None
    is_alone: bool | None
    has_progressed: bool


class Sweeper:
    def __init__(self) -> None:
        self._disconnected: set[uuid.UUID] = set()

    async def sweep(self, stable_for: Callable[[], float]) -> None:
        """`stable_for` returns how long this worker has reached Postgres and Redis reliably.

        After an outage, other workers need time to send a heartbeat. They get less than a whole
        lease, or occasional hiccups would protect a frozen worker for ever.
        """
        runs = await postgres.fetch_as(TroubledRun, TROUBLED, quiet=WATCHED_AFTER)
        disconnected = await _disconnected({run.worker_id for run in runs})
        # A worker counts as gone the second time, since a live worker may be reconnecting.
        gone, self._disconnected = disconnected & self._disconnected, disconnected
        lease: float = settings.INTERLOCK_LEASE_SECONDS
        stable_seconds = (
            stable_for()
        )  # Only now, since the statement above may have waited out an outage.

        def is_abandoned(run: TroubledRun) -> bool:
            if run.worker_id in gone:
                return min(run.silence, stable_seconds) > QUIET_IF_DISCONNECTED
            return run.silence > lease and stable_seconds > lease / 2

        for worker, count in Counter(run.worker_id for run in runs if is_abandoned(run)).items():
            fate = "is gone" if worker in gone else f"has been silent for {lease:g} s"
            logger.warning("Worker %s %s. Recovering its runs: %d.", worker, fate, count)
        for run in runs:
            try:
                if is_abandoned(run):
                    await _take_from_dead_worker(run)
                elif run.is_overdue and not run.stop:
                    await _time_out(run)
                elif run.is_overdue:
                    await fence_out(run, Attempt.Cause.HANDOVER)
            except postgres.DatabaseDown:
                raise
            except Exception:  # One run must not keep the others from being recovered.
                logger.exception("Could not recover run %s.", run.run_id, extra=_ids(run))


async def fence_out(run: RunningRun, cause: Attempt.Cause, **counts: Any) -> None:
    """Take a run from its worker without that worker's help."""
    if await status.requeue(Fence(run.thread, run.fence), run.id, cause, **counts):
        events.announce_end(run.run_id)
    spawn(free_lock(run))


def _ids(run: TroubledRun) -> dict[str, Any]:
    return {"run_id": run.run_id, "attempt": run.attempt}


async def _disconnected(workers: set[uuid.UUID]) -> set[uuid.UUID]:
    if workers:
        with contextlib.suppress(RedisError):
            counts = await redis.client().pubsub_numsub(*map(events.worker_channel, workers))
            return {worker for worker, (_, count) in zip(workers, counts, strict=True) if not count}
    return set()


async def _take_from_dead_worker(run: TroubledRun) -> None:
    crashes = 1 if run.has_progressed else run.crashes + 1
    lone_crashes = 0 if run.has_progressed else run.lone_crashes + bool(run.is_alone)
    if lone_crashes < MOST_LONE_CRASHES:
        await fence_out(run, Attempt.Cause.CRASH, crashes=crashes, lone_crashes=lone_crashes)
        return
    outcome = Outcome.failed(
        "WorkerCrashed",
        f"The worker died {crashes} times at the same step of this run, the last {lone_crashes} "
        "times running nothing else. Look for a node that exits, crashes or exhausts memory.",
    )
    if await status.finish(Fence(run.thread, run.fence), run.id, outcome):
        message = "Run %s has failed, because it keeps killing its worker."
        logger.error(message, run.run_id, extra=_ids(run))
        events.announce_end(run.run_id)
    spawn(free_lock(run))


async def _time_out(run: TroubledRun) -> None:
    async with postgres.transaction():
        thread = await thread_if_exists(run.thread, lock=True)
        if thread and thread.fence == run.fence:
            logger.warning("Run %s has timed out.", run.run_id, extra=_ids(run))
            await status.stop_run(run.id, Stop.TIMEOUT)
            await status.advance(run.thread)


async def free_lock(run: RunningRun) -> None:
    with contextlib.suppress(RedisError):  # The lock expires by itself.
        await RedisThreadLock(redis.client()).release(
            run.thread, lock_token(run.worker_id, run.fence)
        )
