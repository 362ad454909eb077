"""Finishing, requeueing and stopping runs, with what that does to their questions and effects.

A run that is alone on its thread is added, claimed and finished in one statement each. Every other
change locks the thread's row first, and ends with `advance`.
"""

from functools import partial
from typing import Any

from consistency.approvals import actions
from consistency.base.connections import postgres
from consistency.base.locks.fence import Fence
from consistency.base.signal import Signal
from consistency.effects import ledger, unsettled
from consistency.queue import events
from consistency.records.incidents import counting
from consistency.records.incidents.models import Incident
from consistency.records.runs import rows, transitions
from consistency.records.runs.models import Attempt, RunStatus, Stop
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.rows import RunRow
from consistency.records.threads import updates as thread_updates
from consistency.storage.checkpoints import deleting
from consistency.unfinished import due

# Sent with the name of a graph that has a run to claim.
run_ready: Signal[[str], None] = Signal()
# How long a run that is told to stop may take, before it is fenced out.
STOP_GRACE = ledger.GRACE + 4
INCIDENTS = {Attempt.Cause.CRASH: Incident.RECOVERY, Attempt.Cause.TAKEOVER: Incident.TAKEOVER}


async def finish(fence: Fence, run: int, outcome: Outcome) -> Outcome | None:
    """Return the outcome as recorded, which a cancel may overrule, or None if fenced out."""
    is_simple = outcome.status == RunStatus.SUCCESS and not outcome.questions
    if is_simple and await transitions.finish(fence, run, outcome, is_locked=False):
        return outcome
    async with postgres.transaction():
        if not await fence.lock():
            return None
        outcome = await _finish_locked(fence, await rows.run_by_key(run), outcome)
        await advance(fence.thread)
    return outcome


async def requeue(fence: Fence, run: int, cause: Attempt.Cause, **options: Any) -> Outcome | None:
    """Let any worker make the next attempt. `options` are those of `transitions.requeue`.

    If the run has been told to stop, it ends instead, and its outcome is returned.
    """
    ended = None
    async with postgres.transaction():
        if not await fence.lock():
            return None
        if incident := INCIDENTS.get(cause):
            postgres.after_commit(lambda: counting.count_soon(incident))
        row = await rows.run_by_key(run)
        if row.stop:
            ended = await _finish_locked(fence, row, Outcome(status=RunStatus.INTERRUPTED))
        else:
            await transitions.requeue(row, cause, **options)
        await advance(fence.thread)
    return ended


async def stop_run(run: int, stop: Stop) -> bool:
    """End a pending run, or tell a running one to stop. The thread's row must be locked."""
    if await stop_unstarted([run], stop):
        return True
    row = await rows.run_by_key(run)
    if row.finished_at:
        return False
    await transitions.ask_to_stop(run, stop, STOP_GRACE)
    if row.status == RunStatus.RUNNING and row.worker_id:
        postgres.after_commit(partial(events.nudge_worker, row.worker_id))
        return True
    # The run has written to the thread and is first in line, so no worker holds the fence.
    fence = await thread_updates.take_fence(row.thread)
    await _finish_locked(fence, await rows.run_by_key(run), Outcome(status=RunStatus.INTERRUPTED))
    postgres.after_commit(lambda: events.announce_end(row.run_id))
    return True


async def stop_unstarted(runs: list[int], stop: Stop) -> list[transitions.EndedRun]:
    """End and return the runs that never started. Their threads' rows must be locked."""
    ended = await transitions.end_unstarted(runs, stop)
    for run in ended:
        if run.has_answers:
            await actions.ask_again(run.id)
        postgres.after_commit(partial(events.announce_end, run.run_id))
    return ended


async def advance(thread: int) -> None:
    """Choose the thread's next run and set its status. The thread's row must be locked."""
    ready_graph, has_due_effects = await transitions.advance(thread)
    if ready_graph:
        await run_ready.send(ready_graph)
    if has_due_effects:
        await due.review(thread)


async def _finish_locked(fence: Fence, run: RunRow, outcome: Outcome) -> Outcome:
    # A graph that reached its end before it heard of the stop has really done its work.
    if run.stop == Stop.ROLLBACK or (run.stop and not outcome.is_at_rest):
        outcome = Outcome.stopped(Stop(run.stop))
    if effect := await unsettled.give_up_on_open_effects(fence.thread):
        outcome = outcome.with_unknown(effect)
    if run.is_edit and outcome.failure:
        outcome.is_discarded = outcome.is_aside = True
    if outcome.is_discarded or outcome.is_rolled_back:
        await deleting.delete_runs(fence, [str(run.run_id)])
    if outcome.is_refused:
        await transitions.undo_start(run, outcome)
    await transitions.finish(fence, run.id, outcome, is_locked=True)
    if outcome.is_rolled_back or outcome.is_refused:
        await actions.ask_again(run.id, also_superseded=outcome.is_refused)
    elif outcome.questions is not None:
        await actions.record_questions(fence.thread, run.id, run.graph_id, outcome.questions)
    return outcome
