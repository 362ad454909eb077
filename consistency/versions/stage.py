"""A stored step, decoded so that it can be checked and migrated."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph.channels import BaseChannel
from langgraph.constants import START

from consistency.checkpoints.reader import CheckpointReader, address
from consistency.checkpoints.records import Record, StoredValue, read_field, write_field
from consistency.checkpoints.shapes import Json, Shape
from consistency.checkpoints.sharing import Cutter, Pieces, join
from consistency.checkpoints.steps import NO_LIMIT, Step, Write
from consistency.graph import Graph
from consistency.langgraph_private import BRANCH, JOIN, TASKS, replay_channel
from consistency.locks.fence import Hold
from consistency.values.codec import decode
from consistency.values.errors import UnreadableValue
from consistency.versions.operations import State
from consistency.versions.route import Route, route_at
from consistency.versions.tasks import Position, Task, waiting_tasks


class Pending(NamedTuple):
    """The write's own `pieces` are not used."""

    write: Write
    value: Any


@dataclass(kw_only=True)
class Stage:
    step: Step
    route: Route
    ns: str
    progress: Json
    metadata: Json
    values: dict[str, Any]
    # Of every attempt: a rollback brings those of earlier ones back.
    writes: list[Pending]
    tasks: list[Task]
    # By channel, why a class no longer takes what is stored.
    unreadable: dict[str, str] = field(default_factory=dict)
    # Delta channels that the deployed graph cannot add up.
    lost: set[str] = field(default_factory=set)
    blobs: dict[bytes, Pieces] = field(default_factory=dict)

    @property
    def position(self) -> Position:
        return Position(self.ns, self.step.record.checkpoint_id, self.metadata.get("step", -1))

    @property
    def state(self) -> State:
        return {name: value for name, value in self.values.items() if is_field(name)}

    @property
    def finished(self) -> set[str]:
        return {write.task_id for write, _ in self.writes if write.idx >= 0}

    def stored_values(self, cutter: Cutter) -> dict[str, StoredValue]:
        fields = self.route.new.get("fields", {})
        return {
            channel: StoredValue(
                cutter.cut(write_field(channel, value)),
                is_snapshot=fields.get(channel, {}).get("channel") == "DeltaChannel",
            )
            for channel, value in self.values.items()
        }

    def stored(self, cutter: Cutter, shape: int | None) -> tuple[Record, list[Write]]:
        values = self.stored_values(cutter)
        writes = [
            write._replace(pieces=cutter.cut(write_field(write.channel, value)), shape=shape)
            for write, value in self.writes
        ]
        return Record(self.step.record.checkpoint_id, self.progress, self.metadata, values), writes


def is_field(channel: str) -> bool:
    is_reserved = channel.startswith("__") and channel not in ("__root__", "__previous__")
    return not is_reserved and not channel.startswith((BRANCH, JOIN))


async def open_stage(step: Step, graph: Graph, shape: Shape, as_of: int = NO_LIMIT) -> Stage:
    written_by = await step.source.shape_of(step) or shape
    return await decode_step(step, route_at(graph, written_by, shape, step.ns), as_of)


async def decode_step(step: Step, route: Route, as_of: int = NO_LIMIT) -> Stage:
    record, writes = step.record, sorted([*step.writes, *step.overruled], key=lambda w: w[:3])
    blobs: dict[bytes, Pieces] = {}
    needed = [each.pieces for each in record.values.values()] + [each.pieces for each in writes]
    await step.source.fetch_blobs(step.thread, needed, blobs)
    unreadable: dict[str, str] = {}

    def read(channel: str, pieces: Pieces) -> Any:
        data = join(pieces, blobs)
        try:
            return read_field(channel, data)
        except UnreadableValue as error:
            unreadable[channel] = str(error)
            return decode(data, salvage=True)

    stage = Stage(
        step=step,
        route=route,
        ns=step.ns,
        progress=record.progress,
        metadata=record.metadata,
        values={channel: read(channel, value.pieces) for channel, value in record.values.items()},
        writes=[Pending(write, read(write.channel, write.pieces)) for write in writes],
        tasks=[],
        unreadable=unreadable,
        blobs=blobs,
    )
    await _add_up_deltas(stage, as_of)
    graph = route.old or nodes_seen_in(stage.progress)
    stage.tasks = waiting_tasks(stage.position, stage.progress, stage.values, graph)
    return stage


def nodes_seen_in(progress: Json) -> Json:
    """What can be told of a subgraph that has no recorded shape."""
    branches = [channel for channel in progress["channel_versions"] if channel.startswith(BRANCH)]
    nodes = {channel.removeprefix(BRANCH): {"triggers": [channel]} for channel in branches}
    return {"nodes": nodes | {START: {"triggers": [START]}}}


async def _add_up_deltas(stage: Stage, as_of: int) -> None:
    step, route = stage.step, stage.route
    described = route.old.get("fields", {})
    names = [
        name
        for name in step.record.valueless - {TASKS}
        if described.get(name, {}).get("channel") in ("DeltaChannel", "TranscriptChannel")
        or described.get(name, {}).get("reducer")
    ]
    if not names or route.graph is None:
        return
    reader = CheckpointReader({"": Hold(step.thread)}, as_of, step.source)
    config = address("", step.ns, step.record.checkpoint_id)
    for name in names:
        now = route.field(name)
        if now is None:
            continue
        spec, new = route.graph.channels.get(now), route.new["fields"].get(now, {})
        if not isinstance(spec, BaseChannel) or new["channel"] == "LastValue":
            stage.lost.add(name)
            continue
        histories = await reader.aget_delta_channel_history(config=config, channels=[name])
        stage.values[name] = replay_channel(spec, histories[name]).get()
