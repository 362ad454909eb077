"""The tasks that wait at a checkpoint, under the ids that LangGraph gives them.

An id is a hash of the checkpoint, the namespace, the node and its triggers. A change to any of
them makes LangGraph overlook the task's writes, answers and subgraphs.
"""

import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from langgraph.constants import START

from consistency.base.langgraph_internals.names import (
    BRANCH,
    JOIN,
    PULL,
    PUSH,
    TASKS,
    hash_task,
    task_path_str,
)
from consistency.base.langgraph_internals.namespaces import task_namespace

Json = Mapping[str, Any]

# Keys in a migrated checkpoint. ALIASES maps the id that LangGraph now gives a question to the id
# that clients know. RENAMED maps a node's old name, which older writes still have, to its new name.
ALIASES, RENAMED = "interrupt_aliases", "renamed_nodes"


class WaitingTask(NamedTuple):
    id: str
    node: str
    # (PULL, the node's name) if an edge starts the task, or (PUSH, the number of its `Send`).
    path: tuple[str, Any]
    # The namespace of its subgraphs and questions.
    ns: str

    @property
    def stored_path(self) -> str:
        return task_path_str(self.path)

    @property
    def send(self) -> int | None:
        """The number of the `Send` that starts this task. None if an edge does."""
        return self.path[1] if self.path[0] == PUSH else None

    @property
    def snapshot_path(self) -> tuple[Any, ...]:
        """The path as `get_state` shows it."""
        return self.path if self.send is None else (*self.path, False)


class Position(NamedTuple):
    ns: str
    checkpoint_id: str
    step: int

    def task(self, node: str, send: int | None, graph: Json) -> WaitingTask:
        prefix = f"{self.ns}|{node}" if self.ns else node
        triggers = graph.get("nodes", {}).get(node, {}).get("triggers", [BRANCH + node])
        cause = (PULL, *triggers) if send is None else (PUSH, str(send))
        seed = uuid.UUID(self.checkpoint_id).bytes
        task_id = hash_task(seed, prefix, str(self.step + 1), node, *cause)
        path = (PULL, node) if send is None else (PUSH, send)
        return WaitingTask(task_id, node, path, task_namespace(self.ns, node, task_id))


def waiting_tasks(at: Position, progress: Json, values: Json, graph: Json) -> list[WaitingTask]:
    sends = values.get(TASKS) or []
    tasks = [at.task(send.node, number, graph) for number, send in enumerate(sends)]
    versions = progress["channel_versions"]
    for node, described in graph.get("nodes", {}).items():
        seen = progress["versions_seen"].get(node, {})
        if any(
            has_fired(channel, values) and versions.get(channel, 0) > seen.get(channel, 0)
            for channel in described["triggers"]
        ):
            tasks.append(at.task(node, None, graph))
    return tasks


def join_of(channel: str) -> tuple[list[str], str]:
    """The nodes that a join waits for, and the one that it starts."""
    sources, _, target = channel.removeprefix(JOIN).rpartition(":")
    return sources.split("+"), target


def renamed_trigger(channel: str, rename: Callable[[str], str]) -> str:
    """The channel that wakes a node, with `rename` applied to the nodes in its name."""
    if channel.startswith(JOIN):
        sources, target = join_of(channel)
        return f"{JOIN}{'+'.join(map(rename, sources))}:{rename(target)}"
    is_branch = channel.startswith(BRANCH)
    return BRANCH + rename(channel.removeprefix(BRANCH)) if is_branch else rename(channel)


def arrived_at(join: Any) -> set[str]:
    """The nodes that have reached a join. A deferred join pairs them with a "finished" flag."""
    return set(join[0] if isinstance(join, tuple) else join)


def has_fired(channel: str, values: Json) -> bool:
    if channel not in values:
        return False
    value = values[channel]
    if channel.startswith((BRANCH, JOIN)) and isinstance(value, tuple) and not value[1]:
        return False
    return not channel.startswith(JOIN) or arrived_at(value) == set(join_of(channel)[0])


def has_tasks(values: Json) -> bool:
    triggers = (channel for channel in values if channel.startswith((BRANCH, JOIN)))
    return bool(values.get(TASKS)) or any(has_fired(channel, values) for channel in triggers)


def node_of_task(stored_path: str) -> str:
    """The node that an edge has started. Empty for a `Send` or a call of a `@task`."""
    kind, _, node = stored_path.partition(", ")
    return node if kind == f"~{PULL}" else ""


def runs_a_node(stored_path: str) -> bool:
    """False for the task that applies the input, and for the writes of a client's `Command`."""
    return bool(stored_path) and not stored_path.endswith(START)


# An error handler's task path is the failed task's path, followed by this.
HANDLER = ", node_error_handler, "
