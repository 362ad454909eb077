"""Changes to runs that leave their status alone, and deleting runs."""

from datetime import datetime

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.locks.fence import HELD, Fence
from consistency.records.runs.rows import RunRow
from consistency.records.runs.spec import RunSpec
from consistency.records.threads import request_keys

# A run that was scheduled for later is left out: its input was not meant to arrive yet.
KEEP_INPUTS = """
UPDATE consistency_run SET is_input_waiting = true
WHERE id = ANY(%(runs)s::bigint[]) AND stop = '' AND (due_at <= clock_timestamp() OR attempt > 0)
"""
SET_INPUT_STORED = f"""
WITH {HELD}
UPDATE consistency_run SET is_input_waiting = false FROM held WHERE id = %(run)s RETURNING id
"""
SET_DELETED = """
UPDATE consistency_run SET is_deleted = true, work_order = %(settings)s, metadata = %(nothing)s,
    searchable_metadata = '{}'
WHERE id = %(run)s
"""
# The run stands for the thread's history before the import. Like an edit, clients do not see it.
START_IMPORT = """
WITH thread AS (
    UPDATE consistency_thread
    SET fence = nextval('consistency_fence'), graph_id = %(graph_id)s, shape_id = %(shape)s,
        assistant_id = %(assistant_id)s, last_run = %(id)s,
        created_at = least(%(thread_created_at)s::timestamptz, now())
    WHERE id = %(thread)s RETURNING fence
)
UPDATE consistency_run SET is_edit = true, fence = thread.fence, started_at = now()
FROM thread WHERE id = %(id)s RETURNING thread.fence
"""
REPLACE_SPECS = """
UPDATE consistency_run AS run SET work_order = new.work_order
FROM json_to_recordset(%(rows)s::json) AS new(id bigint, work_order bytea) WHERE run.id = new.id
"""
DELETE = """
WITH attempts AS (DELETE FROM consistency_attempt WHERE run_id = ANY(%(runs)s::bigint[]))
DELETE FROM consistency_run WHERE id = ANY(%(runs)s::bigint[]) RETURNING 'run ' || run_id AS subject
"""


async def keep_inputs(runs: list[int]) -> None:
    """For runs that a new run is about to interrupt. See `engine/waiting_inputs.py`."""
    if runs:
        await postgres.fetch(KEEP_INPUTS, runs=runs)


async def set_input_stored(fence: Fence, run: int) -> bool:
    """Return False if the fence has been lost."""
    return bool(await fence.fetch(SET_INPUT_STORED, run=run))


async def set_deleted(run: RunRow) -> None:
    """The run's settings stay, because an answer to its question continues with them."""
    settings = RunSpec.load(run.work_order).follow_up().dump()
    await postgres.fetch(SET_DELETED, run=run.id, settings=settings, nothing=payloads.dump({}))


async def start_import(run: RunRow, shape: int | None, thread_created_at: datetime | None) -> int:
    """Return the number of the new thread's fence."""
    params = run._asdict() | {"shape": shape, "thread_created_at": thread_created_at}
    return int((await postgres.fetch_one(START_IMPORT, **params)).fence)


async def replace_specs(rows_json: str) -> None:
    await postgres.fetch(REPLACE_SPECS, rows=rows_json)


async def delete_runs(runs: list[int]) -> list[str]:
    """Return their subjects in the audit log."""
    await request_keys.detach_from_runs(runs)
    return [row.subject for row in await postgres.fetch(DELETE, runs=runs)]
