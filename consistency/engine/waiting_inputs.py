"""Storing the input of a run that a later run interrupted before the input was stored.

A conversation then has every message that was accepted, however quickly the messages came.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

from langgraph.errors import GraphDrained
from langgraph.graph.state import CompiledStateGraph

from consistency.approvals.actions import open_actions
from consistency.base.connections import postgres
from consistency.base.locks.errors import FencedOut
from consistency.engine.execution import Execution, Progress
from consistency.queue.claims import Claim
from consistency.records.runs import updates as run_updates
from consistency.records.runs.models import RunStatus, Stop
from consistency.records.runs.outcome import Outcome, origin_of
from consistency.records.runs.rows import run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.storage.checkpoints import deleting

logger = logging.getLogger(__name__)

WAITING = """
SELECT id, run_id, work_order, metadata, graph_id, stop = 'interrupt' AS is_interrupted
FROM consistency_run WHERE thread_id = %(thread)s AND is_input_waiting AND finished_at IS NOT NULL
ORDER BY id
"""


class InputExecution(Execution):
    """Stores a run's input, and stops before the first node."""

    async def _apply(self, done: Progress) -> Outcome:
        # The functional API keeps no input: it only hands it to the entrypoint.
        if not done.has_looped and isinstance(self.graph, CompiledStateGraph):
            self.spec.interrupt_before = "*"
            await super()._apply(done)
        return Outcome(status=RunStatus.INTERRUPTED)


async def comes_after_inputs(claim: Claim, spec: RunSpec) -> bool:
    """Storing an input begins a new turn, so a run that continues the current turn goes first."""
    if spec.input is not None:
        return True
    if spec.answers or spec.passes or spec.end_turn is not None or spec.edit:
        return False
    has_displaced = (await run_by_key(claim.id)).multitask_strategy == Stop.INTERRUPT
    return has_displaced and not spec.earlier_runs and not await open_actions(claim.thread)


async def store_waiting_inputs(
    claim: Claim, execution_of: Callable[[Claim, RunSpec], InputExecution]
) -> None:
    """Each input is stored under its own run's id, so that rolling back this run keeps it."""
    for run in await postgres.fetch(WAITING, thread=claim.thread):
        spec = RunSpec.load(run.work_order)
        if run.is_interrupted and spec.input is not None and run.graph_id == claim.graph_id:
            own = {"run_id": run.run_id, "metadata": run.metadata}
            own["fence"] = replace(claim.fence, run_id=str(run.run_id))
            # Run it as a second attempt, which first checks what the run has stored already.
            earlier = replace(claim, **own, attempt=2, is_at_rest=False)
            try:
                await execution_of(earlier, replace(spec, stream_subgraphs=False)).run()
            except (GraphDrained, postgres.DatabaseDown, FencedOut):
                raise
            except Exception as error:
                logger.warning("The input of run %s raised %s.", run.run_id, origin_of(error))
                await deleting.delete_runs(claim.fence, [str(run.run_id)])
        if not await run_updates.set_input_stored(claim.fence, run.id):
            raise FencedOut
