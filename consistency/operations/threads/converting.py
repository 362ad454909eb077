"""Converting another checkpointer's thread to our rows, and checking that it reads the same."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    Checkpoint,
    CheckpointTuple,
    get_checkpoint_id,
)

from consistency.approvals.addressing import in_order
from consistency.base.errors import Invalid
from consistency.base.graph import Json, description_at
from consistency.base.langgraph_internals.names import (
    NULL_TASK_ID,
    RESUME,
    DeltaSnapshot,
    TranscriptRef,
)
from consistency.base.langgraph_internals.task_ids import Position, waiting_tasks
from consistency.base.locks.fence import Fence
from consistency.records.graph_schemas import GraphSchema
from consistency.storage.checkpoints.queries import POSTGRES
from consistency.storage.checkpoints.reader import CheckpointReader, locate
from consistency.storage.encoding.blobs import BlobSplitter
from consistency.storage.encoding.records import CheckpointRecord, StoredValue, write_field
from consistency.storage.encoding.steps import Step, Write
from consistency.storage.objects.format import Segment
from consistency.storage.objects.history import schema_row
from consistency.versions.decoded_step import nodes_seen_in

Saver = BaseCheckpointSaver[Any]
# The checkpoint format that LangGraph has written since version 0.5.
OLDEST_FORMAT = 4


async def head_of(saver: Saver, thread_id: str) -> CheckpointTuple | None:
    config: Any = {"configurable": {"thread_id": thread_id, "checkpoint_ns": ""}}
    if has_async_reads(saver):
        return await saver.aget_tuple(config)
    return await asyncio.to_thread(saver.get_tuple, config)


async def listed(saver: Saver, thread_id: str) -> list[CheckpointTuple]:
    """The thread's checkpoints, oldest first, with each transcript replaced by its messages."""
    config: Any = {"configurable": {"thread_id": thread_id}}
    is_async = has_async_reads(saver)
    if is_async:
        found = [each async for each in saver.alist(config)]
    else:
        found = await asyncio.to_thread(lambda: list(saver.list(config)))
    for each in found:
        values = each.checkpoint["channel_values"]
        for channel, ref in values.items():
            if isinstance(ref, TranscriptRef):
                place: Any = {"config": each.config, "ref": ref}
                read = await saver.aget_transcript(**place) if is_async else None
                entries = (read or saver.get_transcript(**place)).entries
                values[channel] = _Messages(entry.value for entry in entries)
    return sorted(found, key=lambda each: (each.checkpoint["id"], locate(each.config)[1]))


def has_async_reads(saver: Saver) -> bool:
    """LangGraph's sync savers have no async methods, or, for SQLite, ones that only raise."""
    is_stub = (
        type(saver).__name__ == "SqliteSaver" or type(saver).alist is BaseCheckpointSaver.alist
    )
    return not is_stub or type(saver).list is BaseCheckpointSaver.list


class _Messages(list[Any]):
    """Marks a transcript."""


def with_answers_addressed(found: CheckpointTuple) -> CheckpointTuple:
    """Drop an answer that names no task: it has been used, and the next question would take it."""
    writes = [
        (task, channel, list(map(in_order, value)) if channel == RESUME else value)
        for task, channel, value in found.pending_writes or ()
        if (task, channel) != (NULL_TASK_ID, RESUME)
    ]
    return found._replace(pending_writes=writes)


