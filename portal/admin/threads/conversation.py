"""A thread's recent messages and next nodes, for `parts/conversation.html`."""

from dataclasses import dataclass, field
from typing import Any

from langgraph.types import StateSnapshot

from consistency.base.connections.loops import run_sync
from consistency.base.connections.postgres import DatabaseDown
from consistency.base.values.jsonform import showable, to_plain
from consistency.models import Run
from consistency.records.runs.rows import run_by_key
from consistency.records.threads.rows import thread_by_key
from consistency.state.thread_state import visible_values
from portal import reading
from portal.masking import Mask

RECENT = 10
SPEAKERS = {
    "human": "User",
    "user": "User",
    "ai": "Agent",
    "assistant": "Agent",
    "tool": "Tool",
    "system": "System",
}


@dataclass(frozen=True)
class Message:
    speaker: str
    text: str
    # The name and arguments of each tool call.
    calls: list[tuple[Any, Any]] = field(default_factory=list)
    name: str = ""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)
    earlier: int = 0
    next_nodes: list[str] = field(default_factory=list)
    # The rest of the state.
    values: Any = None
    fault: str = ""


def conversation_of(thread: int, mask: Mask, as_of: Run | None = None) -> Conversation:
    """The conversation as the run `as_of` left it, or else as it is now."""
    try:
        values, next_nodes = run_sync(_read(thread, as_of))
    except DatabaseDown:
        raise
    except Exception as error:  # A graph's own code runs here, and must not take the page down.
        return Conversation(fault=mask.text(str(error)) or type(error).__name__)
    return conversation_in(values, mask, next_nodes)


def conversation_in(
    values: Any, mask: Mask, next_nodes: list[str], most: int = RECENT
) -> Conversation:
    mask.learn(values)
    has_messages = isinstance(values, dict) and isinstance(values.get("messages"), list)
    if not has_messages or "messages" in mask.names:
        return Conversation(next_nodes=next_nodes, values=_hidden(values, mask))
    rest = dict(values)
    messages = rest.pop("messages")
    recent = [_message(each) for each in to_plain(_hidden(messages[-most:], mask))]
    return Conversation(recent, len(messages) - len(recent), next_nodes, _hidden(rest, mask))


def _hidden(value: Any, mask: Mask) -> Any:
    mask.learn(value := showable(value))
    return mask.hide(value)


async def _read(key: int, run: Run | None) -> tuple[Any, list[str]]:
    thread = await thread_by_key(key)
    opened = reading.state_of(thread)
    if run:
        opened = reading.state_after(await run_by_key(run.id), thread.thread_id)
    async with opened as state:
        snapshot = await state.current(subgraphs=True)
        values = visible_values(state.graph, snapshot.values)
    return with_inner_messages(values, snapshot), next_nodes_of(snapshot)


def with_inner_messages(values: Any, snapshot: StateSnapshot) -> Any:
    """Use a paused subgraph's messages, which the parent's state does not have yet."""
    for inner in _paused_inside(snapshot):
        if isinstance(values, dict) and isinstance(inner.values, dict):
            values = values | {k: inner.values[k] for k in {"messages"} & inner.values.keys()}
    return values


def _paused_inside(snapshot: StateSnapshot) -> list[StateSnapshot]:
    inner = [task.state for task in snapshot.tasks if isinstance(task.state, StateSnapshot)]
    return [*inner, *_paused_inside(inner[0])] if len(inner) == 1 else []


def next_nodes_of(snapshot: StateSnapshot) -> list[str]:
    paths = []
    for task in snapshot.tasks:
        inner = next_nodes_of(task.state) if isinstance(task.state, StateSnapshot) else []
        if task.result is None or task.interrupts:
            paths += [f"{task.name} / {path}" for path in inner] or [task.name]
    return list(dict.fromkeys(paths))


def _message(plain: Any) -> Message:
    if isinstance(plain, list) and len(plain) == 2:
        plain = {"role": plain[0], "content": plain[1]}
    if not isinstance(plain, dict):
        return Message("User", text_in(plain))
    role, calls = str(plain.get("role") or plain.get("type")), plain.get("tool_calls")
    return Message(
        SPEAKERS.get(role, "Other"),
        text_in(plain.get("content") or ""),
        [
            (call.get("name"), call.get("args", call))
            for call in (calls if isinstance(calls, list) else ())
            if isinstance(call, dict)
        ],
        str(plain.get("name") or ""),
    )


def text_in(content: Any) -> str:
    """Images and other blocks are only named: nothing that a model wrote is ever fetched."""
    if isinstance(content, list):
        return "\n".join(map(text_in, content))
    if isinstance(content, dict):
        return str(content.get("text") or f"[{content.get('type', 'block')}]")
    return str(content)
