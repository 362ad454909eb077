"""A thread's latest checkpoint, with the tasks that LangGraph's `get_state` would leave out."""

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, get_checkpoint_id

from consistency.checkpoints.reader import CheckpointReader
from consistency.checkpoints.steps import Step
from consistency.langgraph_private import (
    BRANCH,
    ERROR,
    INTERRUPT,
    NO_WRITES,
    NULL_TASK_ID,
    RESUME,
    TASKS,
)

# An error handler's path is that of the task which failed, then this.
HANDLER = ", node_error_handler, "


class StandingReader(CheckpointReader):
    """For showing a thread, never for running it."""

    async def load_step(self, config: RunnableConfig, step: Step) -> CheckpointTuple:
        saved = await super().load_step(config, step)
        return saved if get_checkpoint_id(config) else _with_handlers(step, _with_goto(saved))


def _with_goto(saved: CheckpointTuple) -> CheckpointTuple:
    """A client's `goto` is stored beside the checkpoint until the step that it starts is over."""
    checkpoint, others, sends = saved.checkpoint, [], []
    for task, channel, value in saved.pending_writes or ():
        if task != NULL_TASK_ID or not (channel == TASKS or channel.startswith(BRANCH)):
            others.append((task, channel, value))
            continue
        sends += [value] if channel == TASKS else []
        checkpoint["channel_values"][channel] = sends if channel == TASKS else value
        versions = checkpoint["channel_versions"]
        versions[channel] = 1 + max(map(int, versions.values()), default=0)
    return saved._replace(pending_writes=others)


def _with_handlers(step: Step, saved: CheckpointTuple) -> CheckpointTuple:
    """A handler is no task of the checkpoint, so the task that failed stands in for it."""
    by_path = {write.task_path: write.task_id for write in step.writes}
    failed = {
        task: by_path.get(path.partition(HANDLER)[0])
        for path, task in by_path.items()
        if HANDLER in path
    }
    writes = []
    for task, channel, value in saved.pending_writes or ():
        if (stand_in := failed.get(task)) and channel not in (ERROR, RESUME):
            is_question = channel == INTERRUPT
            writes.append((stand_in, channel if is_question else NO_WRITES, value))
        elif not (channel == INTERRUPT and task in failed.values()):
            writes.append((task, channel, value))
    return saved._replace(pending_writes=writes)
