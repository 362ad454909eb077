"""Works out which nodes are due to run at a checkpoint, without the graph."""

from collections.abc import Iterable, Mapping
from typing import Any

from consistency.base.langgraph_internals.names import (
    BRANCH,
    JOIN,
    NULL_TASK_ID,
    PREVIOUS,
    ROOT,
    TASKS,
)
from consistency.base.langgraph_internals.task_ids import arrived_at, join_of


def nodes_due(values: Mapping[str, Any]) -> list[str]:
    """Includes a join that still waits for some of its nodes, and a deferred node."""
    nodes = [send.node for send in values.get(TASKS) or ()]
    for channel, value in values.items():
        if channel.startswith(BRANCH):
            nodes.append(channel.removeprefix(BRANCH))
        elif channel.startswith(JOIN) and arrived_at(value):
            nodes.append(join_of(channel)[1])
    return nodes


def commanded(writes: Iterable[tuple[str, str, Any]]) -> dict[str, Any]:
    """The pending writes of a client's `Command`, in the form of a checkpoint's channel values."""
    values: dict[str, Any] = {}
    for task, channel, value in writes:
        if task == NULL_TASK_ID:
            values[channel] = [*values.get(TASKS, ()), value] if channel == TASKS else value
    return values


def is_update(task: str, channel: str) -> bool:
    """Whether a write is a command's `update`, which is shown as part of its checkpoint's state.

    An operator's decision at a gate is also stored as an update, but applies only to that gate.
    """
    is_decision = channel in ("pending_action", "human_approved")
    return task == NULL_TASK_ID and is_field(channel) and not is_decision


def is_from_node_or_command(task: str, stored_path: str) -> bool:
    """False for an input to a delta channel, which is stored as a write with no task path."""
    return bool(stored_path) or task == NULL_TASK_ID


def is_field(channel: str) -> bool:
    is_reserved = channel.startswith("__") and channel not in (ROOT, PREVIOUS)
    return not is_reserved and not channel.startswith((BRANCH, JOIN))
