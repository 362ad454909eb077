"""The protocol's form of what LangGraph reports about checkpoints, tasks, tools and subgraphs.

A run's `configurable` may hold secrets, so nothing but a checkpoint's address is taken from it.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.namespaces import calling_task, task_namespace
from consistency.base.values.errors import UnstorableValue
from consistency.base.values.jsonform import to_plain
from consistency.state.thread_state import visible_values

Namespace = tuple[str, ...]

ADDRESS = ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map")
# By LangGraph's event name: the protocol's event name, LangGraph's payload key, and the protocol's.
TOOL_EVENTS = {
    "tool-started": ("on_tool_start", "input", "input"),
    "tool-output-delta": ("on_tool_event", "delta", "data"),
    "tool-finished": ("on_tool_end", "output", "output"),
    "tool-error": ("on_tool_error", "message", "error"),
}


def checkpoint_event(graph: Graph, data: dict[str, Any]) -> dict[str, Any]:
    shown = data | {"values": visible_values(graph, data["values"])}
    for prefix in ("", "parent_"):
        config = data[f"{prefix}config"]
        address = config and _address(config["configurable"])
        shown[f"{prefix}config"] = address and {"configurable": address}
        shown[f"{prefix}checkpoint"] = address
    shown["tasks"] = [task_event(graph, task) for task in data["tasks"]]
    return shown


def task_event(graph: Graph, data: dict[str, Any]) -> dict[str, Any]:
    return _with_visible(graph, data, "input", "result")


def debug_event(graph: Graph, data: dict[str, Any]) -> dict[str, Any]:
    convert = checkpoint_event if data["type"] == "checkpoint" else task_event
    return data | {"payload": convert(graph, data["payload"])}


def callback_event(graph: Graph, event: dict[str, Any]) -> dict[str, Any]:
    if not event["event"].startswith("on_chain_"):
        return event
    data = _with_visible(graph, event["data"], "input", "output", "chunk")
    with contextlib.suppress(UnstorableValue):  # The event writer reports it.
        # A chain may pass configs around, as does a graph that a node streams in debug mode.
        data = _without_configurable(to_plain(data))
    return event | {"data": data}


class ToolCalls:
    """LangGraph names a tool only in its first event. The protocol names it in every event."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def event(self, data: dict[str, Any]) -> dict[str, Any]:
        event, theirs, ours = TOOL_EVENTS[data["event"]]
        call = data["tool_call_id"]
        if "tool_name" in data:
            self._names[call] = data["tool_name"]
        name = self._names.get(call, "")
        return {"event": event, "name": name, "toolCallId": call, ours: data.get(theirs)}


class Subgraphs:
    """A subgraph starts with its first task, and ends with the task that called it."""

    def __init__(self) -> None:
        self._open: dict[Namespace, dict[str, Any]] = {}
        self._tool_calls: dict[str, str] = {}

    def events(self, ns: Namespace, task: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if "result" in task:
            self._tool_calls.pop(task["id"], None)
            callers = (task_namespace("", task["name"], task["id"]), task["name"])
            for inner in reversed([*self._open]):
                if len(inner) > len(ns) and inner[: len(ns)] == ns and inner[len(ns)] in callers:
                    yield self._end(inner, task["error"], is_stopped=bool(task["interrupts"]))
            return
        if call := _tool_call_in(task["input"]):
            self._tool_calls[task["id"]] = call
        if ns and ns not in self._open:
            self._open[ns] = {"namespace": ns}
            if call := self._tool_calls.get(calling_task(ns)):
                self._open[ns]["tool_call_id"] = call
            yield {"event": "started", **self._open[ns]}

    def cut_short(self, error: Any) -> list[dict[str, Any]]:
        """End events for the subgraphs that are still open when the run ends."""
        return [self._end(ns, error, is_stopped=not error) for ns in reversed([*self._open])]

    def _end(self, ns: Namespace, error: Any, *, is_stopped: bool) -> dict[str, Any]:
        details = self._open.pop(ns)
        if is_stopped:
            return {"event": "interrupted", **details}
        if error:
            return {"event": "failed", **details, "error": error}
        return {"event": "completed", **details}


def _tool_call_in(task_input: Any) -> str | None:
    if isinstance(task_input, list) and len(task_input) == 1:
        call = task_input[0]
    else:
        call = task_input.get("tool_call") if isinstance(task_input, Mapping) else None
    return call.get("id") if isinstance(call, dict) and "args" in call else None


def _address(configurable: Mapping[str, Any]) -> dict[str, Any]:
    return {key: configurable[key] for key in ADDRESS if key in configurable}


def _with_visible(graph: Graph, data: dict[str, Any], *keys: str) -> dict[str, Any]:
    return data | {key: visible_values(graph, data[key]) for key in keys if key in data}


def _without_configurable(plain: Any) -> Any:
    if isinstance(plain, list):
        return [_without_configurable(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if isinstance(plain.get("configurable"), dict):
        plain = plain | {"configurable": _address(plain["configurable"])}
    return {key: _without_configurable(value) for key, value in plain.items()}
