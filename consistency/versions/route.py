"""The operations that take one graph's state from a stored schema to the deployed one."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph.channels import BaseChannel
from langgraph.pregel import Pregel
from langgraph.types import Command, Send

from consistency.base.graph import Graph, Json
from consistency.base.langgraph_internals.namespaces import node_names
from consistency.records.graph_schemas import GraphSchema
from consistency.records.question import Crossed
from consistency.schemas.errors import MigrationFailed
from consistency.versions.chain import UNVERSIONED, VERSION_FIELD, chain_of
from consistency.versions.operations import (
    AddField,
    AskAgain,
    ConvertField,
    Operation,
    Reducers,
    RemoveField,
    RenameField,
    RenameNode,
    State,
    WholeState,
)


@dataclass(frozen=True)
class Route:
    # The deployed graph or subgraph, with its stored (`old`) and deployed (`new`) descriptions.
    # All three are empty for a subgraph that a node compiles while it runs.
    graph: Graph | None
    old: Json
    new: Json
    old_classes: Json
    new_classes: Json
    versions: tuple[int, int]
    operations: Sequence[tuple[int, Operation]] = ()
    # The nodes around the subgraph, outermost first, by their current names.
    path: tuple[str, ...] = ()
    # A subgraph with no migrations of its own follows those of the graph around it.
    is_inherited: bool = False

    @property
    def migrates(self) -> bool:
        return self.versions[0] < self.versions[1]

    @property
    def has_function(self) -> bool:
        return any(isinstance(each, WholeState) for _, each in self.operations)

    @property
    def crossing(self) -> Crossed | None:
        """The mark for an answer that was given before these migrations."""
        if any(isinstance(each, ConvertField | WholeState) for _, each in self.operations):
            return "conversion"
        return "migration" if self.migrates else None

    def field(self, name: str, start: int = 0) -> str | None:
        for _, operation in self.operations[start:]:
            after = operation.field_after(name)
            if after is None:
                return None
            name = after
        return name

    def node(self, name: str, start: int = 0) -> str:
        for _, operation in self.operations[start:]:
            name = operation.node_after(name)
        return name

    def converts(self, field: str) -> bool:
        """`field` is the current name."""
        return any(
            isinstance(each, ConvertField) and self.field(each.name, at) == field
            for at, (_, each) in enumerate(self.operations)
        )

    def adds(self, field: str) -> bool:
        return any(
            isinstance(each, AddField) and self.field(each.name, at) == field
            for at, (_, each) in enumerate(self.operations)
        )

    def asks_again(self, node: str) -> bool:
        return any(
            isinstance(each, AskAgain) and self.node(each.node, at) == node
            for at, (_, each) in enumerate(self.operations)
        )

    def whole(self, state: State) -> State:
        for version, operation in self.operations:
            with _named_in_errors(version, operation):
                state = operation.whole(state)
        return self.stamped(state, always=True)

    def view(self, values: State, base: State) -> State:
        for version, operation in self.operations:
            with _named_in_errors(version, operation):
                values = operation.view(values, base)
                base = operation.whole(base) if base and self.has_function else {}
        return self.stamped(values)

    def write(self, write: State, base: State | None) -> State:
        reducing = [name for name, field in self.old.get("fields", {}).items() if field["reducer"]]
        for at, (version, operation) in enumerate(self.operations):
            with _named_in_errors(version, operation):
                write = operation.write(write, base, self.reducers(reducing, at))
                base = operation.whole(base) if base else base
            reducing = [after for name in reducing if (after := operation.field_after(name))]
        return self.stamped(write)

    def reducers(self, fields: Sequence[str], start: int) -> Reducers:
        """The reducers of `fields`, which are named as they were before operation `start`."""
        channels = self.graph.channels if self.graph else {}
        found = {name: channels.get(self.field(name, start) or "") for name in fields}
        return {
            name: functools.partial(_reduce, channel) if isinstance(channel, BaseChannel) else None
            for name, channel in found.items()
        }

    def update(self, result: Any, base: State | None) -> Any:
        """Migrate a node's result, or an update that a client sent."""
        if isinstance(result, Command):
            update, goto = self.update(result.update, base), self.goto(result.goto, base)
            return dataclasses.replace(result, update=update, goto=goto)
        if isinstance(result, list | tuple) and result:
            if all(isinstance(each, list | tuple) and len(each) == 2 for each in result):
                return [pair for k, v in result for pair in self.write({k: v}, base).items()]
            return [self.update(each, base) for each in result]
        return self.write(dict(result), base) if isinstance(result, Mapping) else result

    def goto(self, target: Any, base: State | None) -> Any:
        if isinstance(target, Send):
            sent = copy.copy(target)
            sent.node = self.node(target.node)
            if isinstance(target.arg, dict):
                sent.arg = self.view(target.arg, base or {})
            return sent
        if isinstance(target, str):
            return self.node(target)
        return [self.goto(each, base) for each in target]

    def stamped(self, state: State, *, always: bool = False) -> State:
        if VERSION_FIELD in self.new.get("fields", ()) and (always or VERSION_FIELD in state):
            return state | {VERSION_FIELD: self.versions[1]}
        return state


