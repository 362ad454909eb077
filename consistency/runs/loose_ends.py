"""Answering the tool calls that a cancelled, failed or abandoned turn left open.

Model providers refuse a conversation in which a call has no result, which would break the thread.
"""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels import LastValue

from consistency.threads.state import Graph

NO_RESULT = "This call has no result: its turn ended before the call was known to have finished."


def with_open_calls_answered(graph: Graph, values: Any, new_input: Any) -> Any:
    if not isinstance(values, Mapping) or not isinstance(new_input, Mapping):
        return new_input
    repaired = dict(new_input)
    for field, messages in values.items():
        # Input replaces a field that has no reducer, open calls and all.
        if not isinstance(messages, list) or isinstance(graph.channels.get(field), LastValue):
            continue
        given = new_input.get(field, [])
        given = given if isinstance(given, list) else [given]
        if results := _missing_results(messages, given):
            repaired[field] = [*results, *given]
    return repaired


def _missing_results(messages: list[Any], given: list[Any]) -> list[ToolMessage]:
    answered = {each.get("tool_call_id") for each in given if isinstance(each, Mapping)}
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
            continue
        calls = message.tool_calls if isinstance(message, AIMessage) else []
        return [
            ToolMessage(NO_RESULT, tool_call_id=call["id"], name=call["name"], status="error")
            for call in calls
            if call["id"] not in answered
        ]
    return []
