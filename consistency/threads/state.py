"""Reading a thread's state, which takes its graph but no lock."""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import UntrackedValue
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from consistency.checkpoints.reader import CheckpointReader
from consistency.checkpoints.steps import NO_LIMIT, Step, newest
from consistency.connections import postgres
from consistency.graph import Graph, node_path
from consistency.langgraph_private import CONFIG_KEY_CHECKPOINTER
from consistency.locks.fence import Hold
from consistency.refusals import NotFound
from consistency.values.codec import encode, sharing_instances
from consistency.values.errors import UnreadableValue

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


class ThreadState:
    def __init__(self, graph: Graph, thread: int, thread_id: str, as_of: int = NO_LIMIT) -> None:
        self.graph = graph
        self.thread_id = thread_id
        self.reader = CheckpointReader({thread_id: Hold(thread)}, as_of)

    @property
    def revision(self) -> str:
        """Of what was read first. If the state has moved on since, it is stale, which is safe."""
        return _revision(self.reader.first_read)

    async def current(self, ns: str = "", *, subgraphs: bool = False) -> StateSnapshot:
        """The head checkpoint, with what finished tasks have written since."""
        graph, config = self.graph_at(ns), self._config(ns)
        try:
            snapshot = await graph.aget_state(config, subgraphs=subgraphs)
            if any(task.result for task in snapshot.tasks):
                encode(visible_values(graph, snapshot.values))
            return self.completed(snapshot)
        except (UnreadableValue, postgres.DatabaseDown):
            raise
        except Exception:
            # Those writes are what failed the run: a reducer refused them, they clash, or they
            # add up to something that cannot be stored. The checkpoint is the last good state.
            head = await self.reader.find_step(config)
            if head is None:
                raise
            return await self.at(head.record.checkpoint_id, ns, subgraphs=subgraphs)

    async def at(
        self, checkpoint_id: str, ns: str = "", *, subgraphs: bool = False
    ) -> StateSnapshot:
        config = self._config(ns, checkpoint_id=checkpoint_id)
        snapshot = await self.graph_at(ns).aget_state(config, subgraphs=subgraphs)
        if snapshot.created_at is None:
            raise NotFound(f"Checkpoint {checkpoint_id} not found.")
        return self.completed(snapshot)

    async def history(
        self,
        ns: str,
        only: str | None,
        limit: int,
        before: str | None,
        metadata: dict[str, Any] | None,
    ) -> list[StateSnapshot]:
        snapshots = self.graph_at(ns).aget_state_history(
            self._config(ns, checkpoint_id=only) if only else self._config(ns),
            limit=limit,
            filter=metadata,
            before={"configurable": {"checkpoint_id": before}} if before else None,
        )
        with sharing_instances():
            return [self.completed(snapshot) async for snapshot in snapshots]

    def completed(self, snapshot: StateSnapshot) -> StateSnapshot:
        """A subclass adds what is stored but invisible to the graph."""
        return snapshot

    def _config(self, ns: str, **more: str) -> RunnableConfig:
        place = {"thread_id": self.thread_id, "checkpoint_ns": ns, **more}
        return {"configurable": {**place, CONFIG_KEY_CHECKPOINTER: self.reader}}

    def graph_at(self, ns: str) -> Graph:
        if not ns:
            return self.graph
        for _, subgraph in self.graph.get_subgraphs(namespace=node_path(ns), recurse=True):
            if isinstance(subgraph, Pregel):
                return subgraph
        raise NotFound(f"The graph has no subgraph at {ns}.")


def visible_values(graph: Graph, values: Any, only: Any = None) -> Any:
    """State without the fields that are never stored, and with `only` those named, if any are."""
    if isinstance(graph.stream_channels_asis, str) or not isinstance(values, Mapping):
        return values
    return {
        name: value
        for name, value in values.items()
        if not isinstance(graph.channels.get(name), UntrackedValue)
        and (only is None or name in only)
    }


def output_of(graph: Graph, values: Any, interrupts: list[Any]) -> Any:
    """What `graph.invoke` would return."""
    output = visible_values(graph, values, graph.output_channels)
    if not interrupts:
        return output
    has_fields = not isinstance(graph.stream_channels_asis, str)
    return {**(output if has_fields else {}), "__interrupt__": interrupts}
