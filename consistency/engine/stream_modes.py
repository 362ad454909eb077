"""Turns what `graph.astream` yields into the events that the client asked for."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

from langchain_core.messages import BaseMessageChunk
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.names import INTERRUPT
from consistency.base.values.errors import UnstorableValue
from consistency.base.values.jsonform import to_json
from consistency.engine import stream_payloads as protocol
from consistency.engine.stream_payloads import Namespace
from consistency.queue.events import EventWriter
from consistency.state.thread_state import output_of, visible_values

# The protocol's stream modes, and the LangGraph mode behind each.
STREAM_MODES = {
    "values": "values",
    "updates": "updates",
    "custom": "custom",
    "tasks": "tasks",
    "checkpoints": "checkpoints",
    "debug": "debug",
    "tools": "tools",
    "messages": "messages",
    "messages-tuple": "messages",
    "lifecycle": "tasks",
    "events": "updates",
}


class RunStream:
    """Publishes a run's events, and notes the latest state and whether the graph has paused."""

    def __init__(self, writer: EventWriter) -> None:
        self.writer = writer
        self.modes: list[str] = []
        self.values: Any = None
        self.has_paused = False
        self._messages_so_far: dict[str, Any] = {}
        # A model's tokens share one metadata object, which is most of each event.
        self._metadata: tuple[Any, bytes] = (None, b"null")
        self._tool_calls = protocol.ToolCalls()
        self._subgraphs = protocol.Subgraphs()
        self._shows_subgraphs = False
        # A client may answer a question as soon as it sees the event. So events about a pause wait
        # here until the question is stored as a pending action.
        self._held_back: list[tuple[str, Any]] = []

    async def run(
        self, graph: Graph, graph_input: Any, config: RunnableConfig, **options: Any
    ) -> None:
        """Run the graph with these options of `astream`, and publish what it reports."""
        self._shows_subgraphs = options["subgraphs"]
        has_namespaces = options["subgraphs"] = self._shows_subgraphs or "lifecycle" in self.modes
        options["stream_mode"] = list({"values", "updates", *map(STREAM_MODES.get, self.modes)})
        if "events" in self.modes:
            await self._run_with_callbacks(graph, graph_input, config, options)
            return
        chunks = cast(Any, graph.astream(graph_input, config, **options))
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                await self._add(graph, *(chunk if has_namespaces else ((), *chunk)))

    def hold_pause(self, graph: Graph, values: Any, interrupts: list[Any]) -> None:
        if "updates" in self.modes:
            self._held_back.append(("updates", {INTERRUPT: interrupts}))
        if "values" in self.modes and interrupts:
            self._held_back.append(("values", output_of(graph, values, interrupts)))

    async def release_pause(self) -> None:
        for name, data in self._held_back:
            await self.writer.emit(name, data)

    async def end_subgraphs(self, error: Any) -> None:
        for event in self._subgraphs.cut_short(error):
            await self.writer.emit(_name("lifecycle", event["namespace"]), event)

    async def _run_with_callbacks(
        self, graph: Graph, graph_input: Any, config: RunnableConfig, options: dict[str, Any]
    ) -> None:
        events = cast(Any, graph.astream_events(graph_input, config, version="v2", **options))
        root = None
        async with contextlib.aclosing(events):
            async for event in events:
                root = root or event["run_id"]
                is_pause = event["event"].endswith("_error") and isinstance(
                    event["data"].get("error"), GraphInterrupt
                )
                if event["run_id"] == root and event["event"] == "on_chain_stream":
                    chunk = event["data"]["chunk"]
                    ns, (mode, data) = chunk[0] if options["subgraphs"] else (), chunk[-2:]
                    await self._add(graph, ns, mode, data)
                    # For the root graph's chunks, show only updates, LangGraph's default mode.
                    if ns or mode != "updates":
                        continue
                    is_pause = INTERRUPT in data
                    event = event | {"data": {"chunk": _visible_updates(graph, data)}}
                is_held = is_pause or (self.has_paused and event["run_id"] == root)
                await self._emit("events", protocol.callback_event(graph, event), is_held=is_held)

    async def _add(self, graph: Graph, ns: Namespace, mode: str, data: Any) -> None:
        if mode == "tasks" and "lifecycle" in self.modes:
            for event in self._subgraphs.events(ns, data):
                name = _name("lifecycle", event["namespace"])
                await self._emit(name, event, is_held=event["event"] == "interrupted")
        if ns and not self._shows_subgraphs:
            return
        if mode == "messages":
            await self._add_message(ns, *data)
            return
        is_pause = _is_pause(mode, data)
        if not ns and mode in ("values", "updates") and is_pause:
            self.has_paused = True
            return
        if not ns and mode == "values":
            self.values = data
        if mode in self.modes:
            await self._emit(_name(mode, ns), self._shown(graph, ns, mode, data), is_held=is_pause)

    def _shown(self, graph: Graph, ns: Namespace, mode: str, data: Any) -> Any:
        match mode:
            case "values" if not ns:
                return output_of(graph, data, [])
            case "updates" if not ns:
                return _visible_updates(graph, data)
            case "tasks":
                return protocol.task_event(graph, data)
            case "checkpoints":
                return protocol.checkpoint_event(graph, data)
            case "debug":
                return protocol.debug_event(graph, data)
            case "tools":
                return self._tool_calls.event(data)
        return data

    async def _emit(self, name: str, data: Any, *, is_held: bool) -> None:
        if is_held:
            self._held_back.append((name, data))
        else:
            await self.writer.emit(name, data)

    async def _add_message(self, ns: Namespace, message: Any, metadata: Any) -> None:
        if "messages-tuple" in self.modes:
            await self._add_token(_name("messages", ns), message, metadata)
        if "messages" in self.modes:
            so_far = self._messages_so_far.get(message.id)
            if so_far is None:
                details = {message.id: {"metadata": metadata}}
                await self.writer.emit(_name("messages/metadata", ns), details)
            is_partial = isinstance(message, BaseMessageChunk)
            whole = so_far + message if is_partial and so_far is not None else message
            self._messages_so_far[message.id] = whole
            name = "messages/partial" if is_partial else "messages/complete"
            await self.writer.emit(_name(name, ns), [whole])

    async def _add_token(self, name: str, message: Any, metadata: Any) -> None:
        try:
            if metadata is not self._metadata[0]:
                self._metadata = metadata, to_json(metadata)
            pair = b"[%b,%b]" % (to_json(message), self._metadata[1])
        except UnstorableValue as error:
            await self.writer.emit_unsendable(name, error)
        else:
            await self.writer.emit_json(name, pair)


def mode_of(event: str) -> str | None:
    """The stream mode that an event belongs to. None for those that every stream has."""
    name = event.partition("|")[0]
    mode = "messages-tuple" if name == "messages" else name.partition("/")[0]
    return mode if mode in STREAM_MODES else None


def _is_pause(mode: str, data: Any) -> bool:
    if mode in ("values", "updates"):
        return isinstance(data, Mapping) and INTERRUPT in data
    if mode in ("tasks", "debug"):
        return bool((data["payload"] if mode == "debug" else data).get("interrupts"))
    return False


def _visible_updates(graph: Graph, updates: dict[str, Any]) -> dict[str, Any]:
    return {node: visible_values(graph, update) for node, update in updates.items()}


def _name(event: str, ns: Namespace) -> str:
    return "|".join((event, *ns)) if ns else event
