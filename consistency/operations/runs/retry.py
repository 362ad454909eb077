"""Restarting a failed run from its last good step."""

from dataclasses import replace

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.effects.unsettled import refuse_if_unsettled
from consistency.queue import status
from consistency.records.audit import log
from consistency.records.runs.adding import add_run
from consistency.records.runs.models import Priority, RunStatus
from consistency.records.runs.rows import NewRun, RunRow, run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.request_keys import RequestKey
from consistency.records.threads.rows import ThreadRow, thread_by_key

HAS_DECISIONS = "SELECT FROM consistency_decision WHERE run_id = %(run)s"
IS_AHEAD = "SELECT FROM consistency_run WHERE id = %(run)s AND priority > 0"


async def retry_run(run: int, by: str, key: RequestKey | None = None) -> RunRow:
    """Queue a new run with the failed run's spec, ahead of the runs that wait."""
    async with postgres.transaction():
        if key and (earlier := await key.earlier_use()):
            return await run_by_key(earlier.run_id)
        failed = await run_by_key(run)
        if failed.status not in (RunStatus.ERROR, RunStatus.TIMEOUT) or failed.is_edit:
            raise Conflict(
                f"Only a failed run can be retried; this one's status is {failed.status}."
            )
        if failed.is_deleted:
            raise Conflict("This run has been deleted, so it cannot be retried.")
        if not failed.attempt and await postgres.fetch(HAS_DECISIONS, run=run):
            raise Conflict("This run was refused, and its question is open again. Answer that.")
        thread = await thread_by_key(failed.thread, lock=True)
        if thread.last_run != run or await postgres.fetch(IS_AHEAD, run=thread.head_run):
            raise Conflict(
                "The thread has moved on since this run failed, so it cannot be retried."
            )

        await refuse_if_unsettled(thread.id)
        retry = await add_retry(thread, failed, Priority.AHEAD)
        await status.advance(thread.id)
        subject = f"run {failed.run_id}"
        await log.record(by, "run.retried", subject, thread=thread.id, new_run=retry.run_id)
        if key:
            await key.record(thread.id, retry.id)
        return retry


async def add_retry(thread: ThreadRow, failed: RunRow, priority: Priority) -> RunRow:
    """The thread's row must be locked."""
    spec = RunSpec.load(failed.work_order)
    if failed.attempt:  # A refused run has done nothing, so its retry still begins the turn.
        spec = replace(spec, earlier_runs=[*spec.earlier_runs, str(failed.run_id)])
    metadata = payloads.load(failed.metadata) | {"retry_of": str(failed.run_id)}
    return await add_run(thread, NewRun(failed.graph_id, spec, metadata), priority)
