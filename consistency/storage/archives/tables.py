"""A thread's rows in the checkpoint tables as a segment, and back."""

import json
from collections.abc import Iterator
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.records.graph_schemas import GraphSchema, load_schema, record_schema
from consistency.storage.encoding.steps import REFS
from consistency.storage.objects.format import Row, Segment, digests_in
from consistency.storage.objects.history import shape_row

BATCH_BYTES = 8 * 2**20
STEP = "ns, checkpoint_id, fence, run_id, shape_id"
# By the part of a segment: its table, the columns to read, and their order.
TABLES = {
    "checkpoints": (
        "consistency_checkpoint",
        f"{STEP}, parent_id, source, is_hidden, to_json(created_at) #>> '{{}}' AS created_at",
        "ns, checkpoint_id",
    ),
    "writes": (
        "consistency_pendingwrite",
        f"{STEP}, task_id, task_path, idx, node, channel",
        "ns, checkpoint_id, task_id, idx, fence",
    ),
    "blobs": ("consistency_blob", "uuid_send(digest) AS digest", "stored.digest"),
}
READ = (
    "SELECT {1}, data, {refs} AS refs FROM {0} AS stored WHERE thread_id = %(thread)s ORDER BY {2}"
)
INSERT = "INSERT INTO {0} SELECT * FROM json_populate_recordset(NULL::{0}, %(rows)s::json)"
DELETE = "DELETE FROM {0} WHERE thread_id = %(thread)s"
PATIENCE = "SET LOCAL idle_in_transaction_session_timeout = '90s'"


async def read_rows(thread: int) -> Segment:
    """Several statements, so hold the thread or read it again."""
    segment = Segment()
    for part, table in TABLES.items():
        found = await postgres.fetch(READ.format(*table, refs=REFS.format("stored")), thread=thread)
        setattr(segment, part, [r._asdict() | {"data": payloads.unseal(r.data)} for r in found])
    shapes = {row["shape_id"] for row in (*segment.checkpoints, *segment.writes)} - {None}
    segment.shapes = [shape_row(await load_schema(each)) for each in sorted(shapes)]
    return segment


async def record_schemas(segment: Segment) -> None:
    """Outside a transaction: a process remembers which shapes it has stored."""
    for row in segment.shapes:
        await record_schema(GraphSchema(**row))


async def insert_rows(thread: int, segment: Segment) -> None:
    for part, (table, *_) in TABLES.items():
        for batch in _batches(getattr(segment, part)):
            rows = json.dumps([_as_json(row) | {"thread_id": thread} for row in batch])
            await postgres.fetch(INSERT.format(table), rows=rows)


async def delete_rows(thread: int) -> None:
    for table, *_ in TABLES.values():
        await postgres.fetch(DELETE.format(table), thread=thread)


async def be_patient() -> None:
    """For a transaction that waits for the object store, or works through a long history."""
    await postgres.fetch(PATIENCE)


def _as_json(row: Row) -> dict[str, Any]:
    data, refs = payloads.seal(row["data"]), digests_in(row["refs"])
    digest = {"digest": row["digest"].hex()} if "digest" in row else {}
    return row | digest | {"data": "\\x" + data.hex(), "refs": [each.hex() for each in refs]}


def _batches(rows: list[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += len(row["data"]) + 256
        if size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
