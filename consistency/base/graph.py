"""Compiled graphs and their subgraphs."""

from typing import Any

from consistency.base.langgraph_internals.compiled_graphs import Graph, without_validation
from consistency.base.langgraph_internals.namespaces import node_names, node_path

__all__ = ["Graph", "Json", "description_at", "node_path", "without_validation"]

Json = dict[str, Any]


def description_at(description: Json, ns: str) -> Json:
    """The part of a graph's schema that describes the subgraph at `ns`. Empty if none does."""
    for node in node_names(ns):
        description = description.get("subgraphs", {}).get(node, {})
    return description
