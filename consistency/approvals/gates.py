"""Keeps static gates (`interrupt_before` and `interrupt_after`) shut until someone passes them.

LangGraph passes a static gate whenever the graph continues, even for crash recovery or for another
branch's answer. Here a gate opens only once a pass has been stored on its checkpoint.
"""

from collections.abc import Collection, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.errors import GraphInterrupt

from consistency.base.graph import node_path
from consistency.base.langgraph_internals.names import CONFIG_KEY_RESUMING, NULL_TASK_ID
from consistency.base.langgraph_internals.task_ids import RENAMED, has_tasks
from consistency.records.question import GatePass
from consistency.storage.checkpoints.hooks import SaverHook
from consistency.storage.checkpoints.origins import nodes_before
from consistency.storage.checkpoints.reader import address
from consistency.storage.checkpoints.saver import FencedSaver
from consistency.storage.encoding.steps import Step

# A pass is a pending write by this made-up task, which LangGraph ignores.
PASS = "gate-pass"
# LangGraph checks `interrupt_before` only if a channel has changed since the last pause, and a
# resume marks all the graph's channels as seen. This extra channel always looks changed.
UNSEEN_CHANNEL = "interlock:unseen"


class Gates(SaverHook):
    def __init__(self, saver: FencedSaver, thread_id: str, own_runs: Collection[str]) -> None:
        self.saver, self.thread_id, self.own_runs = saver, thread_id, own_runs
        # Set while the graph runs: each graph's `interrupt_after`, by its path of node names.
        self.gates_after: Mapping[str, Collection[str]] | None = None
        # The namespaces that the running graph has entered.
        self.entered: set[str] = set()
        self._passed_tasks: list[str] = []

    async def after_read(
        self, config: RunnableConfig, step: Step | None, found: CheckpointTuple | None
    ) -> None:
        if step is None or found is None or self.gates_after is None:
            return
        self.entered.add(step.ns)
        if _has_begun(step):
            return
        # With `checkpointer=True`, this checkpoint may be from an earlier call of the subgraph.
        has_own_gate = False
        if step.ns and step.ns in self.gates_after and _is_from_earlier_call(step, config):
            is_resumed = bool(config["configurable"].get(CONFIG_KEY_RESUMING))
            has_own_gate = is_resumed and has_tasks(found.checkpoint["channel_values"])
            if not has_own_gate:
                return
        # A subgraph built inside a node cannot be inspected, so passing that node passes its gate.
        # The metadata has the task ids, which the namespace lacks with `checkpointer=True`.
        callers = config.get("metadata", {}).get("langgraph_checkpoint_ns", step.ns)
        is_inside_pass = any(task_id in callers for task_id in self._passed_tasks)
        if is_inside_pass and not has_own_gate and step.run_id not in self.own_runs:
            await self.saver.aput_writes(found.config, [(PASS, True)], PASS)
        elif await follows_gate(step, self.gates_after.get(node_path(step.ns), ())):
            raise GraphInterrupt
        else:
            found.checkpoint["channel_versions"][UNSEEN_CHANNEL] = 1

    async def before_put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        checkpoint["channel_versions"].pop(UNSEEN_CHANNEL, None)

    async def pass_gate(self, gate: GatePass) -> None:
        self._passed_tasks += gate["task_ids"]
        config = address(self.thread_id, gate["ns"], gate["checkpoint_id"])
        await self.write_fields(config, gate["update"])
        await self.saver.aput_writes(config, [(PASS, True)], PASS)

    async def write_fields(self, config: RunnableConfig, fields: Mapping[str, Any]) -> None:
        """Write as `Command(update=...)` does, without triggering any node."""
        if fields and (found := await self.saver.read_without_hooks(config)):
            earlier = [(c, v) for task, c, v in found.pending_writes or () if task == NULL_TASK_ID]
            await self.saver.aput_writes(found.config, [*earlier, *fields.items()], NULL_TASK_ID)

    async def is_shut_after(self, config: RunnableConfig, gated_nodes: Collection[str]) -> bool:
        step = await self.saver.find_step(config) if gated_nodes else None
        return bool(step and not _has_begun(step) and await follows_gate(step, gated_nodes))


async def follows_gate(step: Step, gated_nodes: Collection[str]) -> bool:
    if not gated_nodes:
        return False
    renamed = step.record.progress.get(RENAMED, {})
    ran = {renamed.get(node, node) for node in await nodes_before(step)}
    return bool(ran if gated_nodes == "*" else ran.intersection(gated_nodes))


def _has_begun(step: Step) -> bool:
    """Whether the checkpoint has a pass, or the writes of a task that started from it."""
    return any(write.task_id != NULL_TASK_ID for write in step.writes)


def _is_from_earlier_call(step: Step, config: RunnableConfig) -> bool:
    return bool(step.record.metadata.get("parents") != config["configurable"].get("checkpoint_map"))
