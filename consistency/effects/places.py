"""Positions, which identify a task in a thread's history without LangGraph's task ids.

A task id changes when state is edited, and a subgraph then restarts under new ids. A position stays
the same. It is the turn and, for each graph from the root down, the node, the steps since that
graph's input, and which `Send` or call of the node this is.
"""

import json
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, get_checkpoint_id

from consistency.base.langgraph_internals.namespaces import node_path
from consistency.effects.errors import EffectError
from consistency.effects.rewind import REWIND, Rewind

# A key in each checkpoint: the id of its turn's first checkpoint, and the step to count from.
ORIGIN = "turn"


def parse_position(position: str) -> tuple[str, list[list[Any]]]:
    """Return the turn and, for each graph, `[node, step, subgraph call, *indexes]`."""
    (turn, *levels), _ = json.JSONDecoder().raw_decode(position)
    return turn, levels


class LatestCheckpoint(NamedTuple):
    checkpoint_id: str
    turn: str
    first_step: int
    unstored_fields: set[str]


class CallingTask(NamedTuple):
    ns: str
    step: int
    node: str
    path: tuple[Any, ...]

    @classmethod
    def of(cls, config: RunnableConfig) -> "CallingTask":
        metadata = config["metadata"]
        names = ("checkpoint_ns", "step", "node", "path")
        return cls(*(metadata[f"langgraph_{name}"] for name in names))

    @property
    def graph_ns(self) -> str:
        """The functional API nests a call's namespace in its caller's, within the same graph."""
        depth, path = 1, self.path
        while isinstance(path[1], tuple):
            depth, path = depth + 1, path[1]
        return "|".join(self.ns.split("|")[:-depth])

    @property
    def node_path(self) -> str:
        return node_path(self.ns)

    @property
    def indexes(self) -> list[int]:
        indexes: list[int] = []
        path = self.path
        while isinstance(path[1], tuple):
            indexes.insert(0, path[2])
            path = path[1]
        return [path[1], *indexes] if isinstance(path[1], int) else indexes


class Places:
    """Computes positions from the checkpoints that the saver reports reading and writing."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._latest: dict[str, LatestCheckpoint] = {}
        self._callers: dict[str, CallingTask] = {}
        # Set during an edit after which the waiting nodes are still the same executions.
        self.is_same_step = False
        self.rewind = Rewind()

    def note_read(self, config: RunnableConfig, checkpoint: Checkpoint | None) -> None:
        ns = config["configurable"].get("checkpoint_ns", "")
        # A subgraph reads its checkpoint with the config of the task that calls it.
        if ns and "langgraph_path" in config.get("metadata", {}):
            self._callers[ns] = CallingTask.of(config)
        if checkpoint and not get_checkpoint_id(config):
            self.note_stored(config, checkpoint)

    def stamp(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        ns, source = config["configurable"].get("checkpoint_ns", ""), metadata.get("source")
        if (parent := self._latest.get(ns)) and source in ("loop", "update"):
            origin = [parent.turn, parent.first_step + (source == "update" and self.is_same_step)]
        else:
            origin = [checkpoint["id"], metadata.get("step", 0)]
        stamps = cast(dict[str, Any], checkpoint)
        stamps[ORIGIN] = origin
        if not ns:
            self.rewind = self.rewind.after(source)
        if self.rewind:
            turn = self.turn if ns else str(origin[0])
            stamps[REWIND] = self.rewind.stamp(self._thread, turn)

    def note_stored(self, config: RunnableConfig, checkpoint: Checkpoint) -> None:
        turn, first_step = cast(dict[str, Any], checkpoint).get(ORIGIN, ("", 0))
        ns = config["configurable"].get("checkpoint_ns", "")
        unstored = checkpoint["channel_versions"].keys() - checkpoint["channel_values"].keys()
        self._latest[ns] = LatestCheckpoint(checkpoint["id"], turn, first_step, unstored)

    @property
    def turn(self) -> str:
        return self._latest[""].turn

    def unstored_fields(self, task: CallingTask) -> set[str]:
        return self._latest[task.graph_ns].unstored_fields

    def is_stored(self, task: CallingTask, checkpoint_id: str) -> bool:
        """Whether the checkpoint from which the task runs is durable."""
        self._caller(task)
        head = self._latest.get(task.graph_ns)
        return head is not None and head.checkpoint_id == checkpoint_id

    def position(self, task: CallingTask) -> str:
        levels = []
        level: CallingTask | None = task
        while level:
            # LangGraph numbers the second and later subgraphs that one task calls.
            last = level.graph_ns.rpartition("|")[2]
            call = int(last) if last.isdigit() else 0
            steps = level.step - self._latest[level.graph_ns].first_step
            levels.append([level.node, steps, call, *level.indexes])
            level = self._caller(level)
        return json.dumps([self.turn, *reversed(levels)], separators=(",", ":"))

    def _caller(self, task: CallingTask) -> CallingTask | None:
        if task.graph_ns and task.graph_ns not in self._callers:
            raise EffectError(
                f"Node {task.node!r} is in a subgraph compiled with checkpointer=False, "
                "where an effect cannot be recognised after a crash. Remove that setting."
            )
        return self._callers.get(task.graph_ns)
