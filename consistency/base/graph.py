"""A compiled LangGraph graph, and places in it."""

import copy
from typing import Any

from langgraph.pregel import Pregel

Graph = Pregel[Any, Any, Any, Any]


def node_path(ns: str) -> str:
    """A namespace without its task ids and call counters."""
    return "|".join(part.partition(":")[0] for part in ns.split("|") if not part.isdigit())


def without_validation(graph: Graph) -> Graph:
    """A copy that can list its tasks even if their state is not a valid model. Do not run it."""
    lenient = copy.copy(graph)
    lenient.nodes = {name: copy.copy(node) for name, node in graph.nodes.items()}
    for node in lenient.nodes.values():
        node.mapper = None
    return lenient


Json = dict[str, Any]
