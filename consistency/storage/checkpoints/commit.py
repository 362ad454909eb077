"""Writes checkpoints. One fenced statement stores whatever all runs in the process have ready."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from consistency.base.connections import postgres
from consistency.base.connections.batching import Batcher
from consistency.base.connections.loops import per_loop
from consistency.base.eras import is_current_era
from consistency.base.locks.fence import RECEIPT, Fence, Receipts
from consistency.records.incidents.counting import stale_write
from consistency.storage.encoding.blobs import Packed, Pieces, pack

# Storing and streaming a step takes many times its size in memory.
LARGEST_COMMIT = 64 * 2**20
# After a wait this long the process may have been frozen, and the reply be out of date.
SUSPICIOUS_WAIT = 1.0

# FOR SHARE makes a takeover wait for this write, or this write see the takeover. The rows come as
# JSON and their payloads as one bytea, since the driver is slow to convert many parameters.
COMMIT = f"""
WITH held AS MATERIALIZED (
    SELECT writer FROM json_to_recordset(%(writers)s::json)
        AS claimed(writer int, thread bigint, fence bigint, era uuid),
    LATERAL (
        SELECT FROM consistency_thread
        WHERE id = claimed.thread AND fence = claimed.fence FOR SHARE
    ) AS thread
    WHERE {is_current_era("claimed.era")}
), blobs AS (
    INSERT INTO consistency_blob (thread_id, digest, refs, data)
    SELECT thread, digest, refs, substring(%(data)b::bytea FROM start FOR size)
    FROM json_to_recordset(%(blobs)s::json)
        AS new(writer int, thread bigint, digest uuid, refs uuid[], start int, size int)
    WHERE writer = ANY(ARRAY(SELECT writer FROM held))
    ON CONFLICT DO NOTHING
), checkpoints AS (
    INSERT INTO consistency_checkpoint
        (thread_id, fence, run_id, shape_id, ns, checkpoint_id, parent_id, source, refs, data)
    SELECT thread, fence, run_id, shape, ns, checkpoint_id, parent_id, source, refs,
        substring(%(data)b::bytea FROM start FOR size)
    FROM json_to_recordset(%(checkpoints)s::json) AS new(
        writer int, thread bigint, fence bigint, run_id text, shape bigint, ns text,
        checkpoint_id text, parent_id text, source text, refs uuid[], start int, size int)
    WHERE writer = ANY(ARRAY(SELECT writer FROM held))
    ON CONFLICT DO NOTHING
), writes AS (
    INSERT INTO consistency_pendingwrite (thread_id, fence, run_id, shape_id, ns, checkpoint_id,
        task_id, task_path, idx, node, channel, refs, data)
    SELECT thread, fence, run_id, shape, ns, checkpoint_id, task_id, task_path, idx, node, channel,
        refs, substring(%(data)b::bytea FROM start FOR size)
    FROM json_to_recordset(%(writes)s::json) AS new(
        writer int, thread bigint, fence bigint, run_id text, shape bigint, ns text,
        checkpoint_id text, task_id text, task_path text, idx int, node text, channel text,
        refs uuid[], start int, size int)
    WHERE writer = ANY(ARRAY(SELECT writer FROM held))
    ON CONFLICT (thread_id, ns, checkpoint_id, task_id, idx, fence)
    DO UPDATE SET refs = excluded.refs, data = excluded.data WHERE excluded.idx < 0
)
SELECT writer, {RECEIPT} FROM held
"""
WRITE_KEY = ("ns", "checkpoint_id", "task_id", "idx")

Row = tuple[dict[str, Any], Packed]


@dataclass
class Commit:
    """Rows that land together or not at all."""

    fence: Fence
    blobs: dict[bytes, Pieces] = field(default_factory=dict)
    checkpoints: list[Row] = field(default_factory=list)
    writes: list[Row] = field(default_factory=list)


async def commit(change: Commit) -> None:
    """Return once the change is durable, waiting out a database outage."""
    asked_at = time.monotonic()
    is_stored = await _batcher().submit(change)
    if is_stored and time.monotonic() - asked_at > SUSPICIOUS_WAIT:
        is_stored = await change.fence.is_current()
    if not is_stored:
        raise stale_write()


async def _send(changes: list[Commit]) -> list[bool | Exception]:
    try:
        held = await postgres.until_it_answers(lambda: _store(changes))
    except Exception as error:
        if len(changes) == 1:
            return [error]
        # A change that Postgres refuses must fail alone. Halving finds it in few statements.
        middle = len(changes) // 2
        return await _send(changes[:middle]) + await _send(changes[middle:])
    return [change.fence in held for change in changes]


async def _store(changes: list[Commit]) -> set[Fence]:
    """Return the fences whose changes have been stored."""
    sent = {fence: fence.receipts.now() for fence in {change.fence for change in changes}}
    fences, held = list(sent), set()
    for row in await postgres.fetch(COMMIT, **_params(changes, sent)):
        held.add(fence := fences[row.writer])
        fence.receipts.add(row.receipt, sent[fence])
    again = {fence for fence in sent.keys() - held if await fence.survived_era(sent[fence].era)}
    return held | await _store([c for c in changes if c.fence in again]) if again else held


def _params(changes: list[Commit], sent: dict[Fence, Receipts]) -> dict[str, Any]:
    fences = {
        fence: {"writer": number, "thread": fence.thread, "fence": fence.number}
        for number, fence in enumerate(sent)
    }
    tables = {
        "blobs": [
            (change.fence, ({"digest": digest.hex()}, pack([pieces])))
            for change in changes
            for digest, pieces in change.blobs.items()
        ],
        "checkpoints": [(change.fence, row) for change in changes for row in change.checkpoints],
        "writes": _distinct_writes(changes),
    }
    size = sum(len(packed.data) for rows in tables.values() for _, (_, packed) in rows)
    if size > LARGEST_COMMIT:
        most, wanted = LARGEST_COMMIT >> 20, math.ceil(size / 2**20)
        raise ValueError(f"One step may store {most} MB, not {wanted} MB.")
    data = bytearray()
    claimed = [columns | {"era": sent[fence].era} for fence, columns in fences.items()]
    params = {"writers": to_json(claimed).decode(), "data": data}
    for table, rows in tables.items():
        records = []
        for fence, (columns, packed) in rows:
            refs = [digest.hex() for digest in packed.refs]
            place = {"refs": refs, "start": len(data) + 1, "size": len(packed.data)}
            records.append(fences[fence] | columns | place)
            data += packed.data
        params[table] = to_json(records).decode()
    return params


def _distinct_writes(changes: list[Commit]) -> list[tuple[Fence, Row]]:
    """Postgres refuses to upsert a row twice, and a task saves its answers once per question."""
    writes: dict[tuple[Any, ...], tuple[Fence, Row]] = {}
    for change in changes:
        for row in change.writes:
            columns = row[0]
            key = (change.fence, *(columns[name] for name in WRITE_KEY))
            if columns["idx"] < 0 or key not in writes:
                writes[key] = change.fence, row
    return list(writes.values())


@per_loop
def _batcher() -> Batcher[Commit, bool]:
    return Batcher(_send)
