"""Recording which questions a client has been sent, just before a result or events go out.

`approvals.bare_answers` checks an answer that names no question against this record.
"""

import functools
import re
from collections.abc import Iterable

from langgraph.pregel import Pregel

from consistency.approvals.bare_answers import note_sent_after
from consistency.queue.follow import Event
from consistency.records.runs.rows import RunRow
from consistency.records.runs.spec import RunSpec
from portal.deployment import Deployment, deployments

# Events pass through as bytes, and decoding each would cost more than sending it.
LISTS_QUESTIONS = re.compile(rb'interrupt(?:s|__)":\[\{')
INTERRUPT_ID = re.compile(rb'"id":"([0-9a-f]{32})"')


class SentQuestions:
    """The questions of one response. A turn's first question needs no record, and no statement."""

    def __init__(self, run: RunRow, spec: RunSpec) -> None:
        self.run, self.spec = run, spec
        self._seen: set[str] = set()

    async def note(self, interrupts: Iterable[str], *, gates: bool = False) -> None:
        self._seen.update(interrupts := list(interrupts))
        if len(self._seen) > 1 or not self.spec.begins_turn:
            await note_sent_after(self.run, interrupts, gates=gates)

    async def note_events(self, events: list[Event], *, ends_run: bool = False) -> None:
        """No event announces a static gate, so the end of the run's stream counts as sending it."""
        found = [
            each.decode()
            for event in events
            if (start := LISTS_QUESTIONS.search(event.data))
            for each in INTERRUPT_ID.findall(event.data, start.end())
        ]
        if found or ends_run:
            await self.note(found, gates=ends_run and self._may_meet_gate())

    def _may_meet_gate(self) -> bool:
        spec, deployment = self.spec, deployments().get(self.run.graph_id)
        is_gated = spec.interrupt_before or spec.interrupt_after or spec.passes
        return bool(is_gated) or deployment is None or _has_gates(deployment)


@functools.cache
def _has_gates(deployment: Deployment) -> bool:
    graph = deployment.deployed.source
    if not isinstance(graph, Pregel):
        return True  # A factory's graph may have gates.
    family = [graph, *(each for _, each in graph.get_subgraphs(recurse=True))]
    return any(
        isinstance(each, Pregel) and (each.interrupt_before_nodes or each.interrupt_after_nodes)
        for each in family
    )
