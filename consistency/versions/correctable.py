"""The values that a thread would carry on from, as they are stored, and how to replace them."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from langgraph.constants import START
from langgraph.types import Send

from consistency.base.graph import Json, node_path
from consistency.base.langgraph_internals.due_nodes import is_field
from consistency.base.langgraph_internals.names import (
    DELTA_COUNTERS,
    NO_WRITES,
    NULL_TASK_ID,
    TASKS,
)
from consistency.storage.encoding.blobs import BlobSplitter
from consistency.storage.encoding.records import CheckpointRecord, StoredValue, write_field
from consistency.storage.encoding.steps import Write
from consistency.versions.decoded_step import DecodedStep
from consistency.versions.operations import MISSING


@dataclass(frozen=True)
class CorrectableValue:
    stage: DecodedStep
    channel: str
    # `MISSING` for a field of the stored shape that has none.
    value: Any
    # If it is in a pending write, and not in the checkpoint.
    write: Write | None = None
    # If it is the argument of one, which is found by its identity.
    send: Send | None = None

    @property
    def is_field(self) -> bool:
        return is_field(self.channel)

    @property
    def name(self) -> str:
        if self.send:
            return f"sent to {self.send.node}"
        return {START: "input"}.get(self.channel, self.channel)

    @property
    def place(self) -> str:
        part = "State"
        if self.write:
            part = f"Waiting writes of {self.write.node or 'a command'}"
        return f"{part}, in subgraph {node_path(self.stage.ns)}" if self.stage.ns else part

    @property
    def declared_type(self) -> Json | None:
        """In the stored shape. A reducer may take another type than its field's."""
        field = self.stage.route.old.get("fields", {}).get(self.channel)
        return None if not field or (self.write and field["reducer"]) else field["type"]


def held_in(stage: DecodedStep) -> Iterator[CorrectableValue]:
    declared = [name for name in stage.route.old.get("fields", {}) if name not in stage.lost]
    for name in sorted(filter(is_field, {*declared, *stage.values})):
        yield CorrectableValue(stage, name, stage.values.get(name, MISSING))
    if START in stage.values:
        yield CorrectableValue(stage, START, stage.values[START])
    for send in stage.values.get(TASKS) or ():
        yield CorrectableValue(stage, TASKS, send.arg, send=send)
    for write, value in stage.writes:
        if write.channel == TASKS:
            yield CorrectableValue(stage, TASKS, value.arg, write, value)
        elif is_field(write.channel) and (write.task_path or write.task_id == NULL_TASK_ID):
            yield CorrectableValue(stage, write.channel, value, write)


def with_replaced(
    stage: DecodedStep, changes: list[tuple[CorrectableValue, Any]], splitter: BlobSplitter
) -> tuple[CheckpointRecord, list[Write]]:
    """All else keeps its bytes, since it may be of a class that only a migration can read."""
    record, writes = stage.step.record, [write for write, _ in stage.writes]
    sends = list(stage.values.get(TASKS) or ())
    for held, value in changes:
        if held.send:
            argument, value = value, copy.copy(held.send)
            value.arg = argument
        if held.write:
            channel, value = (NO_WRITES, None) if value is MISSING else (held.channel, value)
            new = held.write._replace(
                channel=channel, pieces=splitter.cut(write_field(channel, value))
            )
            writes = [new if each is held.write else each for each in writes]
            continue
        if held.send:
            value = sends = [value if each is held.send else each for each in sends]
        record = _with_value(record, held, value, splitter)
    return record, writes


def _with_value(
    record: CheckpointRecord, held: CorrectableValue, value: Any, splitter: BlobSplitter
) -> CheckpointRecord:
    channel, metadata = held.channel, dict(record.metadata)
    values, versions = dict(record.values), dict(record.progress["channel_versions"])
    if value is MISSING:
        values.pop(channel, None)
        # A field with a version and no value would be rebuilt from its old writes.
        versions.pop(channel, None)
    else:
        kind = held.stage.route.old.get("fields", {}).get(channel, {}).get("channel")
        pieces = splitter.cut(write_field(channel, value))
        values[channel] = StoredValue(pieces, is_snapshot=kind == "DeltaChannel")
        versions.setdefault(channel, max(versions.values(), default=1))
    if counters := metadata.get(DELTA_COUNTERS):
        metadata[DELTA_COUNTERS] = {k: v for k, v in counters.items() if k != channel}
    progress = record.progress | {"channel_versions": versions}
    return replace(record, values=values, progress=progress, metadata=metadata)
