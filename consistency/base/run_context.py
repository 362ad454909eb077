"""How a node reaches the run that it is part of.

A run puts its ledger and its questions into the graph's config. LangGraph hands that config on to
every node, tool and subgraph, also on other threads.
"""

from typing import Any, TypeVar

from langchain_core.runnables.config import var_child_runnable_config

T = TypeVar("T")
# Clients may not send keys that begin with two underscores, and LangGraph never stores them.
KEY = "__interlock_run"


def run_context(*parts: object) -> dict[str, Any]:
    """The entry for a run's `configurable`."""
    return {KEY: {type(part): part for part in parts}}


def from_run(kind: type[T]) -> T | None:
    """None outside a graph that a worker, or `consistency.testing`, is running."""
    config = var_child_runnable_config.get() or {}
    part: T | None = config.get("configurable", {}).get(KEY, {}).get(kind)
    return part
