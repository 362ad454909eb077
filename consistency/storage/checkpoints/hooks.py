"""How a run adds gates, questions, effects and pure nodes to the plain checkpointer."""

from collections.abc import Sequence
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple

from consistency.storage.checkpoints.commit import Commit
from consistency.storage.encoding.steps import Step

Writes = Sequence[tuple[str, Any]]


class SaverHook:
    """`FencedSaver` calls its hooks in order. A hook overrides the methods that it needs."""

    async def after_read(
        self, config: RunnableConfig, step: Step | None, found: CheckpointTuple | None
    ) -> None: ...

    async def before_put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None: ...

    def after_put(self, config: RunnableConfig, checkpoint: Checkpoint) -> None: ...

    def before_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str
    ) -> Writes:
        """Return the writes to store."""
        return writes


class CommitBuffer(Protocol):
    """Stands between the saver and Postgres, and may hold commits back or drop them."""

    async def add(self, commit: Commit) -> None: ...

    async def flush(self) -> None: ...
