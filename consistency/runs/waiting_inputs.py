"""Storing the input of runs that were interrupted by a later one before they got that far.

A conversation then has every message that was accepted, however quickly they came.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

from langgraph.errors import GraphDrained
from langgraph.graph.state import CompiledStateGraph

from consistency.approvals.actions import open_actions
from consistency.checkpoints import upkeep
from consistency.connections import postgres
from consistency.locks.errors import FencedOut
from consistency.locks.fence import HELD
from consistency.runs.claims import Claim
from consistency.runs.execution import Execution, Progress
from consistency.runs.models import RunStatus, Stop
from consistency.runs.order import Order
from consistency.runs.outcome import Outcome, origin_of
from consistency.runs.rows import run_by_key

logger = logging.getLogger(__name__)

WAITING = """
SELECT id, run_id, work_order, metadata, graph_id, stop = 'interrupt' AS is_interrupted
FROM consistency_run WHERE thread_id = %(thread)s AND is_input_waiting AND finished_at IS NOT NULL
ORDER BY id
"""
STORED = f"""
WITH {HELD}
UPDATE consistency_run SET is_input_waiting = false FROM held WHERE id = %(run)s RETURNING id
"""


class InputExecution(Execution):
    """Takes a run as far as its first node."""

    async def _apply(self, done: Progress) -> Outcome:
        # The functional API keeps no input: it only hands it to the entrypoint.
        if not done.has_looped and isinstance(self.graph, CompiledStateGraph):
            self.order.interrupt_before = "*"
            await super()._apply(done)
        return Outcome(status=RunStatus.INTERRUPTED)


async def comes_after_inputs(claim: Claim, order: Order) -> bool:
    """Stored input begins a turn, so it waits on if the run is meant for the turn under way."""
    if order.input is not None:
        return True
    if order.answers or order.passes or order.end_turn is not None or order.edit:
        return False
    has_displaced = (await run_by_key(claim.id)).multitask_strategy == Stop.INTERRUPT
    return has_displaced and not order.earlier_runs and not await open_actions(claim.thread)


async def store_waiting_inputs(
    claim: Claim, execution_of: Callable[[Claim, Order], InputExecution]
) -> None:
    """Each is stored under its own run's id, so a rollback of the present run leaves it."""
    for run in await postgres.fetch(WAITING, thread=claim.thread):
        order = Order.load(run.work_order)
        if run.is_interrupted and order.input is not None and run.graph_id == claim.graph_id:
            own = {"run_id": run.run_id, "metadata": run.metadata}
            # As a second attempt, which looks for what the run has stored already.
            earlier = replace(claim, **own, attempt=2, is_at_rest=False)
            try:
                await execution_of(earlier, replace(order, stream_subgraphs=False)).run()
            except (GraphDrained, postgres.DatabaseDown, FencedOut):
                raise
            except Exception as error:
                logger.warning("The input of run %s raised %s.", run.run_id, origin_of(error))
                await upkeep.delete_runs(claim.hold, [str(run.run_id)])
        if not await claim.hold.fetch(STORED, run=run.id):
            raise FencedOut
