"""Reading and copying the nodes of a compiled graph."""

import copy
from typing import Any

from langgraph.pregel import Pregel

Graph = Pregel[Any, Any, Any, Any]


def runnable_of(node: Any) -> Any:
    """What a compiled node runs: a subgraph, another runnable, or the wrapper of a function."""
    return node.bound


def function_of(node: Any) -> Any:
    """The function that was given to `add_node`. None for a subgraph."""
    return getattr(node.bound, "func", None) or getattr(node.bound, "afunc", None)


def triggers_of(node: Any) -> list[str]:
    """The channels that start a compiled node, in the order in which its task id hashes them."""
    return sorted(node.triggers)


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
        "nodes": {name: {"triggers": triggers_of(node)} for name, node in graph.nodes.items()},
        "subgraphs": {name for name, each in graph.get_subgraphs() if isinstance(each, Pregel)},
    }
