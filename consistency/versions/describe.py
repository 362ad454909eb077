"""Describes a graph's fields and its nodes' triggers, so that two deploys can be compared."""

from typing import Any

from langgraph.channels import BaseChannel
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.compiled_graphs import function_of, triggers_of
from consistency.base.langgraph_internals.names import TASKS
from consistency.schemas.annotations import Json, Member, TypeTable, kind_of, members_of, name_of
from consistency.schemas.pure_nodes import is_pure
from consistency.schemas.questions import questions_in
from consistency.versions.chain import chain_of
from consistency.versions.operations import RenameNode


def describe(graph: Graph) -> Json:
    """The graph's `fields`, `nodes` and `subgraphs`, and the `classes` that its fields name."""
    table = TypeTable()
    schema = _describe(graph, table, ())
    return {**schema, "classes": dict(sorted(table.descriptions.items()))}


def state_classes(graph: Graph) -> list[type]:
    """The models, data classes, enums and named tuples that the graph says its state holds."""
    table = TypeTable()
    _describe(graph, table, ())
    # Instances of a state class are stored too: as input, and as the argument of a `Send`.
    for each in _family(graph, ()):
        for schema in _schemas(each):
            table.describe(schema)
    return [each for each in table.classes if kind_of(each) != "typeddict"]


def _describe(graph: Graph, table: TypeTable, parents: tuple[Graph, ...]) -> Json:
    chain = chain_of(graph)
    operations = chain.operations if chain else []
    renames = [[each.old, each.new] for each in operations if isinstance(each, RenameNode)]
    return {
        **({"version": chain.version} if chain else {}),
        # Recorded so that approval rules follow a renamed node even after its migration is deleted.
        **({"renamed_nodes": sorted(renames)} if renames else {}),
        "fields": _fields(graph, table),
        "nodes": {name: _node(graph, name) for name in sorted(graph.nodes)},
        "subgraphs": {
            name: _describe(subgraph, table, (*parents, graph))
            for name, subgraph in _subgraphs(graph, parents).items()
        },
    }


def _node(graph: Graph, name: str) -> Json:
    node = graph.nodes[name]
    function = function_of(node)
    # A gated node is never pure: recovery needs its stored writes to see that the gate is due.
    is_gated = graph.interrupt_after_nodes == "*" or name in graph.interrupt_after_nodes
    notes = {"questions": questions_in(function), "is_pure": is_pure(function) and not is_gated}
    return {"triggers": triggers_of(node)} | {key: note for key, note in notes.items() if note}


def _fields(graph: Graph, table: TypeTable) -> Json:
    # A builder lists only the state's channels, without those that pass control between nodes.
    builder = getattr(graph, "builder", None)
    channels = builder.channels if isinstance(builder, StateGraph) else graph.channels
    declared: dict[str, Member] = {}
    for position, schema in enumerate(_schemas(graph)):
        for name, member in members_of(schema).items():
            # Only the main schema can require a field. The others belong to single nodes.
            declared.setdefault(name, member._replace(required=member.required and position == 0))

    fields = {}
    for name, channel in sorted(channels.items()):
        if isinstance(channel, BaseChannel) and name != TASKS:
            reducer = getattr(channel, "operator", None) or getattr(channel, "reducer", None)
            member = declared.get(name) or Member(channel.ValueType, False, False)
            fields[name] = {
                **table.describe_member(member),
                "channel": type(channel).__name__,
                "reducer": name_of(reducer) if reducer else None,
            }
    return fields


def _schemas(graph: Graph) -> list[Any]:
    """The classes that declare the graph's fields, the main one first."""
    builder = getattr(graph, "builder", None)
    if not isinstance(builder, StateGraph):
        return []
    return [each for each in (builder.state_schema, *builder.schemas) if isinstance(each, type)]


def _subgraphs(graph: Graph, parents: tuple[Graph, ...]) -> dict[str, Graph]:
    """Leaves out remote graphs, which keep their state elsewhere, and recursive calls."""
    return {
        name: subgraph
        for name, subgraph in sorted(graph.get_subgraphs(), key=lambda pair: pair[0])
        if isinstance(subgraph, Pregel) and subgraph not in (*parents, graph)
    }


def _family(graph: Graph, parents: tuple[Graph, ...]) -> list[Graph]:
    children = _subgraphs(graph, parents).values()
    return [graph, *(each for child in children for each in _family(child, (*parents, graph)))]
