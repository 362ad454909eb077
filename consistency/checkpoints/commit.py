"""Writes checkpoints: one fenced statement for whatever all runs in the process have ready."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from consistency.checkpoints.sharing import Packed
from consistency.connections import postgres
from consistency.connections.batching import Batcher
from consistency.connections.loops import per_loop
from consistency.locks.fence import FencedOut, Hold

# Postgres takes at most 1 GB in a statement.
LARGEST_COMMIT = 256 * 2**20
# After a wait this long the process may have been frozen, and the reply be out of date.
SUSPICIOUS_WAIT = 1.0

# FOR SHARE makes a takeover wait for this write, or this write see the takeover. The rows come as
# JSON and their payloads as one bytea, since the driver is slow to convert many parameters.
COMMIT = """
WITH held AS MATERIALIZED (
    SELECT thread.fence
    FROM json_to_recordset(%(holds)s::json) AS hold(thread bigint, fence bigint),
    LATERAL (
        SELECT fence FROM consistency_thread
        WHERE id = hold.thread AND fence = hold.fence FOR SHARE
    ) AS thread
), blobs AS (
    INSERT INTO consistency_blob (thread_id, digest, refs, data)
    SELECT thread, digest, refs, substring(%(data)b::bytea FROM start FOR size)
    FROM json_to_recordset(%(blobs)s::json)
        AS new(thread bigint, fence bigint, digest uuid, refs uuid[], start int, size int)
    WHERE fence = ANY(ARRAY(SELECT fence FROM held))
    ON CONFLICT DO NOTHING
), checkpoints AS (
    INSERT INTO consistency_checkpoint
        (thread_id, fence, run_id, shape_id, ns, checkpoint_id, parent_id, source, refs, data)
    SELECT thread, fence, run_id, shape, ns, checkpoint_id, parent_id, source, refs,
        substring(%(data)b::bytea FROM start FOR size)
    FROM json_to_recordset(%(checkpoints)s::json) AS new(
        thread bigint, fence bigint, run_id text, shape bigint, ns text, checkpoint_id text,
        parent_id text, source text, refs uuid[], start int, size int)
    WHERE fence = ANY(ARRAY(SELECT fence FROM held))
    ON CONFLICT DO NOTHING
), writes AS (
    INSERT INTO consistency_pendingwrite (thread_id, fence, run_id, shape_id, ns, checkpoint_id,
        task_id, task_path, idx, node, channel, refs, data)
    SELECT thread, fence, run_id, shape, ns, checkpoint_id, task_id, task_path, idx, node, channel,
        refs, substring(%(data)b::bytea FROM start FOR size)
    FROM json_to_recordset(%(writes)s::json) AS new(
        thread bigint, fence bigint, run_id text, shape bigint, ns text, checkpoint_id text,
        task_id text, task_path text, idx int, node text, channel text,
        refs uuid[], start int, size int)
    WHERE fence = ANY(ARRAY(SELECT fence FROM held))
    ON CONFLICT (thread_id, ns, checkpoint_id, task_id, idx, fence)
    DO UPDATE SET refs = excluded.refs, data = excluded.data WHERE excluded.idx < 0
)
SELECT fence FROM held
"""

Row = tuple[dict[str, Any], Packed]


@dataclass
class Change:
    """Rows that land together or not at all."""

    hold: Hold
    blobs: list[Row] = field(default_factory=list)
    checkpoints: list[Row] = field(default_factory=list)
    writes: list[Row] = field(default_factory=list)


async def commit(change: Change) -> None:
    """Return once the change is durable, waiting out a database outage."""
    asked_at = time.monotonic()
    is_held = await _batcher().submit(change)
    if is_held and time.monotonic() - asked_at > SUSPICIOUS_WAIT:
        is_held = await change.hold.is_current()
    if not is_held:
        raise FencedOut


async def _send(changes: list[Change]) -> list[bool | Exception]:
    try:
        params = _params(changes)
        held = await postgres.until_it_answers(lambda: postgres.fetch(COMMIT, **params))
    except Exception as error:
        if len(changes) == 1:
            return [error]
        # A change that Postgres refuses must fail alone.
        return [result for change in changes for result in await _send([change])]
    fences = {row.fence for row in held}
    return [change.hold.fence in fences for change in changes]


def _params(changes: list[Change]) -> dict[str, Any]:
    data = bytearray()
    tables: dict[str, list[dict[str, Any]]] = {"blobs": [], "checkpoints": [], "writes": []}
    holds = {
        change.hold.fence: {"thread": change.hold.thread, "fence": change.hold.fence}
        for change in changes
    }
    for change in changes:
        for table, rows in tables.items():
            for columns, packed in getattr(change, table):
                refs = [digest.hex() for digest in packed.refs]
                place = {"refs": refs, "start": len(data) + 1, "size": len(packed.data)}
                rows.append(holds[change.hold.fence] | columns | place)
                data += packed.data
    if len(data) > LARGEST_COMMIT:
        raise ValueError(f"One step may store {LARGEST_COMMIT >> 20} MB, not {len(data) >> 20} MB.")
    params = {table: json.dumps(rows) for table, rows in tables.items()}
    return {**params, "holds": json.dumps(list(holds.values())), "data": data}


@per_loop
def _batcher() -> Batcher[Change, bool]:
    return Batcher(_send)
