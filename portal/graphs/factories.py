"""Turns whatever a project exports into a compiled graph: a graph, a builder or a factory."""

import asyncio
import contextvars
import copy
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, get_args, get_origin, get_type_hints

from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph_sdk.runtime import ServerRuntime
from pydantic import TypeAdapter

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.strict_nodes import make_strict

# The SDK publishes only the union of the two classes that a server must build.
RunRuntime, ReadRuntime = (each.__origin__ for each in get_args(ServerRuntime.__value__))


def compile_graph(value: object) -> Graph:
    """The graph without a checkpointer of its own."""
    if isinstance(value, StateGraph):
        value = value.compile()
    if not isinstance(value, Pregel):
        raise TypeError(f"expected a graph or a StateGraph, and got {type(value).__name__}.")
    graph = copy.copy(value)
    graph.checkpointer = None
    make_strict(graph)
    return graph


class Factory:
    """A function that makes a graph, from a config, a `ServerRuntime`, both or neither."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if inspect.isasyncgenfunction(function):
            function = asynccontextmanager(function)
        elif inspect.isgeneratorfunction(function):
            function = contextmanager(function)
        self.function = function
        self.parameters = _match_parameters(function)
        self.context_type = _context_type(function, self.parameters.get("runtime"))

    @asynccontextmanager
    async def open(
        self, config: RunnableConfig, context: Any, store: BaseStore | None, for_run: bool
    ) -> AsyncIterator[Graph]:
        values = {"config": config, "runtime": self._runtime(context, store, for_run)}
        args, kwargs = [], {}
        for role, parameter in self.parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(values[role])
            else:
                kwargs[parameter.name] = values[role]

        async with AsyncExitStack() as stack:
            if inspect.iscoroutinefunction(self.function):
                made = self.function(*args, **kwargs)
            else:
                made = await asyncio.to_thread(self.function, *args, **kwargs)
            if inspect.isawaitable(made):
                made = await made
            if isinstance(made, AbstractAsyncContextManager):
                made = await stack.enter_async_context(made)
            elif isinstance(made, AbstractContextManager):
                made = await stack.enter_async_context(_in_thread(made))
            yield compile_graph(made)

    def _runtime(self, context: Any, store: BaseStore | None, for_run: bool) -> Any:
        if not for_run:
            return ReadRuntime(access_context="threads.read", store=store)
        if self.context_type and isinstance(context, dict):
            context = TypeAdapter(self.context_type).validate_python(context)
        return RunRuntime(access_context="threads.create_run", store=store, context=context)


def _match_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Which parameter takes the "config", and which the "runtime". Others keep their defaults."""
    roles: dict[str, inspect.Parameter] = {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        # Compared as text, because the types are often imported only for type checkers.
        annotation = str(parameter.annotation)
        required = parameter.default is parameter.empty
        if "ServerRuntime" in annotation or parameter.name == "runtime":
            role = "runtime"
        elif "RunnableConfig" in annotation or parameter.name == "config" or required:
            role = "config"
        else:
            continue
        if role in roles:
            raise TypeError(
                "a factory may take a config and a ServerRuntime, but this one takes "
                f"{inspect.signature(function)}."
            )
        roles[role] = parameter
    return roles


def _context_type(function: Callable[..., Any], runtime: inspect.Parameter | None) -> Any:
    """The `Context` of a parameter annotated `ServerRuntime[Context]`, if there is one."""
    if runtime is None:
        return None
    annotation = runtime.annotation
    if isinstance(annotation, str):
        try:
            annotation = get_type_hints(function)[runtime.name]
        except (NameError, KeyError):
            return None
    return get_args(annotation)[0] if get_origin(annotation) is ServerRuntime else None


@asynccontextmanager
async def _in_thread(manager: AbstractContextManager[Any]) -> AsyncIterator[Any]:
    """Enter and exit `manager` on a thread. The run sees the context variables that it sets."""
    # A variable can be reset only in the context that set it, so enter and exit share one.
    context = contextvars.copy_context()

    async def leave(*error: Any) -> None:
        await asyncio.to_thread(context.run, manager.__exit__, *error)

    async with AsyncExitStack() as stack:
        value = await asyncio.to_thread(context.run, manager.__enter__)
        stack.push_async_exit(leave)
        for variable, setting in context.items():
            stack.callback(variable.reset, variable.set(setting))
        yield value
