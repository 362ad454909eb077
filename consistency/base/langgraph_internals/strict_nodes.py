"""Turns what LangGraph drops silently into errors: unknown keys, and edges to unknown nodes."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

from langgraph.constants import END, START
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.types import Command, Send
from pydantic import BaseModel

from consistency.base.langgraph_internals.compiled_graphs import Graph
from consistency.base.langgraph_internals.names import (
    INTERRUPT,
    ROOT,
    ChannelWrite,
    ChannelWriteTupleEntry,
)
from consistency.base.spelling import nearest_hint

# Set for each run, since one compiled graph may be deployed under several names.
ignored_keys: ContextVar[Collection[str]] = ContextVar("ignored_keys", default=())


class UnknownField(ValueError):
    pass


class UnknownNode(ValueError):
    pass


def make_strict(graph: Graph) -> None:
    """Change the graph and its subgraphs in place. A node that fails a check writes nothing."""
    subgraphs = [each for _, each in graph.get_subgraphs(recurse=True)]
    for each in (graph, *subgraphs):
        if isinstance(each, CompiledStateGraph):
            for name in each.nodes:
                _guard(each, name)


@dataclass(frozen=True)
class Guard:
    node: str
    fields: Collection[str] | None
    exempt: Collection[str]
    nodes: Collection[str]

    def __call__(self, result: Any) -> None:
        if isinstance(result, Command):
            if result.graph != Command.PARENT:
                self._check_keys([key for key, _ in result._update_as_tuples()])
                self._check_targets(result.goto)
        elif isinstance(result, Send):
            self._check_targets(result)
        elif isinstance(result, list | tuple):
            for each in result:
                self(each)
        else:
            self._check_keys(list(_keys_of(result)))

    def routing(self, write: Callable[..., Any]) -> Callable[..., Any]:
        def checked(targets: Sequence[str | Send], static: bool = False) -> Any:
            self._check_targets(targets)
            return write(targets, static)

        return checked

    def _check_keys(self, keys: list[Any]) -> None:
        if self.fields is None:
            return
        for key in keys:
            if key not in self.fields and key not in self.exempt and key not in ignored_keys.get():
                raise UnknownField(
                    f"Node {self.node!r} returned the key {key!r}, which is not in the state."
                    f"{nearest_hint(key, self.fields)} To drop it on purpose, list it in the "
                    "graph's ignore_keys option."
                )

    def _check_targets(self, targets: Any) -> None:
        for target in [targets] if isinstance(targets, str | Send) else targets:
            name = target.node if isinstance(target, Send) else target
            if name != END and name not in self.nodes:
                raise UnknownNode(
                    f"Node {self.node!r} goes to {name!r}, which is not a node."
                    f"{nearest_hint(name, self.nodes)}"
                )


def _guard(graph: CompiledStateGraph[Any, Any, Any, Any], name: str) -> None:
    node = graph.nodes[name]
    first = node.writers[0]
    if not isinstance(first, ChannelWrite) or isinstance(
        getattr(first.writes[0], "mapper", None), Guard
    ):
        return
    fields = {*graph.builder.channels, *graph.builder.managed}
    private = {key for each in node.subgraphs if isinstance(each, Pregel) for key in each.channels}
    # The start node's keys are a client's input, which this check does not cover.
    has_keys = name != START and ROOT not in fields
    exempt = private | {INTERRUPT}
    guard = Guard(name, fields if has_keys else None, exempt, graph.nodes.keys() - {START})
    first.writes = cast(Any, (ChannelWriteTupleEntry(mapper=guard), *first.writes))
    for writer in node.writers:
        if "writer" in (options := getattr(writer, "kwargs", {})):
            options["writer"] = guard.routing(options["writer"])
    for cached in ("flat_writers", "node"):
        vars(node).pop(cached, None)


def _keys_of(result: Any) -> Iterator[Any]:
    if isinstance(result, dict):
        yield from result
    elif isinstance(result, BaseModel):
        yield from result.model_fields_set
    elif dataclasses.is_dataclass(result):
        yield from (field.name for field in dataclasses.fields(result))
