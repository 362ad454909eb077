"""A stored step, decoded so that it can be checked and migrated."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph.channels import BaseChannel
from langgraph.constants import START

from consistency.base.graph import Graph, Json
from consistency.base.langgraph_internals.due_nodes import is_field
from consistency.base.langgraph_internals.names import (
    BRANCH,
    REPLAYED_CHANNELS,
    TASKS,
    replay_channel,
)
from consistency.base.langgraph_internals.task_ids import Position, WaitingTask, waiting_tasks
from consistency.base.locks.fence import Fence
from consistency.base.values.codec import decode
from consistency.base.values.errors import UnreadableValue
from consistency.records.graph_schemas import GraphSchema
from consistency.storage.checkpoints.reader import CheckpointReader, address
from consistency.storage.encoding.blobs import BlobSplitter, Pieces, join
from consistency.storage.encoding.records import (
    CheckpointRecord,
    StoredValue,
    read_field,
    write_field,
)
from consistency.storage.encoding.steps import NO_LIMIT, Step, Write
from consistency.versions.operations import State
from consistency.versions.route import Route, route_at


class Pending(NamedTuple):
    """A pending write with its decoded value, which takes the place of `write.pieces`."""

    write: Write
    value: Any


@dataclass(kw_only=True)
class DecodedStep:
    step: Step
    route: Route
    ns: str
    progress: Json
    metadata: Json
    values: dict[str, Any]
    # The writes of every attempt, since a rollback restores those of earlier attempts.
    writes: list[Pending]
    tasks: list[WaitingTask]
    # Maps a channel to the reason why its stored value no longer fits its class.
    unreadable: dict[str, str] = field(default_factory=dict)
    # Delta channels whose value the deployed graph cannot rebuild from their writes.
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

    def stored_values(self, splitter: BlobSplitter) -> dict[str, StoredValue]:
        fields = self.route.new.get("fields", {})
        return {
            channel: StoredValue(
                splitter.cut(write_field(channel, value)),
                is_snapshot=fields.get(channel, {}).get("channel") == "DeltaChannel",
            )
            for channel, value in self.values.items()
        }

    def stored(
        self, splitter: BlobSplitter, shape: int | None
    ) -> tuple[CheckpointRecord, list[Write]]:
        values = self.stored_values(splitter)
        writes = [
            write._replace(pieces=splitter.cut(write_field(write.channel, value)), shape=shape)
            for write, value in self.writes
        ]
        return CheckpointRecord(
            self.step.record.checkpoint_id, self.progress, self.metadata, values
        ), writes


async def decode_stored_step(
    step: Step, graph: Graph, schema: GraphSchema, as_of: int = NO_LIMIT
) -> DecodedStep:
    written_by = await step.source.schema_of(step) or schema
    return await decode_step(step, route_at(graph, written_by, schema, step.ns), as_of)


async def decode_step(step: Step, route: Route, as_of: int = NO_LIMIT) -> DecodedStep:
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

    decoded = DecodedStep(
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
    await _replay_deltas(decoded, as_of)
    graph = route.old or nodes_seen_in(decoded.progress)
    decoded.tasks = waiting_tasks(decoded.position, decoded.progress, decoded.values, graph)
    return decoded


def nodes_seen_in(progress: Json) -> Json:
    """Guess the nodes of a subgraph that has no recorded schema, from its channels' names."""
    branches = [channel for channel in progress["channel_versions"] if channel.startswith(BRANCH)]
    nodes = {channel.removeprefix(BRANCH): {"triggers": [channel]} for channel in branches}
    return {"nodes": nodes | {START: {"triggers": [START]}}}


async def _replay_deltas(decoded: DecodedStep, as_of: int) -> None:
    step, route = decoded.step, decoded.route
    described = route.old.get("fields", {})
    names = [
        name
        for name in step.record.valueless - {TASKS}
        if described.get(name, {}).get("channel") in REPLAYED_CHANNELS
        or described.get(name, {}).get("reducer")
    ]
    if not names or route.graph is None:
        return
    reader = CheckpointReader({"": Fence(step.thread)}, as_of, step.source)
    config = address("", step.ns, step.record.checkpoint_id)
    for name in names:
        now = route.field(name)
        if now is None:
            continue
        spec, new = route.graph.channels.get(now), route.new["fields"].get(now, {})
        if not isinstance(spec, BaseChannel) or new["channel"] == "LastValue":
            decoded.lost.add(name)
            continue
        histories = await reader.aget_delta_channel_history(config=config, channels=[name])
        decoded.values[name] = replay_channel(spec, histories[name]).get()
