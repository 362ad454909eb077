"""A thread's rows in the checkpoint tables as a segment, and back."""

import json
from typing import Any, NamedTuple

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.connections.batching import split_by_size
from consistency.records.graph_schemas import GraphSchema, load_schema, record_schema
from consistency.storage.encoding.steps import REFS
from consistency.storage.objects.format import Row, Segment, digests_in
from consistency.storage.objects.history import schema_row

BATCH_BYTES = 8 * 2**20
STEP = "ns, checkpoint_id, fence, run_id, shape_id"


class Table(NamedTuple):
    read: str
    insert: str
    delete: str

    @classmethod
    def of(cls, name: str, columns: str, order: str) -> "Table":
        return cls(
            f"SELECT {columns}, data, {REFS.format('stored')} AS refs FROM {name} AS stored "
            f"WHERE thread_id = %(thread)s ORDER BY {order}",
            f"INSERT INTO {name} "
            f"SELECT * FROM json_populate_recordset(NULL::{name}, %(rows)s::json)",
            f"DELETE FROM {name} WHERE thread_id = %(thread)s",
        )


# The statements for each part of a segment.
TABLES = {
    "checkpoints": Table.of(
        "consistency_checkpoint",
        f"{STEP}, parent_id, source, is_hidden, to_json(created_at) #>> '{{}}' AS created_at",
        "ns, checkpoint_id",
    ),
    "writes": Table.of(
        "consistency_pendingwrite",
        f"{STEP}, task_id, task_path, idx, node, channel",
        "ns, checkpoint_id, task_id, idx, fence",
    ),
    "blobs": Table.of("consistency_blob", "uuid_send(digest) AS digest", "stored.digest"),
}
PATIENCE = "SET LOCAL idle_in_transaction_session_timeout = '90s'"


async def read_rows(thread: int) -> Segment:
    """This takes several statements, so hold the thread's fence or compare two readings."""
    segment = Segment()
    for part, table in TABLES.items():
        found = await postgres.fetch(table.read, thread=thread)
        setattr(segment, part, [r._asdict() | {"data": payloads.unseal(r.data)} for r in found])
    shapes = {row["shape_id"] for row in (*segment.checkpoints, *segment.writes)} - {None}
    segment.shapes = [schema_row(await load_schema(each)) for each in sorted(shapes)]
    return segment


async def record_schemas(segment: Segment) -> None:
    """Call this outside a transaction: a process remembers which schemas it has stored."""
    for row in segment.shapes:
        await record_schema(GraphSchema(**row))


async def insert_rows(thread: int, segment: Segment) -> None:
    for part, table in TABLES.items():
        for batch in split_by_size(getattr(segment, part), _stored_size, BATCH_BYTES):
            rows = json.dumps([_as_json(row) | {"thread_id": thread} for row in batch])
            await postgres.fetch(table.insert, rows=rows)


async def delete_rows(thread: int) -> None:
    for table in TABLES.values():
        await postgres.fetch(table.delete, thread=thread)


async def extend_idle_timeout() -> None:
    """For a transaction that waits for the object store, or works through a long history."""
    await postgres.fetch(PATIENCE)


def _as_json(row: Row) -> dict[str, Any]:
    data, refs = payloads.seal(row["data"]), digests_in(row["refs"])
    digest = {"digest": row["digest"].hex()} if "digest" in row else {}
    return row | digest | {"data": "\\x" + data.hex(), "refs": [each.hex() for each in refs]}


def _stored_size(row: Row) -> int:
    return len(row["data"]) + 256
