"""An operator takes a thread from its worker, without waiting for the lease to run out."""

from collections.abc import Collection
from typing import Any

from consistency.base.connections import postgres
from consistency.base.connections.loops import spawn
from consistency.base.errors import Conflict, Invalid, Stale
from consistency.base.locks.fence import Fence
from consistency.queue import events, status
from consistency.queue.recovery import free_lock
from consistency.records.audit import log
from consistency.records.runs.models import Attempt
from consistency.records.runs.rows import RUNNING_COLUMNS, RunningRun
from consistency.records.threads.rows import thread_by_key

HOLDER = f"""
SELECT {RUNNING_COLUMNS}, coalesce(host || ':' || pid, worker_id::text) AS worker
FROM consistency_run AS run LEFT JOIN consistency_worker AS worker ON worker.id = worker_id
WHERE thread_id = %(thread)s AND status = 'running' AND fence = %(fence)s
"""
IN_FLIGHT = """
SELECT id, name, node, sent_at FROM consistency_effect WHERE status = 'started' AND id = ANY(ARRAY(
    SELECT effect_id FROM consistency_effectuse WHERE thread_id = %(thread)s AND is_open
)) ORDER BY id
"""


async def effects_in_flight(thread: int) -> list[Any]:
    return await postgres.fetch(IN_FLIGHT, thread=thread)


async def take_over(
    fence: Fence, by: str, reason: str, known_effects: Collection[int] = ()
) -> None:
    """Fence out exactly the holder that the operator saw, and let any worker carry the run on.

    `known_effects` are the effects in flight of which the operator has been warned.
    """
    if not reason.strip():
        raise Invalid("Give a reason.")
    async with postgres.transaction():
        # Starting an effect also locks this row, so no effect can start after the check.
        await thread_by_key(fence.thread, lock=True)
        holder = await postgres.fetch_one(HOLDER, thread=fence.thread, fence=fence.number)
        if holder is None:
            raise Conflict("That worker no longer holds the thread. Nothing was changed.")
        run = RunningRun(*holder[:-1])
        effects = await effects_in_flight(fence.thread)
        if any(effect.id not in known_effects for effect in effects):
            raise Stale("An effect has started since this page was loaded. Nothing was changed.")
        has_ended = await status.requeue(fence, run.id, Attempt.Cause.TAKEOVER)
        await log.record(
            by,
            "lock.taken_over",
            f"run {run.run_id}",
            thread=fence.thread,
            reason=reason.strip(),
            fence=fence.number,
            worker=holder.worker,
            effects_in_flight=[effect.name for effect in effects],
        )
    if has_ended:
        events.announce_end(run.run_id)
    events.nudge_worker(run.worker_id)
    spawn(free_lock(run))
