"""Accepting a client's run. It is in Postgres before the client hears yes."""

import uuid
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from consistency.approvals import guards
from consistency.approvals.actions import OpenAction, open_actions, supersede
from consistency.approvals.bare_answers import refuse_if_unsent
from consistency.approvals.models import Verdict
from consistency.approvals.replies import Reply, replies_to
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Forbidden, Stale
from consistency.effects.unsettled import refuse_if_unsettled
from consistency.operations.runs.forks import audit_going_back, place_run
from consistency.queue import status
from consistency.records.principal import Principal, Scope
from consistency.records.runs import updates as run_updates
from consistency.records.runs.adding import add_run, add_run_if_alone
from consistency.records.runs.models import Priority, Stop
from consistency.records.runs.rows import NewRun, RunRow, Start, run_by_key, run_if_exists
from consistency.records.runs.spec import Edit, RunSpec
from consistency.records.threads.models import ThreadStatus
from consistency.records.threads.request_keys import RequestKey
from consistency.records.threads.rows import ThreadRow, create_thread, find_thread
from consistency.state.thread_state import revision_of
from consistency.storage.archives.restoring import restore

OPEN_RUNS = """
SELECT id FROM consistency_run WHERE thread_id = %(thread)s AND finished_at IS NULL AND NOT is_edit
ORDER BY id LIMIT %(limit)s
"""
IS_EDIT = "SELECT FROM consistency_run WHERE id = %(run)s AND is_edit"

# None cannot mean "no answer", because a client may answer with None.
NO_RESUME: Any = object()


async def accept_run(
    principal: Principal,
    thread_id: str,
    new: NewRun,
    *,
    resume: Any = NO_RESUME,
    may_create_thread: bool = False,
    if_match: list[str] | None = None,
    key: RequestKey | None = None,
    graphs_with_policy: Collection[str] = (),
) -> RunRow:
    new.spec.requesters = [principal.operator] if principal.operator else []
    request_id = uuid.uuid5(uuid.NAMESPACE_OID, key.key) if key else new.request_id
    new = replace(new, request_id=request_id, api_key=principal.key)
    is_plain_input = new.spec.input is not None and not new.goes_round_edges and not new.start
    is_simple = is_plain_input and if_match is None and key is None
    if is_simple and (run := await add_run_if_alone(principal, thread_id, new)):
        await status.run_ready.send(new.graph_id)
        return run
    async with postgres.transaction():
        if key and (earlier := await key.earlier_use()):
            return await run_by_key(earlier.run_id)
        if may_create_thread:
            await create_thread(principal.client, thread_id, {}, exist_ok=True)
        thread = await find_thread(principal, thread_id, lock=True)
        if thread.archive:
            await restore(thread.id)
        await refuse_if_unsettled(thread.id)
        if if_match is not None:
            await _check_unchanged(thread, if_match)

        await guards.refuse_steering(new)
        await guards.refuse_sharing(thread, new, graphs_with_policy)
        if new.start:
            await place_run(thread, new, new.start, is_answer=resume is not NO_RESUME)

        actions = await open_actions(thread.id)
        replies = await _replies(principal, thread, actions, new, resume)
        guards.refuse_governed(thread, actions, new, replies)
        for reply in replies:
            # With `If-Match`, the answer is for this very state: a repeat would have failed.
            if if_match is None and (reply.is_bare or resume is NO_RESUME):
                await refuse_if_unsent(thread, reply)
        if new.spec.input is None:
            await guards.join_turn(thread, new, is_answer=bool(replies))
        for reply in replies:
            reply.add_to(new.spec)
        is_paused = thread.status == ThreadStatus.INTERRUPTED
        goes_ahead = bool(replies) or (is_paused and new.spec.input is None)
        if if_match is not None and not goes_ahead and new.strategy == "enqueue":
            await _check_first_in_line(thread)
        has_made_way = await _apply_strategy(thread, new.strategy, goes_ahead)

        priority = Priority.AHEAD if goes_ahead else Priority.QUEUED
        run = await add_run(thread, new, priority)
        for reply in replies:
            await reply.record(run.id)
            await reply.action.audit(
                principal.name, "action.answered", saw=reply.action.proposals, answer=reply.answer
            )
        await audit_going_back(principal.name, run, new.spec)
        # An edit closes the open questions later, once the edit has succeeded.
        is_forking_run = bool(new.spec.fork) and not new.spec.edit
        changes_state = new.spec.input is not None or new.spec.steers or is_forking_run
        ends_turn = any(reply.ends_turn for reply in replies)
        if ends_turn or (changes_state and (is_paused or has_made_way or replies)):
            await supersede(thread.id, principal.name, run=run.id)
        await status.advance(thread.id)
        if key:
            await key.record(thread.id, run.id)
        return run


