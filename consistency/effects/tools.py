"""Wrapping the code inside a LangChain tool.

There the arguments are final: they have been validated, and edited by whoever approved the call.
"""

from collections.abc import Callable, Collection
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, Tool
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
    own = [
        name
        for name in ("_run", "_arun")
        if getattr(type(tool), name) is not getattr(BaseTool, name)
    ]
    methods = {name: wrap(getattr(type(tool), name), hidden) for name in own}
    copy = tool.model_copy()
    copy.__class__ = type(type(tool).__name__, (type(tool),), {"__module__": __name__, **methods})
    return copy


def _hidden_arguments(tool: BaseTool) -> set[str]:
    whole, shown = tool.args_schema, tool.tool_call_schema
    if all(isinstance(each, type) and issubclass(each, BaseModel) for each in (whole, shown)):
        return set(whole.model_fields) - set(shown.model_fields)  # type: ignore[union-attr]
    return set()
