"""The stored values that a thread would resume from, and how a correction replaces them."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from langgraph.constants import START
from langgraph.types import Send

from consistency.base.graph import Json, node_path
from consistency.base.langgraph_internals.due_nodes import is_field, is_from_node_or_command
from consistency.base.langgraph_internals.names import DELTA_COUNTERS, NO_WRITES, TASKS
from consistency.storage.encoding.blobs import BlobSplitter
from consistency.storage.encoding.records import CheckpointRecord, StoredValue, write_field
from consistency.storage.encoding.steps import Write
from consistency.versions.decoded_step import DecodedStep
from consistency.versions.operations import MISSING


@dataclass(frozen=True)
class CorrectableValue:
    stage: DecodedStep
    channel: str
    # `MISSING` if the stored schema declares the field, but the thread has no value for it.
    value: Any
    # Set if the value is in a pending write rather than in the checkpoint.
    write: Write | None = None
    # Set if the value is the argument of a `Send`. Compared by identity, as two may be equal.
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
        """The type in the stored schema. None for a write to a reducer, which may take any type."""
        field = self.stage.route.old.get("fields", {}).get(self.channel)
        return None if not field or (self.write and field["reducer"]) else field["type"]


def held_in(decoded: DecodedStep) -> Iterator[CorrectableValue]:
    declared = [name for name in decoded.route.old.get("fields", {}) if name not in decoded.lost]
    for name in sorted(filter(is_field, {*declared, *decoded.values})):
        yield CorrectableValue(decoded, name, decoded.values.get(name, MISSING))
    if START in decoded.values:
        yield CorrectableValue(decoded, START, decoded.values[START])
    for send in decoded.values.get(TASKS) or ():
        yield CorrectableValue(decoded, TASKS, send.arg, send=send)
    for write, value in decoded.writes:
        if write.channel == TASKS:
            yield CorrectableValue(decoded, TASKS, value.arg, write, value)
        elif is_field(write.channel) and is_from_node_or_command(write.task_id, write.task_path):
            yield CorrectableValue(decoded, write.channel, value, write)


def with_replaced(
    decoded: DecodedStep, changes: list[tuple[CorrectableValue, Any]], splitter: BlobSplitter
) -> tuple[CheckpointRecord, list[Write]]:
    """Other values keep their bytes, since only a migration may be able to read their classes."""
    record, writes = decoded.step.record, [write for write, _ in decoded.writes]
    sends = list(decoded.values.get(TASKS) or ())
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