async def fork_thread(
    principal: Principal,
    thread: ThreadRow,
    checkpoint_id: str,
    *,
    has_policy: bool,
    edit: Edit | None = None,
    repeat_effects: list[int] | None = None,
    key: RequestKey | None = None,
) -> RunRow:
    """For an operator: run again from a checkpoint, or with `edit` only change the state there."""
    spec = replace(
        await settings_of(thread), edit=edit, repeat_effects=repeat_effects or False, webhook=""
    )
    start = Start(checkpoint_id, may_reuse_answers=True, always_forks=True)
    new = NewRun(thread.graph_id, spec, strategy="reject", has_policy=has_policy, start=start)
    return await accept_run(principal, thread.thread_id, new, key=key)


async def settings_of(thread: ThreadRow) -> RunSpec:
    """The settings of the thread's last run. The graph's edges and questions may depend on them."""
    last = thread.last_run and await run_if_exists(thread.last_run)
    return (RunSpec.load(last.work_order) if last else RunSpec()).follow_up()


async def refuse_during_edit(thread: ThreadRow) -> None:
    """An edit may change what a question is about, so no answer is taken until it is done."""
    if thread.head_run and await postgres.fetch(IS_EDIT, run=thread.head_run):
        raise Conflict("The thread's state is being edited. Look at the question again.")


async def _check_unchanged(thread: ThreadRow, revisions: list[str]) -> None:
    if thread.status == ThreadStatus.BUSY:
        raise Stale("If-Match failed: a run is changing this thread. Read its state again.")
    if await revision_of(thread.id) not in revisions:
        raise Stale("If-Match failed: the thread's state has changed. Read it again.")


async def _check_first_in_line(thread: ThreadRow) -> None:
    if await postgres.fetch(OPEN_RUNS, thread=thread.id, limit=1):
        raise Stale("If-Match failed: runs that wait on this thread would change it first.")


async def _replies(
    principal: Principal, thread: ThreadRow, actions: list[OpenAction], new: NewRun, resume: Any
) -> list[Reply]:
    continues = new.spec.input is None and new.spec.edit is None and not new.spec.fork
    if resume is NO_RESUME and not (continues and thread.status == ThreadStatus.INTERRUPTED):
        return []
    # Continuing at a static gate is answering it.
    gates = [action for action in actions if action.question.is_gate]
    if (resume is not NO_RESUME or gates) and not principal.may(Scope.ANSWER):
        raise Forbidden(
            "Answering a question or passing a gate needs a key with the `answer` scope."
        )
    if resume is NO_RESUME:
        return [Reply(gate, Verdict.ANSWERED, None, principal.name) for gate in gates]
    await refuse_during_edit(thread)
    return replies_to(actions, resume, principal.name)


async def _apply_strategy(thread: ThreadRow, strategy: str, goes_ahead: bool) -> bool:
    """Return whether other runs were stopped to make way."""
    if strategy == "enqueue":
        return False
    if strategy == "reject":
        is_busy = thread.status == ThreadStatus.BUSY
        if is_busy or (
            not goes_ahead and await postgres.fetch(OPEN_RUNS, thread=thread.id, limit=1)
        ):
            raise Conflict(f"Thread {thread.thread_id} is busy with another run.")
        return False
    open_runs = await postgres.fetch(OPEN_RUNS, thread=thread.id, limit=None)
    if strategy == Stop.INTERRUPT:
        await run_updates.keep_inputs([run.id for run in open_runs])
    for run in open_runs:
        await status.stop_run(run.id, Stop(strategy))
    return bool(open_runs)
