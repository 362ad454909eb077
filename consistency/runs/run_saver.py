"""The checkpointer that a run hands its graph. It carries the effect ledger to the nodes."""

from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from consistency.approvals.grants import PostgresGrants
from consistency.approvals.pauses import PausingSaver
from consistency.effects.ledger import Ledger
from consistency.effects.store import PostgresStore
from consistency.langgraph_private import ERROR
from consistency.runs.claims import Claim


class RunSaver(PausingSaver):
    def __init__(self, claim: Claim, shape: int, own_runs: Collection[str]) -> None:
        super().__init__(claim.thread_id, claim.hold, shape, own_runs)
        store = PostgresStore(claim.hold, claim.client_id, claim.id)
        self.ledger = Ledger(
            store, PostgresGrants(claim.thread), claim.thread, self.raise_if_failed
        )

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = await super().aget_tuple(config)
        self.ledger.places.note_read(config, found.checkpoint if found else None)
        return found

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        self.ledger.check_storable()
        self.ledger.places.stamp(config, checkpoint, metadata)
        stored = await super().aput(config, checkpoint, metadata, new_versions)
        self.ledger.places.note_stored(config, checkpoint)
        return stored

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if self.ledger.failure:
            # Only the error: the rest would finish the task, or hand it to an error handler.
            writes = [(channel, value) for channel, value in writes if channel == ERROR]
        if writes:
            await super().aput_writes(config, writes, task_id, task_path)
