"""What operators do with pending actions: approve, edit, reject, respond and claim."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from consistency import payloads
from consistency.approvals.actions import OpenAction, open_actions, supersede
from consistency.approvals.kind import Edits
from consistency.approvals.listeners import Change, announce
from consistency.approvals.models import Verdict
from consistency.approvals.policy import Policy
from consistency.approvals.replies import Reply
from consistency.connections import postgres
from consistency.refusals import Conflict, Forbidden, Invalid, NotFound
from consistency.runs import status
from consistency.runs.accept import refuse_during_edit
from consistency.runs.models import Priority
from consistency.runs.order import Order
from consistency.runs.rows import NewRun, run_by_key
from consistency.threads.rows import thread_by_key
from consistency.values.codec import encode

THREAD = "SELECT thread_id FROM consistency_pendingaction WHERE id = %(action)s"
DECISION = "SELECT verdict, decided_by FROM consistency_decision WHERE action_id = %(action)s"
APPROVALS = """
SELECT operator_id, operator, groups, age FROM consistency_approval
WHERE action_id = %(action)s AND revision = %(revision)s ORDER BY id
"""
APPROVE = """
INSERT INTO consistency_approval (action_id, revision, operator_id, operator, groups, age)
VALUES (%(action)s, %(revision)s, %(id)s, %(name)s, %(groups)s::text[], %(age)s)
ON CONFLICT DO NOTHING RETURNING id
"""
EDIT = """
UPDATE consistency_pendingaction SET revision = revision + 1, edited_answer = %(answer)s
WHERE id = %(action)s
"""
CLAIM = "UPDATE consistency_pendingaction SET claimed_by = %(by)s WHERE id = %(action)s"
CLAIMANT = "SELECT claimed_by FROM consistency_pendingaction WHERE id = %(action)s"

# Approve the action as it stands, with no typed answer.
PLAIN_YES: Any = object()


@dataclass(frozen=True)
class Operator:
    id: int
    name: str
    groups: Collection[str] = ()


async def approve(
    action_id: int,
    operator: Operator,
    *,
    revision: int = 0,
    comment: str = "",
    answer: Any = PLAIN_YES,
    edits: Edits | None = None,
    refused: Collection[int] = (),
) -> int:
    """Return how many more approvals it needs. With the last, the delivering run is queued.

    `revision` is the one that the operator saw. `edits` holds changed arguments, as JSON values, by
    the number of their proposal; `refused` numbers the calls of a batch that must not run.
    """
    async with locked_action(action_id) as action:
        if revision != action.revision:
            first = await postgres.fetch_one(APPROVALS, action=action.id, revision=action.revision)
            editor = first.operator if first else "Someone"
            raise Conflict(f"{editor} has edited this action since you opened it.")
        kind, standing = action.kind, action.standing_answer
        if edits or refused:
            answer = kind.edited(standing, edits or {}, refused, comment)
        answer = standing if answer is PLAIN_YES else answer
        kind.checked(answer, operator.name, comment)
        policies = action.policies(answer)
        _check_may_decide(action, operator, policies)
        await _check_may_approve(action, operator, policies)

        seen, approved = kind.proposals_in(standing), kind.proposals_in(answer)
        is_edit = encode(answer) != encode(standing) and (approved != seen or not edits)
        if is_edit:
            # The earlier approvals were for something else.
            await postgres.fetch(EDIT, action=action.id, answer=payloads.dump(answer))
        else:
            answer = standing
        place = {"action": action.id, "revision": revision + is_edit}
        who = vars(operator) | {"groups": list(operator.groups), "age": action.age}
        is_new = await postgres.fetch(APPROVE, **place, **who)
        approvals = await postgres.fetch(APPROVALS, **place)
        missing = max((_missing(policy, approvals) for policy in policies), default=0)
        if missing and not is_new:
            raise Conflict("You have already approved this action. It needs someone else as well.")
        edit = {"after": approved, "answer": answer} if is_edit else {}
        await action.audit(
            operator.name, "action.approved", saw=seen, **edit, comment=comment, still_needs=missing
        )
        if missing:
            await postgres.fetch(CLAIM, action=action.id, by="")
            await action.summarise(answer)
            await announce(Change.UPDATED, [action.id])
        else:
            by = ", ".join(approval.operator for approval in approvals)
            await deliver(Reply.checked(action, Verdict.APPROVED, answer, by, comment))
        return missing


async def reject(action_id: int, operator: Operator, *, comment: str = "") -> None:
    """One rejection is enough, however many approvals the action has or needs."""
    async with locked_action(action_id) as action:
        _check_may_decide(action, operator, action.policies())
        await action.audit(operator.name, "action.rejected", saw=action.proposals, comment=comment)
        answer = action.kind.rejection(comment)
        await deliver(Reply.checked(action, Verdict.REJECTED, answer, operator.name, comment))


async def respond(action_id: int, operator: Operator, text: str) -> None:
    """Send words back to the agent. That approves nothing, so one operator is enough."""
    async with locked_action(action_id) as action:
        _check_may_decide(action, operator, action.policies())
        if (answer := action.kind.response(text)) is None:
            raise Invalid("This action takes no reply. Approve or reject it.")
        await action.audit(operator.name, "action.answered", saw=action.proposals, answer=answer)
        await deliver(Reply.checked(action, Verdict.ANSWERED, answer, operator.name, text))


async def claim(action_id: int, operator: Operator, *, is_release: bool = False) -> None:
    """A claim tells colleagues that someone is looking. It keeps no one from deciding."""
    async with locked_action(action_id) as action:
        holder = (await postgres.fetch_one(CLAIMANT, action=action.id)).claimed_by
        if holder not in ("", operator.name) and not is_release:
            raise Conflict(f"{holder} has already claimed this action.")
        await postgres.fetch(CLAIM, action=action.id, by="" if is_release else operator.name)
        event = "action.released" if is_release else "action.claimed"
        await action.audit(operator.name, event, before=holder)
        await announce(Change.UPDATED, [action.id])


@asynccontextmanager
async def locked_action(action_id: int) -> AsyncIterator[OpenAction]:
    """A transaction in which the action is open. Of two that race, the second is told why not."""
    async with postgres.transaction():
        row = await postgres.fetch_one(THREAD, action=action_id)
        if row is None:
            raise NotFound("There is no such action.")
        thread = await thread_by_key(row.thread_id, lock=True)
        found = await open_actions(thread.id, only=action_id)
        if not found:
            raise Conflict(await _what_became_of(action_id))
        await refuse_during_edit(thread)
        yield found[0]


async def deliver(reply: Reply) -> None:
    """Record the decision together with the run that takes it to the graph."""
    thread = await thread_by_key(reply.action.thread_id)
    asking_run = await run_by_key(reply.action.asked_by_id)
    order = Order.load(asking_run.work_order).follow_up()
    reply.add_to(order)
    new_run = NewRun(asking_run.graph_id, order, payloads.load(asking_run.metadata))
    run = await status.add_run(thread, new_run, Priority.AHEAD)
    await reply.record(run.id)
    if reply.ends_turn:
        await supersede(thread.id, reply.by)
    await status.advance(thread.id)


def _check_may_decide(action: OpenAction, operator: Operator, policies: list[Policy]) -> None:
    if policies and not any(policy.admits(operator.groups, action.age) for policy in policies):
        groups = {group for policy in policies for group in policy.groups_at(action.age) or ()}
        raise Forbidden(f"Only members of {' or '.join(sorted(groups))} may decide this action.")


async def _check_may_approve(
    action: OpenAction, operator: Operator, policies: list[Policy]
) -> None:
    if not policies:
        return
    if any(action.age >= (policy.seconds("expires_in") or float("inf")) for policy in policies):
        raise Conflict("This action has expired.")
    if operator.id in Order.load((await run_by_key(action.asked_by_id)).work_order).requesters:
        raise Forbidden("Your own API key asked for this action, so someone else must approve it.")


def _missing(policy: Policy, approvals: list[Any]) -> int:
    given = sum(policy.admits(approval.groups, approval.age) for approval in approvals)
    return max(0, policy.approvals - given)


async def _what_became_of(action_id: int) -> str:
    decision = await postgres.fetch_one(DECISION, action=action_id)
    if decision is None:
        return "This action was superseded: its thread has moved on."
    if decision.verdict == Verdict.EXPIRED:
        return "This action has expired."
    return f"{decision.decided_by} has already {decision.verdict} this action."
