"""The values that a thread would carry on from, as they are stored, and how to replace them."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from langgraph.constants import START
from langgraph.types import Send

from consistency.checkpoints.records import Record, StoredValue, write_field
from consistency.checkpoints.shapes import Json
from consistency.checkpoints.sharing import Cutter
from consistency.checkpoints.steps import Write
from consistency.graph import node_path
from consistency.langgraph_private import DELTA_COUNTERS, NO_WRITES, NULL_TASK_ID, TASKS
from consistency.versions.operations import MISSING
from consistency.versions.stage import Stage, is_field


@dataclass(frozen=True)
class Held:
    stage: Stage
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


def held_in(stage: Stage) -> Iterator[Held]:
    declared = [name for name in stage.route.old.get("fields", {}) if name not in stage.lost]
    for name in sorted(filter(is_field, {*declared, *stage.values})):
        yield Held(stage, name, stage.values.get(name, MISSING))
    if START in stage.values:
        yield Held(stage, START, stage.values[START])
    for send in stage.values.get(TASKS) or ():
        yield Held(stage, TASKS, send.arg, send=send)
    for write, value in stage.writes:
        if write.channel == TASKS:
            yield Held(stage, TASKS, value.arg, write, value)
        elif is_field(write.channel) and (write.task_path or write.task_id == NULL_TASK_ID):
            yield Held(stage, write.channel, value, write)


def with_replaced(
    stage: Stage, changes: list[tuple[Held, Any]], cutter: Cutter
) -> tuple[Record, list[Write]]:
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
                channel=channel, pieces=cutter.cut(write_field(channel, value))
            )
            writes = [new if each is held.write else each for each in writes]
            continue
        if held.send:
            value = sends = [value if each is held.send else each for each in sends]
        record = _with_value(record, held, value, cutter)
    return record, writes


def _with_value(record: Record, held: Held, value: Any, cutter: Cutter) -> Record:
    channel, metadata = held.channel, dict(record.metadata)
    values, versions = dict(record.values), dict(record.progress["channel_versions"])
    if value is MISSING:
        values.pop(channel, None)
        # A field with a version and no value would be rebuilt from its old writes.
        versions.pop(channel, None)
    else:
        kind = held.stage.route.old.get("fields", {}).get(channel, {}).get("channel")
        pieces = cutter.cut(write_field(channel, value))
        values[channel] = StoredValue(pieces, is_snapshot=kind == "DeltaChannel")
        versions.setdefault(channel, max(versions.values(), default=1))
    if counters := metadata.get(DELTA_COUNTERS):
        metadata[DELTA_COUNTERS] = {k: v for k, v in counters.items() if k != channel}
    progress = record.progress | {"channel_versions": versions}
    return replace(record, values=values, progress=progress, metadata=metadata)
