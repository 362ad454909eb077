"""Answering the tool calls that a cancelled, failed or abandoned turn left open.

Model providers refuse a conversation in which a call has no result, which would break the thread.
"""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.channels import LastValue

from consistency.base.graph import Graph
from consistency.effects.finished_calls import recorded_answers

NO_RESULT = "This call has no result: its turn ended before the call was known to have finished."


async def with_open_calls_answered(graph: Graph, thread: int, values: Any, new_input: Any) -> Any:
    """Add a result for each open call to the input. Call this before the new turn stores a step."""
    if not isinstance(values, Mapping) or not isinstance(new_input, Mapping):
        return new_input
    repaired = dict(new_input)
    for field, messages in values.items():
        # The input replaces a field that has no reducer, which removes its open calls too.
        if not isinstance(messages, list) or isinstance(graph.channels.get(field), LastValue):
            continue
        given = new_input.get(field, [])
        given = given if isinstance(given, list) else [given]
        calls, answered = _last_calls(messages)
        answered |= {each.get("tool_call_id") for each in given if isinstance(each, Mapping)}
        if any(call["id"] not in answered for call in calls):
            recorded = await recorded_answers(thread, calls, answered)
            results = [_result(call, recorded) for call in calls if call["id"] not in answered]
            repaired[field] = [*results, *given]
    return repaired


def _last_calls(messages: list[Any]) -> tuple[list[ToolCall], set[Any]]:
    """The calls with which a conversation ends, and the ids of those that have a result."""
    answered: set[Any] = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            return message.tool_calls if isinstance(message, AIMessage) else [], answered
        answered.add(message.tool_call_id)
    return [], answered


def _result(call: ToolCall, recorded: Mapping[Any, tuple[str, bool]]) -> ToolMessage:
    text, is_done = recorded.get(call["id"], (NO_RESULT, False))
    status = "success" if is_done else "error"
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status=status)
