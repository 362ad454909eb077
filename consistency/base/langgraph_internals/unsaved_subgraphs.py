"""Lets a subgraph compiled with `checkpointer=False` run under `durability="sync"`.

The subgraph inherits that setting, so after each step LangGraph waits on a future for a checkpoint
that it never began to store. This patch adds a finished future as the class's default. A graph with
a checkpointer sets its own future.
"""

from collections.abc import Generator
from typing import Any

from consistency.base.langgraph_internals.names import PregelLoop


class NothingToStore:
    def result(self) -> None:
        return None

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


def allow_unsaved_subgraphs() -> None:
    PregelLoop._put_checkpoint_fut = NothingToStore()  # type: ignore[assignment]
