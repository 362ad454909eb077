"""Having a worker edit a thread's state, for the API and the admin."""

import time

from consistency.base import payloads
from consistency.base.errors import Invalid, Unavailable
from consistency.operations.runs.cancel import withdraw_if_waiting
from consistency.queue.follow import until_ended
from consistency.records.runs.rows import NewRun, RunRow
from consistency.records.runs.spec import RunSpec
from portal.deployment import deployments

WAIT_FOR_WORKER = 9.0


async def prepare_edit(graph_id: str, thread_id: str, spec: RunSpec) -> NewRun:
    deployment = deployments()[graph_id]
    await deployment.stamp(thread_id, spec)
    return NewRun(graph_id, spec, strategy="reject", has_policy=deployment.has_policy)


async def wait_for_edit(edit: RunRow) -> None:
    """Wait until a worker has made the edit, and raise if it failed.

    An edit that no worker takes is withdrawn, or it could be made long after its caller gave up.
    """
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
