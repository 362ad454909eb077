"""Reads a thread's state. This needs no lock."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from consistency.base.connections import postgres
from consistency.base.errors import NotFound
from consistency.base.graph import Graph, Json, node_path
from consistency.base.langgraph_internals.compiled_graphs import outline_of
from consistency.base.langgraph_internals.names import CONFIG_KEY_CHECKPOINTER, INTERRUPT
from consistency.base.langgraph_internals.namespaces import without_task_ids
from consistency.base.locks.fence import Fence
from consistency.base.values.codec import encode, sharing_instances
from consistency.state.stored_state import stored_outline, stored_snapshot
from consistency.storage.checkpoints.display_reader import DisplayReader
from consistency.storage.checkpoints.queries import newest
from consistency.storage.checkpoints.reader import locate
from consistency.storage.encoding.steps import NO_LIMIT, Step
from consistency.storage.objects.errors import StoreUnavailable

NO_STATE = "empty"


async def revision_of(thread: int) -> str:
    """Changes whenever the thread's current state does."""
    return _revision(next(iter(await newest(thread, "", 1)), None))


def _revision(head: Step | None) -> str:
    if head is None:
        return NO_STATE
    # Finished tasks show in the state before their checkpoint does, so their writes count too.
    fences = [write.fence for write in (*head.writes, *head.overruled)]
    return f"{head.record.checkpoint_id}.{len(fences)}.{max(fences, default=0)}"


