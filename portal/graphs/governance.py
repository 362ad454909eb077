"""Finds the policies and effects in a graph's code, so that they are known before the first run.

The search follows the names that each node's functions mention. It can miss a policy that is
reached in another way. The graph then counts as governed once it first asks under that policy.
"""

import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain_core.runnables import Runnable
from langgraph.pregel import Pregel

from consistency import Policy
from consistency.base.langgraph_internals.compiled_graphs import runnable_of
from consistency.effects.declaration import Declaration
from consistency.effects.records import EffectKind
from consistency.schemas.source import closure_of, is_own

MOST_OBJECTS = 20_000


def uses_policy(graph_or_factory: Any) -> bool:
    return any(
        item is Policy
        or isinstance(item, Policy)
        or getattr(declaration_of(item), "approval", None)
        for item in _reachable(graph_or_factory)
    )


def declared_effects(graph_or_factory: Any) -> list[Declaration]:
    """The effects that act on the outside world, which excludes `llm_node`s."""
    declared = map(declaration_of, _reachable(graph_or_factory))
    return [
        each for each in declared if isinstance(each, Declaration) and each.kind != EffectKind.MODEL
    ]


def declaration_of(function: Any) -> Any:
    """The `Declaration` that an effect's decorator has put on the function, or None."""
    return vars(function).get("declaration") if isinstance(function, FunctionType) else None


def _reachable(graph_or_factory: Any) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    unvisited = [graph_or_factory]
    while unvisited and len(seen) < MOST_OBJECTS:
        item = unvisited.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            yield item
            unvisited += _reached_from(item)


def _reached_from(item: Any) -> list[Any]:
    if isinstance(item, Pregel):
        return list(map(runnable_of, item.nodes.values()))
    if isinstance(item, FunctionType):
        return list(_mentioned_by(item))
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if type(item) in (dict, list, tuple):
        return list(item.values() if isinstance(item, dict) else item)[:200]
    if isinstance(item, ModuleType | str | int | float | None):
        return []
    kind = item if isinstance(item, type) else type(item)
    methods = [each for each in vars(kind).values() if is_own(each)]
    # A library's object matters only if it wraps code, as a tool or a task does.
    wraps_code = isinstance(item, Runnable) or (callable(item) and item is not kind)
    return methods + (list(getattr(item, "__dict__", {}).values()) if methods or wraps_code else [])


def _mentioned_by(function: FunctionType) -> Iterator[Any]:
    yield vars(function).get("__wrapped__")
    if not is_own(function):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from closure_of(function).values()
    names = set(_names_in(function.__code__))
    if "Policy" in names and "Policy" not in function.__globals__:
        yield Policy  # Imported inside the function, or written `consistency.Policy`.
    for value in (function.__globals__.get(name) for name in names):
        yield value
        if isinstance(value, ModuleType):
            yield from (vars(value).get(name) for name in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