def as_rows(found: list[CheckpointTuple], schema: GraphSchema) -> Segment:
    # Other checkpointers count versions in text. Only their order matters.
    ranks = {version: rank for rank, version in enumerate(sorted({*_versions(found)}), 1)}
    segment, splitter = Segment(shapes=[schema_row(schema)]), BlobSplitter(())
    for each in found:
        checkpoint, ns = each.checkpoint, locate(each.config)[1]
        if checkpoint["v"] < OLDEST_FORMAT and each is found[-1]:
            raise Invalid(
                f"Its last checkpoint is in LangGraph's format {checkpoint['v']}. "
                "Run or update the thread once under a current LangGraph."
            )
        values = {
            channel: _stored(checkpoint, channel, splitter)
            for channel in checkpoint["channel_values"]
        }
        progress: Json = {k: v for k, v in checkpoint.items() if k not in ("id", "channel_values")}
        progress["channel_versions"] = _ranked(checkpoint["channel_versions"], ranks)
        progress["versions_seen"] = {
            node: _ranked(seen, ranks) for node, seen in checkpoint["versions_seen"].items()
        }
        record = CheckpointRecord(checkpoint["id"], progress, dict(each.metadata), values)
        parent_id = get_checkpoint_id(each.parent_config) if each.parent_config else ""
        step = Step(0, ns, 0, "", schema.id, parent_id or "", record, source=POSTGRES)
        segment.add_step(replace(step, writes=_writes(each, step, schema, splitter)))
    segment.add_blobs(splitter)
    return segment


async def check_same(thread: int, found: list[CheckpointTuple]) -> None:
    """Read the thread back through the portal's own checkpointer."""
    copies = await listed(CheckpointReader({"": Fence(thread)}), "")
    if len(copies) != len(found):
        raise Invalid(f"Of {len(found)} checkpoints, {len(copies)} read back.")
    for original, copy in zip(found, copies, strict=True):
        if _contents(original) != _contents(copy):
            raise Invalid(f"Checkpoint {original.checkpoint['id']} does not read back the same.")


def _contents(found: CheckpointTuple) -> object:
    values = found.checkpoint["channel_values"]
    writes = found.pending_writes or ()
    return (
        found.checkpoint["id"],
        locate(found.config)[1],
        found.parent_config and get_checkpoint_id(found.parent_config),
        found.metadata,
        {channel: _encoded(channel, value) for channel, value in values.items()},
        sorted((task, channel, _encoded(channel, value)) for task, channel, value in writes),
    )


def _encoded(channel: str, value: Any) -> bytes:
    if isinstance(value, DeltaSnapshot):
        value = value.value
    elif isinstance(value, _Messages):
        value = list(value)
    return write_field(channel, value)


def _stored(checkpoint: Checkpoint, channel: str, splitter: BlobSplitter) -> StoredValue:
    value = checkpoint["channel_values"][channel]
    is_transcript = isinstance(value, _Messages)
    ref = TranscriptRef(f"{checkpoint['id']}:{channel}", len(value)) if is_transcript else None
    return StoredValue(
        splitter.cut(_encoded(channel, value)), isinstance(value, DeltaSnapshot), ref
    )


def _writes(
    found: CheckpointTuple, step: Step, schema: GraphSchema, splitter: BlobSplitter
) -> list[Write]:
    """A checkpointer does not say which node made a write, so that is worked out from its id."""
    graph = description_at(schema.description, step.ns)
    record = step.record
    at = Position(step.ns, record.checkpoint_id, record.metadata.get("step", -1))
    nodes = nodes_seen_in(record.progress)["nodes"] | graph.get("nodes", {})
    values = found.checkpoint["channel_values"]
    tasks = {each.id: each for each in waiting_tasks(at, record.progress, values, {"nodes": nodes})}
    writes, counts = [], Counter[str]()
    for task_id, channel, value in found.pending_writes or ():
        idx = WRITES_IDX_MAP.get(channel, counts[task_id])
        counts[task_id] += idx >= 0
        task = tasks.get(task_id)
        path, node = (task.stored_path, task.node) if task else ("", "")
        pieces = splitter.cut(_encoded(channel, value))
        writes.append(Write(path, task_id, idx, channel, node, pieces, 0, "", schema.id))
    return writes


def _versions(found: list[CheckpointTuple]) -> Iterator[Any]:
    for each in found:
        yield from each.checkpoint["channel_versions"].values()
        for seen in each.checkpoint["versions_seen"].values():
            yield from seen.values()


def _ranked(versions: Any, ranks: dict[Any, int]) -> dict[str, int]:
    return {channel: ranks[version] for channel, version in versions.items()}