class StoredState:
    """Reads the state as stored, valid or not. A `graph` is used only for its reducers."""

    def __init__(
        self, graph: Graph | None, thread: int, thread_id: str, as_of: int = NO_LIMIT
    ) -> None:
        self.graph = graph
        self.thread_id = thread_id
        self.reader = DisplayReader({thread_id: Fence(thread)}, as_of)
        self.reader.graph, self.reader.salvages = graph, True
        # The first error that the graph raised while reading the state. Its text may quote values.
        self.fault: Exception | None = None

    @property
    def revision(self) -> str:
        """The revision of the first read. If the state changed since, an edit is safely refused."""
        return _revision(self.reader.first_read)

    async def current(self, ns: str = "", *, subgraphs: bool = False) -> StateSnapshot:
        """The head checkpoint, with what finished tasks have written since."""
        return await self._snapshot(ns, None, subgraphs)

    async def at(
        self, checkpoint_id: str, ns: str = "", *, subgraphs: bool = False
    ) -> StateSnapshot:
        snapshot = await self._snapshot(ns, checkpoint_id, subgraphs)
        if snapshot.created_at is None:
            raise NotFound(f"Checkpoint {checkpoint_id} not found.")
        return snapshot

    async def history(
        self,
        ns: str,
        only: str | None,
        limit: int,
        before: str | None,
        metadata: dict[str, Any] | None,
    ) -> list[StateSnapshot]:
        start = {"configurable": {"checkpoint_id": before}} if before else None
        with sharing_instances():
            return await self._history(ns, only, limit=limit, filter=metadata, before=start)

    async def _snapshot(self, ns: str, checkpoint_id: str | None, subgraphs: bool) -> StateSnapshot:
        config = self._config(await self._stored_under(ns), checkpoint_id)
        saved = await self.reader.aget_tuple(config)
        if saved is None:
            return StateSnapshot({}, (), config, None, None, None, (), ())
        snapshot = await self._stored(saved, is_current=checkpoint_id is None)
        tasks = [
            task._replace(state=await self._snapshot(locate(task.state)[1], None, subgraphs))
            if subgraphs and isinstance(task.state, dict)
            else task
            for task in snapshot.tasks
        ]
        return snapshot._replace(tasks=tuple(tasks))

    async def _history(self, ns: str, only: str | None, **page: Any) -> list[StateSnapshot]:
        found = self.reader.alist(self._config(await self._stored_under(ns), only), **page)
        return [await self._stored(saved, is_current=False) async for saved in found]

    async def _stored(self, saved: CheckpointTuple, *, is_current: bool) -> StateSnapshot:
        graph = self.graph and _subgraph_of(self.graph, locate(saved.config)[1])
        outline = await self._outline(saved)
        return await stored_snapshot(self.reader, saved, graph, outline, is_current=is_current)

    async def _outline(self, saved: CheckpointTuple) -> Json:
        return await stored_outline(self.reader.shapes[saved.checkpoint["id"]], saved)

    async def _stored_under(self, ns: str) -> str:
        """A subgraph with `checkpointer=True` keeps one history, named without task ids."""
        shared = without_task_ids(ns)
        return ns if ns == shared or await self.reader.find_step(self._config(ns, None)) else shared

    def _config(self, ns: str, checkpoint_id: str | None) -> RunnableConfig:
        place = {"thread_id": self.thread_id, "checkpoint_ns": ns}
        place |= {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
        return {"configurable": {**place, CONFIG_KEY_CHECKPOINTER: self.reader}}


class ThreadState(StoredState):
    """Reads through the graph, and falls back to the stored state if the graph raises."""

    graph: Graph

    def graph_at(self, ns: str) -> Graph:
        if graph := _subgraph_of(self.graph, ns):
            return graph
        raise NotFound(f"The graph has no subgraph at {ns}.")

    async def current_with_error(self, ns: str = "") -> tuple[StateSnapshot, Exception | None]:
        """The current state, and what LangGraph would raise on giving it to the next nodes."""
        snapshot = await self.current(ns)
        try:
            # The fault may be in finished tasks' writes. A read by id leaves those out.
            if self.fault and (head := await self.reader.find_step(self._config(ns, None))):
                await self.graph_at(ns).aget_state(self._config(ns, head.record.checkpoint_id))
        except postgres.DatabaseDown:
            raise
        except Exception as error:
            return snapshot, error
        return snapshot, None

    async def _snapshot(self, ns: str, checkpoint_id: str | None, subgraphs: bool) -> StateSnapshot:
        graph = self.graph_at(ns)
        with self.noting_fault():
            snapshot = await graph.aget_state(self._config(ns, checkpoint_id), subgraphs=subgraphs)
            has_new_writes = not checkpoint_id and any(task.result for task in snapshot.tasks)
            if has_new_writes and not self.reader.salvaged:
                encode(visible_values(graph, snapshot.values))
            return snapshot
        return await super()._snapshot(ns, checkpoint_id, subgraphs)

    async def _history(self, ns: str, only: str | None, **page: Any) -> list[StateSnapshot]:
        snapshots = self.graph_at(ns).aget_state_history(self._config(ns, only), **page)
        with self.noting_fault():
            return [snapshot async for snapshot in snapshots]
        return await super()._history(ns, only, **page)

    async def _outline(self, saved: CheckpointTuple) -> Json:
        return outline_of(self.graph_at(locate(saved.config)[1]))

    @contextlib.contextmanager
    def noting_fault(self) -> Iterator[None]:
        """Note and swallow errors from the graph's own code: a schema, a reducer or a channel."""
        try:
            yield
        except (postgres.DatabaseDown, StoreUnavailable):
            raise
        except Exception as error:
            self.fault = self.fault or error


def _subgraph_of(graph: Graph, ns: str) -> Graph | None:
    if not ns:
        return graph
    found = graph.get_subgraphs(namespace=node_path(ns), recurse=True)
    return next((each for _, each in found if isinstance(each, Pregel)), None)


def visible_values(graph: Graph | None, values: Any, only: Any = None) -> Any:
    """The state without its untracked fields. If `only` is given, just the fields that it names."""
    if not graph or isinstance(graph.stream_channels_asis, str) or not isinstance(values, Mapping):
        return values
    return {
        name: value
        for name, value in values.items()
        if not isinstance(graph.channels.get(name), UntrackedValue)
        and (only is None or name in only)
    }


def output_of(graph: Graph | None, values: Any, interrupts: list[Any]) -> Any:
    """What `graph.invoke` would return."""
    output = visible_values(graph, values, graph and graph.output_channels)
    if not interrupts:
        return output
    has_fields = isinstance(output, Mapping) and not (
        graph and isinstance(graph.stream_channels_asis, str)
    )
    return {**(output if has_fields else {}), INTERRUPT: interrupts}
