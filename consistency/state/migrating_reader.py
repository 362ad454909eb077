"""Reads old checkpoints as if they had been migrated to the deployed graph. Nothing is stored."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.types import PregelTask, StateSnapshot

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.names import INTERRUPT
from consistency.base.locks.fence import Fence
from consistency.records.graph_schemas import GraphSchema
from consistency.schemas.errors import StateMismatch
from consistency.state.thread_state import StoredState, ThreadState
from consistency.storage.checkpoints.display_reader import DisplayReader
from consistency.storage.checkpoints.reader import address, locate
from consistency.storage.encoding.records import Blobs
from consistency.storage.encoding.steps import NO_LIMIT, Step
from consistency.versions.decoded_step import DecodedStep, decode_step, decode_stored_step
from consistency.versions.drift import Drift
from consistency.versions.migrate_checkpoint import CheckpointMigration
from consistency.versions.operations import State
from consistency.versions.route import unmigrated_route


class MigratingReader(DisplayReader):
    graph: Graph

    def __init__(
        self, thread_id: str, thread: int, graph: Graph, schema: GraphSchema, as_of: int
    ) -> None:
        super().__init__({thread_id: Fence(thread)}, as_of)
        self.graph, self.schema = graph, schema
        # By checkpoint id, the checkpoints that were written under another schema.
        self.decoded: dict[str, DecodedStep] = {}
        # By a migrated subgraph's new namespace: its stored namespace, and its parent's state.
        self._inner: dict[str, tuple[str, State]] = {}

    async def find_step(self, config: RunnableConfig) -> Step | None:
        if stored := self._inner.get(locate(config)[1]):
            config = {"configurable": config["configurable"] | {"checkpoint_ns": stored[0]}}
        return await super().find_step(config)

    async def as_tuple(self, thread_id: str, step: Step, blobs: Blobs) -> CheckpointTuple:
        if step.shape in (None, self.schema.id):
            return await super().as_tuple(thread_id, step, blobs)
        decoded = self.decoded[step.record.checkpoint_id] = await self._decode(step)
        self.salvaged += decoded.unreadable.values()
        checkpoint = {**decoded.progress, "id": step.record.checkpoint_id}
        checkpoint["channel_values"] = decoded.values
        at = partial(address, thread_id, decoded.ns)
        return CheckpointTuple(
            config=at(step.record.checkpoint_id),
            checkpoint=cast(Checkpoint, checkpoint),
            metadata=cast(CheckpointMetadata, dict(decoded.metadata)),
            parent_config=at(step.parent_id) if step.parent_id else None,
            pending_writes=[(w.task_id, w.channel, value) for w, value in decoded.writes],
        )

    async def _decode(self, step: Step) -> DecodedStep:
        step = replace(step, overruled=[])
        moves = (
            (ns, outer) for ns, (stored_at, outer) in self._inner.items() if stored_at == step.ns
        )
        ns, outer = next(moves, (step.ns, {}))
        with contextlib.suppress(StateMismatch):
            decoded = await decode_stored_step(step, self.graph, self.schema, self.as_of)
            if not decoded.route.migrates:
                return decoded
            migration = CheckpointMigration(decoded, ns, outer)
            after = migration.after()
            if not Drift(decoded, after).problems():
                self._inner |= {
                    migration.tasks[t.id].ns: (t.ns, migration.base) for t in decoded.tasks
                }
                return after
        written_by = await step.source.schema_of(step) or self.schema
        route = unmigrated_route(self.graph, written_by, self.schema, step.ns)
        return await decode_step(step, route, self.as_of)


class MigratedState(ThreadState):
    """Also shows stored fields and tasks that the deployed graph does not have."""

    def __init__(
        self, graph: Graph, schema: GraphSchema, thread: int, thread_id: str, as_of: int = NO_LIMIT
    ) -> None:
        super().__init__(graph, thread, thread_id, as_of)
        self.reader: MigratingReader = MigratingReader(thread_id, thread, graph, schema, as_of)
        self.reader.salvages = True
        # For a checkpoint that cannot even be compared with the graph.
        self._unmigrated = StoredState(graph, thread, thread_id, as_of)
        self._unmigrated.reader.salvaged = self.reader.salvaged

    async def _snapshot(self, ns: str, checkpoint_id: str | None, subgraphs: bool) -> StateSnapshot:
        self.graph_at(ns)  # Raise NotFound here, where it is not noted as a fault.
        with self.noting_fault():
            return self._completed(await super()._snapshot(ns, checkpoint_id, subgraphs))
        return await self._unmigrated._snapshot(ns, checkpoint_id, subgraphs)

    async def _history(self, ns: str, only: str | None, **page: Any) -> list[StateSnapshot]:
        self.graph_at(ns)
        with self.noting_fault():
            return list(map(self._completed, await super()._history(ns, only, **page)))
        return await self._unmigrated._history(ns, only, **page)

    def _completed(self, snapshot: StateSnapshot) -> StateSnapshot:
        """Add the stored fields and tasks that the graph cannot see."""
        decoded = self.reader.decoded.get(snapshot.config["configurable"].get("checkpoint_id", ""))
        if decoded is None or not decoded.route.new:
            return snapshot
        values: Any = snapshot.values
        if isinstance(values, dict):
            known = decoded.route.new["fields"]
            values = values | {k: v for k, v in decoded.state.items() if k not in known}
        seen = {task.id for task in snapshot.tasks}
        asked = {w.task_id: tuple(value) for w, value in decoded.writes if w.channel == INTERRUPT}
        unseen = [
            PregelTask(task.id, task.node, task.path, interrupts=asked.get(task.id, ()))
            for task in decoded.tasks
            if task.id not in seen and task.id not in decoded.finished
        ]
        # A node whose edges changed is there twice: under its stored task id, and under a new one.
        stand_ins = {(task.name, task.path) for task in unseen}
        tasks = [
            task._replace(state=self._completed(task.state))
            if isinstance(task.state, StateSnapshot)
            else task
            for task in snapshot.tasks
            if (task.name, task.path) not in stand_ins
        ]
        gone = [task.name for task in unseen if task.name not in snapshot.next]
        return snapshot._replace(
            values=values,
            next=(*snapshot.next, *gone),
            tasks=(*tasks, *unseen),
            interrupts=(*snapshot.interrupts, *(i for task in unseen for i in task.interrupts)),
        )
