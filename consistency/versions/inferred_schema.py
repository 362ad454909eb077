"""Infers the schema of state that was stored without one, by undoing the graph's migrations."""

from collections.abc import Sequence

from langgraph.pregel import Pregel

from consistency.base.graph import Graph, Json
from consistency.base.langgraph_internals.task_ids import renamed_trigger
from consistency.records.graph_schemas import GraphSchema
from consistency.versions.chain import chain_of
from consistency.versions.operations import AddField, Operation, RenameField, RenameNode


def schema_at(version: int, graph: Graph, schema: GraphSchema) -> GraphSchema:
    """Subgraphs with migrations of their own are taken to be at version 1."""
    return GraphSchema.of(schema.graph_id, _undone(schema.description, graph, version, ()))


def _undone(now: Json, graph: Graph, version: int, inherited: Sequence[Operation]) -> Json:
    chain = chain_of(graph)
    # `Chain.since` would raise for a version older than the first migration.
    steps = sorted(chain.steps.items()) if chain else []
    own = [operation for at, operations in steps if at >= version for operation in operations]
    operations = own if chain else inherited

    def node(name: str) -> str:
        for each in reversed(operations):
            name = each.old if isinstance(each, RenameNode) and each.new == name else name
        return name

    fields = dict(now["fields"])
    for each in reversed(operations):
        if isinstance(each, RenameField) and each.new in fields:
            fields[each.old] = fields.pop(each.new)
        elif isinstance(each, AddField):
            fields.pop(each.name, None)
    subgraphs = {
        node(name): _undone(now["subgraphs"][name], subgraph, 1, operations)
        for name, subgraph in graph.get_subgraphs()
        if name in now["subgraphs"] and isinstance(subgraph, Pregel)
    }
    nodes = {
        node(name): described
        | {"triggers": sorted(renamed_trigger(each, node) for each in described["triggers"])}
        for name, described in now["nodes"].items()
    }
    parts = {"fields": fields, "nodes": nodes, "subgraphs": subgraphs}
    return now | parts | ({"version": version} if chain else {})
