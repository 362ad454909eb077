"""Cancelling runs. A cancel is in Postgres before the caller hears yes."""

from consistency.audit import log
from consistency.connections import postgres
from consistency.runs import status
from consistency.runs.models import Stop
from consistency.runs.rows import RunRow, run_by_key
from consistency.threads.rows import thread_by_key

# Newest first, so that no run is started only to be cancelled.
OPEN_RUNS = """
SELECT id, run_id, thread_id AS thread FROM consistency_run
WHERE finished_at IS NULL AND client_id = %(client)s AND NOT is_edit
    AND status = ANY(%(statuses)s::text[]) AND thread_id = coalesce(%(thread)s, thread_id)
ORDER BY id DESC
"""
FORGET_KEY = "DELETE FROM consistency_requestkey WHERE run_id = %(run)s"


async def cancel_run(run: RunRow, action: Stop, by: str | None = None) -> bool:
    """Return False if it had already finished, in which case nothing changes.

    `by` is who asked, for the audit log. No one did if a client has merely hung up.
    """
    async with postgres.transaction():
        await thread_by_key(run.thread, lock=True)
        was_open = await status.stop_run(run.id, action)
        if was_open:
            await status.advance(run.thread)
        if was_open and by:
            subject = f"run {run.run_id}"
            await log.record(by, "run.cancelled", subject, thread=run.thread, action=action.value)
        return was_open


async def withdraw_if_waiting(run: RunRow) -> None:
    """Cancel a run unless it has been started, and let its Idempotency-Key be used again."""
    async with postgres.transaction():
        await thread_by_key(run.thread, lock=True)
        if not (await run_by_key(run.id)).attempt:
            await postgres.fetch(FORGET_KEY, run=run.id)
            await cancel_run(run, Stop.INTERRUPT)


async def cancel_all(
    client: int, statuses: list[str], action: Stop, thread: int | None, by: str
) -> None:
    for run in await postgres.fetch(OPEN_RUNS, client=client, statuses=statuses, thread=thread):
        await cancel_run(run, action, by)
