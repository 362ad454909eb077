"""What operators do with pending actions: approve, edit, reject, respond and claim."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

from consistency.approvals import updates as action_updates
from consistency.approvals.actions import OpenAction, open_actions, supersede
from consistency.approvals.kind import Edits
from consistency.approvals.models import Verdict
from consistency.approvals.needs import Needs
from consistency.approvals.needs import Operator as Operator
from consistency.approvals.replies import Reply
from consistency.approvals.signals import ActionEvent, announce
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Forbidden, Invalid, NotFound
from consistency.base.values.codec import encode
from consistency.base.values.jsonform import to_json, to_plain
from consistency.effects.declaration import Declaration
from consistency.operations.runs.accept import refuse_during_edit
from consistency.queue import status
from consistency.records.runs.adding import add_run
from consistency.records.runs.models import Priority
from consistency.records.runs.rows import NewRun, run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import thread_by_key
from consistency.unfinished.due import effects_for, note_approval

DECISION = "SELECT verdict, decided_by FROM consistency_decision WHERE action_id = %(action)s"
CLAIMANT = "SELECT claimed_by FROM consistency_pendingaction WHERE id = %(action)s"

# Approve the action as it stands, with no typed answer.
PLAIN_YES: Any = object()


async def approve(
    action_id: int,
    operator: Operator,
    *,
    revision: int = 0,
    comment: str = "",
    answer: Any = PLAIN_YES,
    edits: Edits | None = None,
    refused: Collection[int] = (),
    fits_again: bool = False,
) -> int:
    """Return how many more approvals are needed. The last queues the run that delivers them.

    `revision` is the revision that the operator saw. `edits` holds changed arguments, as JSON
    values, by the number of their proposal. `refused` numbers the calls that must not run.
    `fits_again` says that the deployed code fits the thread, even if the thread is still in
    quarantine. The delivering run then lifts the quarantine.
    """
    effects = await effects_for(action_id)
    async with locked_action(action_id) as action:
        _check_is_as_seen(action, revision)
        kind, standing = action.kind, action.current_answer
        if edits or refused:
            answer = kind.edited(standing, edits or {}, refused, comment)
        answer = standing if answer is PLAIN_YES else answer
        kind.checked(answer, operator.name, comment)
        seen, approved = kind.proposals_in(standing), kind.proposals_in(answer)
        is_edit = encode(answer) != encode(standing) and (approved != seen or not edits)
        answer = answer if is_edit else standing

        before = action.needs_if_edited(answer) if is_edit else action.needs
        _check_may_decide(before, operator)
        await _check_may_approve(action, before, operator)
        if action.is_quarantined and not fits_again:
            raise Conflict(
                "The thread is quarantined, so an approval could not reach the graph. "
                "Deploy code that fits its stored state, or repair that state, and approve then."
            )

        if is_edit:
            await _store_edit(action, answer)
        needs = before.approved_by(operator)
        await action_updates.add_approval(action, revision + is_edit, operator)
        edit = {"after": approved, "answer": answer} if is_edit else {}
        detail = {"saw": seen, **edit, "comment": comment, "still_needs": needs.missing}
        await action.audit(operator.name, "action.approved", **detail)
        if needs.policies:
            await action.store(needs)
        if needs.is_met:
            await deliver_approval(action, needs, answer, effects, comment)
        else:
            await action_updates.set_claimed_by(action.id, "")
            await action.announce_update(needs)
        return needs.missing


async def reject(
    action_id: int, operator: Operator, *, revision: int = 0, comment: str = ""
) -> None:
    """One rejection is enough, however many approvals the action has or needs."""
    async with locked_action(action_id) as action:
        _check_is_as_seen(action, revision)
        _check_may_decide(action.needs, operator)
        await action.audit(operator.name, "action.rejected", saw=action.proposals, comment=comment)
        answer = action.kind.rejection(comment)
        await deliver(Reply.checked(action, Verdict.REJECTED, answer, operator.name, comment))


async def respond(action_id: int, operator: Operator, text: str, *, revision: int = 0) -> None:
    """Send words back to the agent. That approves nothing, so one operator is enough."""
    async with locked_action(action_id) as action:
        _check_is_as_seen(action, revision)
        _check_may_decide(action.needs, operator)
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
        await action_updates.set_claimed_by(action.id, "" if is_release else operator.name)
        event = "action.released" if is_release else "action.claimed"
        await action.audit(operator.name, event, before=holder)
        await announce(ActionEvent.UPDATED, [action.id])


@asynccontextmanager
async def locked_action(action_id: int) -> AsyncIterator[OpenAction]:
    """A transaction in which the action is open. If two decisions race, the second is refused."""
    async with postgres.transaction():
        thread_key = await action_updates.thread_of(action_id)
        if thread_key is None:
            raise NotFound("There is no such action.")
        thread = await thread_by_key(thread_key, lock=True)
        found = await open_actions(thread.id, only=action_id)
        if not found:
            raise Conflict(await _what_became_of(action_id))
        await refuse_during_edit(thread)
        yield found[0]


async def deliver(reply: Reply) -> None:
    """Record the decision together with the run that takes it to the graph."""
    thread = await thread_by_key(reply.action.thread_id)
    asking_run = await run_by_key(reply.action.asked_by_id)
    spec = RunSpec.load(asking_run.work_order).follow_up()
    reply.add_to(spec)
    new_run = NewRun(asking_run.graph_id, spec, payloads.load(asking_run.metadata))
    run = await add_run(thread, new_run, Priority.AHEAD)
    await reply.record(run.id)
    if reply.ends_turn:
        await supersede(thread.id, reply.by, run=run.id)
    await status.advance(thread.id)


async def deliver_approval(
    action: OpenAction, needs: Needs, answer: Any, effects: list[Declaration], comment: str = ""
) -> None:
    reply = Reply.checked(action, Verdict.APPROVED, answer, ", ".join(needs.approvers), comment)
    await note_approval(action.thread_id, action.id, action.kind, reply.answer, effects)
    await deliver(reply)


async def _store_edit(action: OpenAction, answer: Any) -> None:
    # Stored as plain JSON values, which stay readable if the graph's classes change.
    proposals = [*action.edits, *action.proposals, *action.kind.proposals_in(answer)]
    pairs = [[each.name, to_plain(each.args)] for each in proposals]
    latest = {to_json(pair): pair for pair in reversed(pairs)}
    stored = payloads.dump(list(reversed(latest.values())))
    await action_updates.store_edit(action.id, payloads.dump(answer), stored)


def _check_is_as_seen(action: OpenAction, revision: int) -> None:
    if revision == action.revision:
        return
    if action.revision and not action.edited_answer:
        raise Conflict("A migration has changed this action since you opened it.")
    editor = next(iter(action.needs.approvers), "Someone")
    raise Conflict(f"{editor} has edited this action since you opened it.")


def _check_may_decide(needs: Needs, operator: Operator) -> None:
    if not needs.admits(operator):
        groups = " or ".join(needs.named_groups)
        raise Forbidden(f"Only members of {groups} may decide this action.")
    if needs.is_expired:
        raise Conflict("This action has expired.")


async def _check_may_approve(action: OpenAction, needs: Needs, operator: Operator) -> None:
    if not needs.policies:
        return
    if operator.id in RunSpec.load((await run_by_key(action.asked_by_id)).work_order).requesters:
        raise Forbidden("Your own API key asked for this action, so someone else must approve it.")
    if needs.has_approved(operator) and not needs.is_met:
        raise Conflict("You have already approved this action. It needs someone else as well.")


async def _what_became_of(action_id: int) -> str:
    decision = await postgres.fetch_one(DECISION, action=action_id)
    if decision is None:
        return "This action was superseded: its thread has moved on."
    if decision.verdict == Verdict.EXPIRED:
        return "This action has expired."
    return f"{decision.decided_by} has already {decision.verdict} this action."
