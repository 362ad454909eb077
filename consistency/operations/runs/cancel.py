"""Cancelling runs. A cancel is in Postgres before the caller hears yes."""

from collections.abc import Sequence

from consistency.base.connections import postgres
from consistency.queue import status
from consistency.records.audit import log
from consistency.records.principal import VISIBLE, Principal
from consistency.records.runs.models import Stop
from consistency.records.runs.rows import RunRow, run_by_key
from consistency.records.runs.transitions import EndedRun
from consistency.records.threads import request_keys
from consistency.records.threads.rows import thread_by_key, thread_if_exists

# Newest first, so that no run is started only to be cancelled.
OPEN_RUNS = f"""
SELECT id, run_id, thread_id AS thread FROM consistency_run
WHERE finished_at IS NULL AND {VISIBLE} AND NOT is_edit
    AND status = ANY(%(statuses)s::text[]) AND thread_id = coalesce(%(thread)s, thread_id)
ORDER BY id DESC
"""
# A locked thread is left for later, since waiting for it while holding others could deadlock.
LOCK_THREADS = """
SELECT id FROM consistency_thread WHERE id = ANY(%(threads)s::bigint[])
FOR NO KEY UPDATE SKIP LOCKED
"""
BATCH = 100


async def cancel_run(run: RunRow, action: Stop, by: str | None = None) -> bool:
    """Return False, and change nothing, if the run had already finished.

    `by` is who asked, for the audit log. It is None if a client has merely disconnected.
    """
    async with postgres.transaction():
        exists = await thread_if_exists(run.thread, lock=True)
        was_open = bool(exists) and await status.stop_run(run.id, action)
        if was_open:
            await _advance_and_audit([run], action, by)
        return was_open


async def withdraw_if_waiting(run: RunRow) -> None:
    """Cancel a run unless it has been started, and let its Idempotency-Key be used again."""
    async with postgres.transaction():
        await thread_by_key(run.thread, lock=True)
        if not (await run_by_key(run.id)).attempt:
            await request_keys.delete_key_of(run.id)
            await cancel_run(run, Stop.INTERRUPT)


async def cancel_all(
    principal: Principal, statuses: list[str], action: Stop, thread: int | None
) -> None:
    by = principal.name
    runs = await postgres.fetch(OPEN_RUNS, statuses=statuses, thread=thread, **principal.params)
    for start in range(0, len(runs), BATCH):
        batch = runs[start : start + BATCH]
        async with postgres.transaction():
            threads = await postgres.fetch(LOCK_THREADS, threads=[run.thread for run in batch])
            locked = {thread.id for thread in threads}
            free = [run.id for run in batch if run.thread in locked]
            ended = await status.stop_unstarted(free, action)
            await _advance_and_audit(ended, action, by)
        # A started run may have much to roll back, so each gets a transaction of its own.
        done = {run.id for run in ended}
        for run in batch:
            if run.id not in done:
                await cancel_run(run, action, by)


async def _advance_and_audit(
    stopped: Sequence[RunRow | EndedRun], action: Stop, by: str | None
) -> None:
    threads = {run.thread for run in stopped}
    for thread in threads:
        await status.advance(thread)
    if by:
        names, detail = await log.names_of(threads), {"action": action.value}
        for run in stopped:
            subject = f"run {run.run_id}"
            await log.record_named(by, "run.cancelled", subject, names[run.thread], detail)
