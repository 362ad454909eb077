"""A checkpointer in memory."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from consistency.approvals.addressing import AskedQuestions
from consistency.base.langgraph_internals.names import (
    ERROR,
    INTERRUPT,
    DeltaSnapshot,
    TranscriptRef,
)
from consistency.base.langgraph_internals.namespaces import without_task_ids
from consistency.base.langgraph_internals.task_ids import node_of_task
from consistency.base.values.codec import decode, encode
from consistency.effects.ledger import Ledger
from consistency.records.question import Address
from consistency.testing.process import Process


class StrictSerializer:
    """Refuses what a worker would refuse."""

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        if isinstance(value, DeltaSnapshot | TranscriptRef):
            return type(value).__name__, encode(list(value))
        return "value", encode(value)

    def loads_typed(self, stored: tuple[str, bytes]) -> Any:
        kinds: dict[str, Any] = {kind.__name__: kind for kind in (DeltaSnapshot, TranscriptRef)}
        value = decode(stored[1])
        return kinds[stored[0]](*value) if stored[0] in kinds else value


class MemorySaver(InMemorySaver):
    ledger: Ledger
    questions: AskedQuestions

    def __init__(self, process: Process) -> None:
        super().__init__(serde=StrictSerializer())
        self.process = process
        # By the id of each question that has been asked.
        self.addresses: dict[str, Address] = {}

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = super().get_tuple(config)
        self.ledger.places.note_read(config, found.checkpoint if found else None)
        return found

    def put(self, config: RunnableConfig, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        graph = without_task_ids(config["configurable"].get("checkpoint_ns", ""))
        step = f"checkpoint {metadata['step']}{graph and f' of {graph}'}"
        with self.process.lock:
            self.ledger.check_storable()
            self.process.reach(f"before {step}")
            self.ledger.places.stamp(config, checkpoint, metadata)
            stored = super().put(config, checkpoint, metadata, new_versions)
            self.ledger.places.note_stored(config, checkpoint)
            self.process.reach(f"after {step}")
        return stored

    def put_writes(
        self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        if any(channel == ERROR for channel, _ in writes):
            return
        task = node_of_task(task_path) or (task_path and "a task")
        for asked in dict(writes).get(INTERRUPT, ()):
            if address := self.questions.address_of(asked):
                self.addresses[asked.id] = address
        with self.process.lock:
            self.ledger.check_storable()
            self.process.reach(f"before the writes of {task}")
            super().put_writes(config, writes, task_id, task_path)
