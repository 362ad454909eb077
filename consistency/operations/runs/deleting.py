"""Deleting a finished run. What it wrote stays in its thread."""

from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.effects.unsettled import refuse_if_unsettled
from consistency.records.audit import log
from consistency.records.runs import updates as run_updates
from consistency.records.runs.rows import RunRow, run_by_key
from consistency.records.threads.rows import thread_if_exists


async def delete_run(run: RunRow, by: str) -> None:
    async with postgres.transaction():
        if await thread_if_exists(run.thread, lock=True) is None:
            return
        run = await run_by_key(run.id)
        if not run.finished_at:
            raise Conflict("The run has not finished. Cancel it first.")
        # Settling the effect will retry this run, which needs the run's spec.
        await refuse_if_unsettled(run.thread)
        await run_updates.set_deleted(run)
        await log.record(by, "run.deleted", f"run {run.run_id}", thread=run.thread)
