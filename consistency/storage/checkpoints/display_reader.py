"""A thread's latest checkpoint, with the tasks that LangGraph's `get_state` would leave out."""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import LastValueAfterFinish
from langgraph.checkpoint.base import CheckpointTuple, get_checkpoint_id

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.names import (
    BRANCH,
    ERROR,
    INTERRUPT,
    NO_WRITES,
    NULL_TASK_ID,
    RESUME,
    TASKS,
)
from consistency.base.langgraph_internals.task_ids import HANDLER
from consistency.storage.checkpoints.reader import CheckpointReader
from consistency.storage.encoding.steps import Step


class DisplayReader(CheckpointReader):
    """For showing a thread, never for running it."""

    graph: Graph | None = None

    async def load_step(self, config: RunnableConfig, step: Step) -> CheckpointTuple:
        saved = await super().load_step(config, step)
        if get_checkpoint_id(config):
            return saved
        return _with_handlers(step, _with_goto(saved, self.graph.channels if self.graph else {}))


def _with_goto(saved: CheckpointTuple, channels: Mapping[str, Any]) -> CheckpointTuple:
    """A client's `goto` is stored beside the checkpoint until the step that it starts is over."""
    checkpoint, others, sends = saved.checkpoint, [], []
    for task, channel, value in saved.pending_writes or ():
        if task != NULL_TASK_ID or not (channel == TASKS or channel.startswith(BRANCH)):
            others.append((task, channel, value))
            continue
        sends += [value] if channel == TASKS else []
        # A deferred node is not due until the others have finished.
        held = (value, False) if isinstance(channels.get(channel), LastValueAfterFinish) else value
        checkpoint["channel_values"][channel] = sends if channel == TASKS else held
        versions = checkpoint["channel_versions"]
        versions[channel] = 1 + max(map(int, versions.values()), default=0)
    return saved._replace(pending_writes=others)


def _with_handlers(step: Step, saved: CheckpointTuple) -> CheckpointTuple:
    """An error handler is not a task of the checkpoint, so its writes go to the failed task."""
    # A client's `Send` reuses the path of the `Send` it replaces, so the later failure counts.
    errors = sorted((w for w in step.writes if w.channel == ERROR), key=lambda w: w.fence)
    failed = {
        handler.task_id: error.task_id
        for handler in step.writes
        for error in errors
        if handler.task_path.startswith(error.task_path + HANDLER) and error.fence <= handler.fence
    }
    writes = []
    for task, channel, value in saved.pending_writes or ():
        if (stand_in := failed.get(task)) and channel not in (ERROR, RESUME):
            is_question = channel == INTERRUPT
            writes.append((stand_in, channel if is_question else NO_WRITES, value))
        elif not (channel == INTERRUPT and task in failed.values()):
            writes.append((task, channel, value))
    return saved._replace(pending_writes=writes)
