"""Skips storing the checkpoints between steps in which only pure nodes run.

Each such checkpoint is still encoded, since a later node may change its values in place. It is
buffered until the next checkpoint replaces it, and stored after all if another write needs it.
"""

from collections.abc import Collection
from dataclasses import dataclass

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata

from consistency.base.graph import Json, description_at
from consistency.base.langgraph_internals.due_nodes import nodes_due
from consistency.base.langgraph_internals.names import (
    REPLAYED_CHANNELS,
    DeltaSnapshot,
    TranscriptWrite,
)
from consistency.records.graph_schemas import GraphSchema
from consistency.storage.checkpoints.commit import Commit, Row
from consistency.storage.checkpoints.hooks import SaverHook
from consistency.storage.checkpoints.reader import locate
from consistency.storage.checkpoints.saver import FencedSaver
from consistency.storage.encoding.blobs import Digest, Pieces

# The buffer ends up in one commit, whose size is limited.
MOST_HELD_BYTES = 8 * 2**20


@dataclass
class PureSteps:
    """A checkpoint from which only pure nodes start, and what has not been stored so far."""

    checkpoint_id: str
    last_stored_id: str
    # These fields are rebuilt from every write to them, so no such write may be left out.
    replayed_fields: Collection[str]
    held: Commit


class PureStepBuffer(SaverHook):
    def __init__(self, saver: FencedSaver, schema: GraphSchema) -> None:
        self.saver, self.description = saver, schema.description
        self._pure_steps: dict[str, PureSteps] = {}
        # By checkpoint id, from `before_put` until `add`: its graph, and if it may be skipped.
        self._before_pure: dict[str, tuple[Json, bool]] = {}
        self._left_out: set[str] = set()

    async def before_put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        if metadata.get("source") == "loop":
            graph = description_at(self.description, locate(config)[1])
            values = checkpoint["channel_values"]
            due = [graph.get("nodes", {}).get(name, {}) for name in nodes_due(values)]
            if due and all(node.get("is_pure") for node in due):
                is_needed = any(
                    isinstance(value, DeltaSnapshot | TranscriptWrite) for value in values.values()
                )
                self._before_pure[checkpoint["id"]] = graph, not is_needed

    async def flush(self) -> None:
        await self._store_held(list(self._pure_steps))

    async def add(self, change: Commit) -> None:
        if change.checkpoints:
            return await self._commit_checkpoint(change)
        columns = change.writes[0][0]
        if columns["checkpoint_id"] in self._left_out:
            return None  # A sync subgraph's writes may come after its next checkpoint.
        pure_steps = self._pure_steps.get(columns["ns"])
        if pure_steps and pure_steps.checkpoint_id == columns["checkpoint_id"]:
            rows = [row for row, _ in change.writes]
            may_wait = all(
                row["idx"] >= 0 and row["channel"] not in pure_steps.replayed_fields for row in rows
            )
            if may_wait and _size(pure_steps.held.blobs) + _size(change.blobs) <= MOST_HELD_BYTES:
                pure_steps.held.writes += change.writes
                pure_steps.held.blobs |= change.blobs
                return None
            await self._store_held([columns["ns"]])
        return await self.saver.send(change)

    async def _commit_checkpoint(self, change: Commit) -> None:
        columns = change.checkpoints[0][0]
        ns, checkpoint_id = columns["ns"], columns["checkpoint_id"]
        graph, may_leave_out = self._before_pure.pop(checkpoint_id, (None, False))
        # A subgraph is found again through its parent's checkpoint, so store that one first.
        await self._store_held(
            [each for each in self._pure_steps if each != ns and ns.startswith(each)]
        )
        pure_steps = self._pure_steps.pop(ns, None)
        if pure_steps:
            self._left_out.add(pure_steps.checkpoint_id)
            columns["parent_id"] = pure_steps.last_stored_id
            change.blobs = _blobs_of(change.checkpoints, pure_steps.held.blobs | change.blobs)
        fields = graph["fields"] if graph else {}
        replayed = [name for name, each in fields.items() if each["channel"] in REPLAYED_CHANNELS]
        if pure_steps and may_leave_out:
            self._pure_steps[ns] = PureSteps(
                checkpoint_id, pure_steps.last_stored_id, replayed, change
            )
            return
        if graph:
            self._pure_steps[ns] = PureSteps(
                checkpoint_id, checkpoint_id, replayed, Commit(change.fence)
            )
        await self.saver.send(change)

    async def _store_held(self, namespaces: list[str]) -> None:
        for ns in namespaces:
            pure_steps = self._pure_steps.pop(ns, None)
            if pure_steps and (pure_steps.held.checkpoints or pure_steps.held.writes):
                await self.saver.send(pure_steps.held)


def _size(blobs: dict[bytes, Pieces]) -> int:
    return sum(len(piece) for pieces in blobs.values() for piece in pieces)


def _blobs_of(rows: list[Row], blobs: dict[bytes, Pieces]) -> dict[bytes, Pieces]:
    reached: dict[bytes, Pieces] = {}
    unvisited = [ref for _, packed in rows for ref in packed.refs]
    while unvisited:
        if (digest := unvisited.pop()) in blobs and digest not in reached:
            reached[digest] = blobs[digest]
            unvisited += [piece for piece in blobs[digest] if type(piece) is Digest]
    return reached
