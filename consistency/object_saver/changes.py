"""Turns each checkpointer call into a segment to append, unless the thread has moved on."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_id,
    get_checkpoint_metadata,
)

from consistency.base.langgraph_internals.names import (
    CONFIG_KEY_REPLAY_STATE,
    DELTA_COUNTERS,
    ERROR,
    NULL_TASK_ID,
)
from consistency.base.langgraph_internals.task_ids import node_of_task
from consistency.records.graph_schemas import GraphSchema
from consistency.storage.checkpoints.reader import locate
from consistency.storage.encoding.blobs import BlobSplitter, join
from consistency.storage.encoding.records import ThreadMemory, make_record, write_field
from consistency.storage.encoding.steps import Step, Write
from consistency.storage.objects.errors import ParentSuperseded
from consistency.storage.objects.format import Row, Segment
from consistency.storage.objects.history import History, schema_row

# A config key, set when a checkpoint that is not the latest is read by its id. LangGraph passes the
# config back with the next write, which marks that write as a deliberate fork.
FORKS_FROM = "forks_from"


def checkpoint_added(
    history: History,
    config: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
    schema: GraphSchema | None,
) -> Segment:
    ns, parent_id = locate(config)[1], get_checkpoint_id(config) or ""
    segment = Segment()
    if (ns, checkpoint["id"]) in history.checkpoints:
        return segment  # An earlier try was stored.
    parent = history.step(ns, parent_id)
    _refuse_if_superseded(history, config, metadata, parent)
    memory = ThreadMemory()
    if parent and parent.record.has_transcript:
        held = (value.pieces for value in parent.record.values.values() if value.transcript)
        memory.transcript_blobs = history.blobs_for(held)
        memory.note_transcripts(parent.record)
    if metadata.get("source") == "fork":
        # A copy shares its parent with the original, and points to the original's transcripts.
        for sibling in history.children(ns, parent_id):
            memory.note_transcripts(sibling.record)
    # A parent of an earlier version was migrated as it was read, so its values cannot be reused.
    was = history.shapes.get(parent.shape or 0) if parent else None
    is_same_version = not schema or schema.generation == (was.generation if was else 1)
    # `configurable` is left out: it may hold secrets, and LangGraph would copy them all.
    noted = dict(get_checkpoint_metadata({"metadata": config.get("metadata", {})}, metadata))
    splitter = BlobSplitter(history.blobs.keys())
    inherited = parent.record if parent and is_same_version else None
    record = make_record(checkpoint, noted, new_versions, inherited, splitter, memory)
    origin = history.top_fence + 1, str(noted.get("run_id", "")), schema.id if schema else None
    segment.add_step(Step(0, ns, *origin, parent_id, record, source=history))
    segment.add_blobs(splitter)
    if schema and schema.id not in history.shapes:
        segment.shapes.append(schema_row(schema))
    return segment


def writes_added(
    history: History,
    config: RunnableConfig,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
) -> Segment:
    key = locate(config)[1], config["configurable"]["checkpoint_id"]
    rows = history.writes.get(key, {})
    fence = max((row["fence"] for row in rows.values()), default=history.top_fence)
    stored = {idx for task, idx, _ in rows if task == task_id}
    run_id = str(config.get("metadata", {}).get("run_id", ""))
    node = node_of_task(task_path)
    splitter, new = BlobSplitter(history.blobs.keys()), []
    for position, (channel, value) in enumerate(writes):
        if channel == ERROR and isinstance(value, asyncio.CancelledError):
            return Segment()  # The task was stopped; it did not fail.
        idx, data = WRITES_IDX_MAP.get(channel, position), write_field(channel, value)
        # A task's first result wins. For errors, questions and answers (idx < 0), the last wins.
        if idx < 0 or idx not in stored:
            pieces = splitter.cut(data)
            new.append(Write(task_path, task_id, idx, channel, node, pieces, fence, run_id, None))
        elif task_id != NULL_TASK_ID and not _is_fork(config):
            _refuse_other_delta(history, history.step(*key), (task_id, idx), channel, data)
    segment = Segment()
    segment.add_writes(*key, new)
    segment.add_blobs(splitter)
    return segment


def without(history: History, is_deleted: Callable[[Row], bool]) -> Segment:
    """Drop the matching rows. A checkpoint that a delta channel still needs is only hidden."""
    rows = history.checkpoints
    kept = {key: row for key, row in rows.items() if not (row["is_hidden"] or is_deleted(row))}
    needed: set[tuple[str, str, str]] = set()
    for ns, checkpoint_id in kept:
        ancestors = history.ancestry(ns, checkpoint_id)
        deltas = next(ancestors).record.deltas
        while deltas and (step := next(ancestors, None)):
            wanted = {(ns, step.record.checkpoint_id, name) for name in deltas} - needed
            needed |= wanted
            deltas = {name for *_, name in wanted} & step.record.valueless
    replayed = {(ns, checkpoint_id) for ns, checkpoint_id, _ in needed}
    hidden = [rows[key] | {"is_hidden": True} for key in sorted(replayed - kept.keys())]
    writes = [
        row
        for key, found in history.writes.items()
        for row in found.values()
        if key in replayed or (key in kept and not is_deleted(row))
    ]
    return history.only([*kept.values(), *hidden], writes)


def latest_only(history: History) -> Segment:
    return without(history, lambda row: row["checkpoint_id"] != history.head_id(row["ns"]))


def _refuse_if_superseded(
    history: History, config: RunnableConfig, metadata: CheckpointMetadata, parent: Step | None
) -> None:
    (thread_id, ns), parent_id = locate(config), get_checkpoint_id(config) or ""
    if parent_id == history.head_id(ns):
        return
    is_deliberate = _is_fork(config) or metadata.get("source") == "fork"
    # A running graph omits the parent only if it found the thread empty. Code that calls `put`
    # directly may omit it on purpose.
    is_direct_call = "metadata" not in config and metadata.get("source") != "update"
    if (is_deliberate and parent) or (not parent_id and (is_deliberate or is_direct_call)):
        return
    raise ParentSuperseded(
        f"Thread {thread_id} has changed since this run read it, so storing the run's next "
        "checkpoint would lose an update. Invoke the graph again."
    )


def _is_fork(config: RunnableConfig) -> bool:
    """A replayed subgraph finds its checkpoint with `list`, so its config lacks `FORKS_FROM`."""
    configurable = config["configurable"]
    is_addressed = configurable.get(FORKS_FROM, "") == get_checkpoint_id(config)
    return is_addressed or bool(locate(config)[1] and configurable.get(CONFIG_KEY_REPLAY_STATE))


def _refuse_other_delta(
    history: History, step: Step | None, place: tuple[str, int], channel: str, data: bytes
) -> None:
    """A delta channel is replayed from the first stored write, so a run that differs must stop."""
    if step and channel in step.record.metadata.get(DELTA_COUNTERS, ()):
        pieces = next(each.pieces for each in step.writes if (each.task_id, each.idx) == place)
        if join(pieces, history.blobs_for([pieces])) != data:
            raise ParentSuperseded(f"Another run has already written this step's {channel!r}.")
