"""An operator's decision on a pending action."""

from typing import Any

from consistency import payloads
from consistency.approvals.actions import open_actions, supersede_all
from consistency.approvals.decisions import Reply
from consistency.approvals.kinds import kind_of
from consistency.approvals.models import Verdict
from consistency.connections import postgres
from consistency.refusals import Conflict, NotFound
from consistency.runs import status
from consistency.runs.accept import refuse_during_edit
from consistency.runs.models import Priority
from consistency.runs.order import Order
from consistency.runs.rows import NewRun, run_by_key
from consistency.threads.rows import thread_by_key

THREAD = "SELECT thread_id FROM consistency_pendingaction WHERE id = %(action)s"
DECISION = "SELECT verdict, decided_by FROM consistency_decision WHERE action_id = %(action)s"

# Approve with what the kind of pause takes for a yes.
PLAIN_YES: Any = object()


async def decide(
    action_id: int, *, approve: bool, by: str, comment: str = "", answer: Any = PLAIN_YES
) -> None:
    """Record the decision and queue the run that delivers it. Of two that race, one is refused."""
    async with postgres.transaction():
        row = await postgres.fetch_one(THREAD, action=action_id)
        if row is None:
            raise NotFound("There is no such action.")
        thread = await thread_by_key(row.thread_id, lock=True)
        action = next(
            (each for each in await open_actions(thread.id) if each.id == action_id), None
        )
        if action is None:
            raise Conflict(await _what_became_of(action_id))
        await refuse_during_edit(thread)

        kind = kind_of(action.question)
        if not approve:
            answer = kind.rejection(comment)
        elif answer is PLAIN_YES:
            answer = kind.approval()
        verdict = Verdict.APPROVED if approve else Verdict.REJECTED
        reply = Reply.checked(action, verdict, answer, by, comment)

        asking_run = await run_by_key(action.asked_by)
        order = Order.load(asking_run.work_order).follow_up()
        reply.add_to(order)
        new_run = NewRun(asking_run.graph_id, order, payloads.load(asking_run.metadata))
        run = await status.add_run(thread, new_run, Priority.AHEAD)
        await reply.record(run.id)
        if reply.ends_turn:
            await supersede_all(thread.id)
        await status.advance(thread.id)


async def _what_became_of(action_id: int) -> str:
    if decision := await postgres.fetch_one(DECISION, action=action_id):
        return f"{decision.decided_by} has already {decision.verdict} this action."
    return "This action was superseded: its thread has moved on."
