"""Wraps the functions inside a LangChain tool.

They get the final arguments, which have been validated, and edited by whoever approved the call.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.types import Command
from pydantic import BaseModel

Wrap = Callable[[Callable[..., Any], Collection[str]], Callable[..., Any]]


def with_wrapped_functions(tool: BaseTool, wrap: Wrap) -> BaseTool:
    """A copy of the tool. `wrap` is also given the arguments that the model does not supply."""
    hidden = _hidden_arguments(tool)
    if isinstance(tool, StructuredTool | Tool):
        functions = {"func": tool.func, "coroutine": tool.coroutine}
        return tool.model_copy(
            update={name: wrap(code, hidden) for name, code in functions.items() if code}
        )
    # The default `_arun` only calls `_run`.
    methods = {
        name: wrap(method, hidden)
        for name in ("_run", "_arun")
        if (method := getattr(type(tool), name)) is not getattr(BaseTool, name)
    }
    copy = tool.model_copy()
    copy.__class__ = type(type(tool).__name__, (type(tool),), {"__module__": __name__, **methods})
    return copy


def addressed_to(result: Any, call_id: str | None) -> Any:
    """Give a recorded result this tool call's id, since another call may have produced it."""
    if call_id is None:
        return result
    if isinstance(result, ToolMessage) and result.tool_call_id != call_id:
        return result.model_copy(update={"tool_call_id": call_id, "id": None})
    if isinstance(result, Command) and isinstance(result.update, dict):
        update = {name: addressed_to(value, call_id) for name, value in result.update.items()}
        return replace(result, update=update)
    if type(result) is not list:
        return result
    # Several messages are a history that the tool passes on, with its own answer last.
    answers = [i for i, each in enumerate(result) if isinstance(each, ToolMessage | Command)][-1:]
    return [addressed_to(each, call_id) if i in answers else each for i, each in enumerate(result)]


def _hidden_arguments(tool: BaseTool) -> set[str]:
    whole, shown = tool.args_schema, tool.tool_call_schema
    if all(isinstance(each, type) and issubclass(each, BaseModel) for each in (whole, shown)):
        return set(whole.model_fields) - set(shown.model_fields)  # type: ignore[union-attr]
    return set()
