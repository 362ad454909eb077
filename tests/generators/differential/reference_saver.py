"""LangGraph's in-memory saver, with the handles that `differences.py` needs."""

import contextlib

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.graph import START

from consistency.base.langgraph_internals.names import (
    BRANCH,
    CONFIG_KEY_RESUMING,
    ERROR,
    ERROR_SOURCE_NODE,
    MISSING,
    NO_WRITES,
    NULL_TASK_ID,
    RESUME,
    TASKS,
)


class ReferenceSaver(InMemorySaver):
    # A subgraph that starts from one of these checkpoints pauses again at once.
    shut = frozenset()
    has_run_nodes = False
    _shown_for = None

    @contextlib.contextmanager
    def showing(self, graph):
        """Meanwhile, a checkpoint is read as the graph's next run would take it."""
        self._shown_for = graph
        try:
            yield
        finally:
            self._shown_for = None

    async def aget_tuple(self, config):
        found = await super().aget_tuple(config)
        is_resumed = config["configurable"].get(CONFIG_KEY_RESUMING)
        if found and is_resumed and found.checkpoint["id"] in self.shut:
            raise GraphInterrupt
        if found and self._shown_for:
            self._apply_goto(found)
            found.pending_writes.extend((task, NO_WRITES, None) for task in self._handled(found))
        return found

    async def aput_writes(self, config, writes, task_id, task_path=""):
        """A node whose router fails has failed. LangGraph would take it for finished."""
        if any(channel == ERROR for channel, _ in writes):
            writes = [each for each in writes if each[0] in (ERROR, ERROR_SOURCE_NODE, RESUME)]
        self.has_run_nodes |= bool(task_path) and not task_path.endswith(START)
        await super().aput_writes(config, writes, task_id, task_path)

    def forget_goto(self, config):
        """Return the commands' other writes."""
        writes = self._writes_at(config)
        kept = [each for each in writes.values() if each[0] == NULL_TASK_ID and not _is_goto(each)]
        for key in [key for key in writes if key[0] == NULL_TASK_ID]:
            del writes[key]
        writes.update({(NULL_TASK_ID, idx): each for idx, each in enumerate(kept)})
        return [(channel, self.serde.loads_typed(value)) for _, channel, value, _ in kept]

    def _apply_goto(self, found):
        gotos = list(filter(_is_goto, found.pending_writes))
        found.pending_writes[:] = [each for each in found.pending_writes if not _is_goto(each)]
        values, versions = found.checkpoint["channel_values"], found.checkpoint["channel_versions"]
        for name in {name for _, name, _ in gotos}:
            channel = self._shown_for.channels[name].from_checkpoint(values.get(name, MISSING))
            channel.update([value for _, to, value in gotos if to == name])
            values[name] = channel.checkpoint()
            versions[name] = self.get_next_version(max(versions.values(), default=None), None)

    def _handled(self, found):
        """The failed tasks whose handlers have finished, as every generated one does by logging."""
        writes = self._writes_at(found.config).values()
        logged = [path for _, channel, _, path in writes if channel == "log"]
        return [
            task
            for task, channel, _, path in writes
            if channel == ERROR and any(each.startswith(f"{path}, node_error") for each in logged)
        ]

    def _writes_at(self, config):
        place = config["configurable"]
        return self.writes[place["thread_id"], place["checkpoint_ns"], place["checkpoint_id"]]


def _is_goto(write):
    task, channel, *_ = write
    return task == NULL_TASK_ID and (channel == TASKS or channel.startswith(BRANCH))
