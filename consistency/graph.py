"""A compiled LangGraph graph, and places in it."""

from typing import Any

from langgraph.pregel import Pregel

Graph = Pregel[Any, Any, Any, Any]


def node_path(ns: str) -> str:
    """A namespace without its task ids and call counters."""
    return "|".join(part.partition(":")[0] for part in ns.split("|") if not part.isdigit())
