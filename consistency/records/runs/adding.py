"""Inserting a pending run."""

import uuid
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import seal_terms
from consistency.records.principal import VISIBLE, Principal
from consistency.records.runs import rows
from consistency.records.runs.models import Priority
from consistency.records.runs.rows import NewRun, RunRow
from consistency.records.threads.rows import ThreadRow
from consistency.records.threads.searchable import searchable

INSERT = f"""
INSERT INTO consistency_run AS run (id, thread_id, client_id, ready_at, due_at, run_id, graph_id,
    multitask_strategy, metadata, searchable_metadata, work_order, is_edit, has_webhook, priority,
    assistant_id, begins_turn, order_format, request_id, api_key, created_at)
SELECT slot.run, slot.thread, %(client)s, CASE WHEN slot.is_first THEN due_at END, due_at,
    %(run_id)s, %(graph_id)s, %(strategy)s, %(metadata)s, %(searchable)s::jsonb, %(order)s,
    %(is_edit)s, %(has_webhook)s, %(priority)s, %(assistant_id)s, %(begins_turn)s, %(format)s,
    %(request_id)s::uuid, %(api_key)s::bigint, now()
FROM slot, LATERAL (SELECT clock_timestamp() + make_interval(secs => %(delay)s) AS due_at) AS due
RETURNING {rows.COLUMNS}
"""
ADD_ALONE = f"""
WITH slot AS (
    UPDATE consistency_thread
    SET status = 'busy', head_run = nextval('consistency_run_id_seq'), updated_at = now()
    WHERE {VISIBLE} AND thread_id = %(thread_id)s AND status IN ('idle', 'error')
        AND NOT is_crowded AND graph_id IN ('', %(graph_id)s)
    RETURNING id AS thread, head_run AS run, true AS is_first
) {INSERT}"""
ADD = f"""
WITH slot AS (
    SELECT %(thread)s::bigint AS thread, nextval('consistency_run_id_seq') AS run, false AS is_first
) {INSERT}"""


async def add_run_if_alone(principal: Principal, thread_id: str, new: NewRun) -> RunRow | None:
    """Add the run in one statement, unless its thread has other runs or open questions."""
    params = _run_params(new, Priority.QUEUED) | principal.params
    added = await postgres.fetch_as(RunRow, ADD_ALONE, thread_id=thread_id, **params)
    return added[0] if added else None


async def add_run(thread: ThreadRow, new: NewRun, priority: Priority) -> RunRow:
    """Lock the thread's row first, and call `advance` afterwards."""
    params = _run_params(new, priority) | {"client": thread.client_id, "thread": thread.id}
    return (await postgres.fetch_as(RunRow, ADD, **params))[0]


def _run_params(new: NewRun, priority: Priority) -> dict[str, Any]:
    return {
        "run_id": uuid.uuid4(),
        "graph_id": new.graph_id,
        "assistant_id": new.spec.assistant_id,
        "strategy": new.strategy,
        "metadata": payloads.dump(new.metadata),
        "searchable": seal_terms(searchable(new.metadata)),
        "order": new.spec.dump(),
        "format": new.spec.format,
        "request_id": new.request_id,
        "api_key": new.api_key,
        "is_edit": new.spec.edit is not None,
        "begins_turn": new.spec.begins_turn,
        "has_webhook": bool(new.spec.webhook),
        "priority": priority.value,
        "delay": float(new.delay),
    }
