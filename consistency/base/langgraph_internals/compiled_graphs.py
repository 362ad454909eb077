"""Reading and copying the nodes of a compiled graph."""

import copy
from typing import Any

from langgraph.pregel import Pregel

Graph = Pregel[Any, Any, Any, Any]


def without_validation(graph: Graph) -> Graph:
    """A copy that can list its tasks even if their state is not a valid model. Do not run it."""
    lenient = copy.copy(graph)
    lenient.nodes = {name: copy.copy(node) for name, node in graph.nodes.items()}
    for node in lenient.nodes.values():
        node.mapper = None
    return lenient


def outline_of(graph: Graph) -> dict[str, Any]:
    """The part of a graph's schema that is needed to work out its tasks."""
    return {
        "nodes": {name: {"triggers": sorted(node.triggers)} for name, node in graph.nodes.items()},
        "subgraphs": {name for name, each in graph.get_subgraphs() if isinstance(each, Pregel)},
    }
