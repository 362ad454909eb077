"""Failures whose result does not depend on timing.

A node that fails cancels those beside it, so what they leave behind is a race. Here the node first
waits until all the others have finished or paused.
"""

import asyncio
from collections import Counter

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp

HANDLER = "__error_handler__"
NO_FAILURE = (GraphBubbleUp, asyncio.CancelledError)
# Turns of the event loop, ample for a task to start, or to hand in its writes once it has ended.
QUIET_TURNS = 30


class Outage(Exception):
    pass


class Hiccup(Exception):
    """The node's retry policy covers it."""


class RunningTasks(BaseCallbackHandler):
    run_inline = True

    def __init__(self, nodes_with_handlers):
        self.nodes_with_handlers = nodes_with_handlers
        self._reset()

    async def until_alone(self):
        """Wait until every task is about to fail too, or is a subgraph around one that is."""
        chain, own = get_config()["callbacks"].parent_run_id, []
        while chain:
            own.append(chain)
            chain = self.parents[chain]
        self.failing.update(own)
        try:
            # Shared, so that they fail in the same turn of the loop and none cancels another.
            if self.quiet is None or self.quiet.done():
                self.quiet = asyncio.create_task(self._until_quiet())
            await asyncio.shield(self.quiet)
        finally:
            self.failing.subtract(own)

    async def _until_quiet(self):
        turns = 0
        while turns < QUIET_TURNS:
            is_quiet = not self.due and self.running.keys() <= set(+self.failing)
            turns = turns + 1 if is_quiet else 0
            await asyncio.sleep(0 if is_quiet else 0.003)

    def on_chain_start(self, serialized, inputs, *, run_id, parent_run_id, tags, metadata, **_):
        if parent_run_id is None:
            self._reset()
        self.parents[run_id] = parent_run_id
        if any(tag.startswith("graph:step:") for tag in tags):
            node = self.running[run_id] = metadata["langgraph_node"]
            if node in self.due:
                self.due.remove(node)

    def on_chain_end(self, outputs, *, run_id, **_):
        self.running.pop(run_id, None)

    def on_chain_error(self, error, *, run_id, **_):
        node = self.running.pop(run_id, None)
        if node and isinstance(error, Hiccup):
            self.due.append(node)
        elif node in self.nodes_with_handlers and not isinstance(error, NO_FAILURE):
            self.due.append(HANDLER + node)

    def _reset(self):
        self.parents, self.running, self.failing = {}, {}, Counter()
        self.quiet = None
        # Retries and error handlers that are about to start.
        self.due = []
