"""From what `graph.astream` yields to the events that the client asked for."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessageChunk

from consistency.langgraph_private import INTERRUPT
from consistency.runs.events import EventWriter
from consistency.threads.state import Graph, output_of, visible_values

# The protocol's stream modes that are served, and the LangGraph mode behind each.
STREAM_MODES = {
    "values": "values",
    "updates": "updates",
    "custom": "custom",
    "tasks": "tasks",
    "messages": "messages",
    "messages-tuple": "messages",
}


class RunStream:
    """Also notes the latest state, and whether the graph has paused."""

    def __init__(self, writer: EventWriter) -> None:
        self.writer = writer
        self.modes: list[str] = []
        self.values: Any = None
        self.has_paused = False
        self._messages_so_far: dict[str, Any] = {}
        # A client may answer as soon as it hears of a question, so it hears only once the
        # question is stored as a pending action.
        self._held_back: list[tuple[str, Any]] = []

    @property
    def graph_modes(self) -> list[Any]:
        return list({"values", "updates", *(STREAM_MODES[mode] for mode in self.modes)})

    async def add(self, graph: Graph, ns: tuple[str, ...], mode: str, data: Any) -> None:
        is_pause = mode in ("values", "updates") and isinstance(data, Mapping) and INTERRUPT in data
        if not ns and is_pause:
            self.has_paused = True
            return
        if not ns and mode == "values":
            self.values = data
            data = output_of(graph, data, [])
        elif not ns and mode == "updates":
            data = {node: visible_values(graph, update) for node, update in data.items()}
        elif mode == "messages":
            await self._add_message(ns, *data)
            return
        if mode in self.modes and is_pause:
            self._held_back.append((_name(mode, ns), data))
        elif mode in self.modes:
            await self.writer.emit(_name(mode, ns), data)

    def hold_pause(self, graph: Graph, values: Any, interrupts: list[Any]) -> None:
        if "updates" in self.modes:
            self._held_back.append(("updates", {INTERRUPT: interrupts}))
        if "values" in self.modes and interrupts:
            self._held_back.append(("values", output_of(graph, values, interrupts)))

    async def release_pause(self) -> None:
        for name, data in self._held_back:
            await self.writer.emit(name, data)

    async def _add_message(self, ns: tuple[str, ...], message: Any, metadata: Any) -> None:
        if "messages-tuple" in self.modes:
            await self.writer.emit(_name("messages", ns), [message, metadata])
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


def mode_of(event: str) -> str | None:
    """The stream mode that an event belongs to. None for those that every stream has."""
    name = event.partition("|")[0]
    mode = "messages-tuple" if name == "messages" else name.partition("/")[0]
    return mode if mode in STREAM_MODES else None


def _name(event: str, ns: tuple[str, ...]) -> str:
    return "|".join((event, *ns))
