"""The checkpointer hook that keeps a run's effect ledger in sync with its checkpoints."""

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
)

from consistency.approvals.grants import PostgresGrants
from consistency.base.graph import Graph
from consistency.base.langgraph_internals.names import ERROR, ERROR_SOURCE_NODE, RESUME
from consistency.base.langgraph_internals.task_ids import runs_a_node
from consistency.effects.ledger import Ledger
from consistency.effects.store import PostgresStore
from consistency.engine.going_back import GoingBack
from consistency.engine.origin import RunOrigin
from consistency.queue.claims import Claim
from consistency.records.graph_schemas import GraphSchema
from consistency.storage.checkpoints.hooks import SaverHook, Writes
from consistency.storage.checkpoints.reader import locate
from consistency.storage.checkpoints.saver import FencedSaver
from consistency.storage.encoding.steps import Step
from consistency.versions.earlier_effects import PostgresEarlierVersions


class LedgerHook(SaverHook):
    def __init__(self, saver: FencedSaver, claim: Claim, graph: Graph, schema: GraphSchema) -> None:
        client, thread = claim.principal.client, claim.thread
        store = PostgresStore(claim.fence, client, claim.id, schema.id, RunOrigin(claim))
        self.ledger = Ledger(store, PostgresGrants(thread), thread, saver.raise_if_failed)
        self.ledger.earlier_versions = PostgresEarlierVersions(graph, schema, client, thread)
        self.going_back = GoingBack(claim, self.ledger.places)
        self.has_run_nodes = False

    async def after_read(
        self, config: RunnableConfig, step: Step | None, found: CheckpointTuple | None
    ) -> None:
        self.ledger.places.note_read(config, found.checkpoint if found else None)
        if not get_checkpoint_id(config):
            await self.going_back.note_read(locate(config)[1], found)

    async def before_put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        self.ledger.check_storable()
        if metadata.get("source") == "update":
            await self.going_back.note_edit(locate(config)[1], checkpoint)
        self.ledger.places.stamp(config, checkpoint, metadata)

    def after_put(self, config: RunnableConfig, checkpoint: Checkpoint) -> None:
        self.ledger.places.note_stored(config, checkpoint)

    def before_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str
    ) -> Writes:
        self.has_run_nodes |= runs_a_node(task_path)
        if self.ledger.failure:
            # Store only the error. Other writes would finish the task, or start an error handler.
            writes = [(channel, value) for channel, value in writes if channel == ERROR]
        elif any(channel == ERROR for channel, _ in writes):
            # A conditional edge can fail after its node has written. If those writes were stored, a
            # retry would treat the task as finished, and end the run with no next node.
            writes = [each for each in writes if each[0] in (ERROR, ERROR_SOURCE_NODE, RESUME)]
        return writes
