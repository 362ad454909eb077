"""Having a worker edit a thread's state, for the API and the admin."""

import time

from consistency import payloads
from consistency.refusals import Invalid, Unavailable
from consistency.runs.cancel import withdraw_if_waiting
from consistency.runs.follow import until_ended
from consistency.runs.order import Order
from consistency.runs.rows import NewRun, RunRow
from portal.deployment import deployments

WAIT_FOR_WORKER = 9.0


async def prepare_edit(graph_id: str, thread_id: str, order: Order) -> NewRun:
    deployment = deployments()[graph_id]
    await deployment.stamp(thread_id, order)
    return NewRun(graph_id, order, strategy="reject", has_policy=deployment.has_policy)


async def finished_edit(edit: RunRow) -> None:
    """One that no worker takes is withdrawn, or it would be made long after its caller gave up."""
    give_up_at = time.monotonic() + WAIT_FOR_WORKER
    async for ended in until_ended(edit):
        if ended:
            edit = ended
        elif time.monotonic() > give_up_at:
            await withdraw_if_waiting(edit)
    if not (edit.attempt or edit.outcome):
        raise Unavailable(
            "The state was not changed, because no worker took the edit. The graph may be "
            "paused or at its concurrency limit; /ready names any other cause."
        )
    if failure := edit.outcome and payloads.load(edit.outcome)["failure"]:
        raise Invalid(f"The state was not changed. {failure['error']}: {failure['message']}")
