"""Deleting a finished run. What it wrote stays in its thread."""

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.effects.unsettled import refuse_if_unsettled
from consistency.records.audit import log
from consistency.records.runs.rows import RunRow, run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import thread_if_exists

# Its settings stay, since an answer to its question carries on with them.
DELETE = """
UPDATE consistency_run SET is_deleted = true, work_order = %(settings)s, metadata = %(nothing)s,
    searchable_metadata = '{}'
WHERE id = %(run)s
"""


async def delete_run(run: RunRow, by: str) -> None:
    async with postgres.transaction():
        if await thread_if_exists(run.thread, lock=True) is None:
            return
        run = await run_by_key(run.id)
        if not run.finished_at:
            raise Conflict("The run has not finished. Cancel it first.")
        # Settling the effect carries the run on.
        await refuse_if_unsettled(run.thread)
        settings = RunSpec.load(run.work_order).follow_up().dump()
        await postgres.fetch(DELETE, run=run.id, settings=settings, nothing=payloads.dump({}))
        await log.record(by, "run.deleted", f"run {run.run_id}", thread=run.thread)