def root_route(graph: Graph, old: GraphSchema, new: GraphSchema) -> Route:
    return _with_own_chain(_unmigrated_root(graph, old, new))


def subgraph_route(outer: Route, old_node: str) -> Route:
    route = _descend(outer, old_node)
    if route.graph and ("version" in route.new or "version" in route.old):
        return _with_own_chain(route)
    kept = [each for at, each in enumerate(outer.operations) if not _opts_out(route.new, outer, at)]
    return dataclasses.replace(route, operations=kept)


def route_at(graph: Graph, old: GraphSchema, new: GraphSchema, ns: str) -> Route:
    return functools.reduce(subgraph_route, node_names(ns), root_route(graph, old, new))


def route_to_node(root: Route, path: str) -> tuple[Route, list[str]]:
    """Given a node's current path, return the route of its graph and the node's old path."""
    route, names = root, list[str]()
    for node in path.split("|"):
        route = subgraph_route(route, names[-1]) if names else route
        olds = (old for old in route.old.get("nodes", ()) if route.node(old) == node)
        names.append(next(olds, node))
    return route, names


def unmigrated_route(graph: Graph, old: GraphSchema, new: GraphSchema, ns: str) -> Route:
    return functools.reduce(_descend, node_names(ns), _unmigrated_root(graph, old, new))


def _unmigrated_root(graph: Graph, old: GraphSchema, new: GraphSchema) -> Route:
    was, now = old.description, new.description
    return Route(graph, was, now, was["classes"], now["classes"], (old.version, old.version))


def _descend(outer: Route, old_node: str) -> Route:
    node = outer.node(old_node)
    new = outer.new.get("subgraphs", {}).get(node, {})
    graph = dict(outer.graph.get_subgraphs()).get(node) if outer.graph and new else None
    return dataclasses.replace(
        outer,
        graph=graph if isinstance(graph, Pregel) else None,
        old=outer.old.get("subgraphs", {}).get(old_node, {}),
        new=new,
        path=(*outer.path, node),
        is_inherited=True,
    )


def _with_own_chain(route: Route) -> Route:
    chain = (route.graph and chain_of(route.graph)) or UNVERSIONED
    stored = route.old.get("version", 1)
    return dataclasses.replace(
        route, operations=chain.since(stored), versions=(stored, chain.version), is_inherited=False
    )


def _opts_out(subgraph: Json, outer: Route, at: int) -> bool:
    """Whether the subgraph still has the field or node that this operation renames or removes."""
    fields, nodes = subgraph.get("fields", {}), subgraph.get("nodes", {})
    match outer.operations[at][1]:
        case RenameField(old):
            return old in fields and outer.field(old, at) not in fields
        case RemoveField(name):
            return name in fields
        case RenameNode(old):
            return old in nodes and outer.node(old, at) not in nodes
    return False


def _reduce(spec: BaseChannel[Any, Any, Any], held: Any, write: Any) -> Any:
    channel = spec.from_checkpoint(copy.deepcopy(held))
    channel.update([write])
    return channel.get()


@contextlib.contextmanager
def _named_in_errors(version: int, operation: Operation) -> Iterator[None]:
    where = f"The migration from version {version} to {version + 1} failed in {operation!r}"
    try:
        yield
    except MigrationFailed as error:
        raise MigrationFailed(f"{where}: {error}") from error.__cause__
    except Exception as error:
        # The error's own text may quote stored values. Operators find it in the traceback.
        missing = f" for {error}" if isinstance(error, KeyError) else ""
        raise MigrationFailed(f"{where}: it raised {type(error).__name__}{missing}.") from error
