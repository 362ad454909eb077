"""The one place that changes a run's status, and with it the thread's.

A run alone on its thread is added, claimed and finished in one statement each. Anything more
involved locks the thread's row, makes its changes, and ends with `advance`.
"""

import uuid
from functools import partial
from typing import Any

from consistency.approvals import actions
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import seal_terms
from consistency.base.eras import ERA
from consistency.base.locks.fence import Fence
from consistency.base.signal import Signal
from consistency.effects import ledger, unsettled
from consistency.queue import events
from consistency.records.incidents import counting
from consistency.records.incidents.models import Incident
from consistency.records.principal import VISIBLE, Principal
from consistency.records.runs import rows
from consistency.records.runs.models import Attempt, Priority, RunStatus, Stop
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.rows import NewRun, RunRow
from consistency.records.threads.rows import ThreadRow
from consistency.records.threads.searchable import searchable, searchable_state
from consistency.storage.checkpoints import deleting
from consistency.unfinished import due

INSERT = f"""
INSERT INTO consistency_run AS run (id, thread_id, client_id, ready_at, due_at, run_id, graph_id,
    multitask_strategy, metadata, searchable_metadata, work_order, is_edit, has_webhook, priority,
    assistant_id, begins_turn, order_format, request_id, api_key, created_at)
SELECT slot.run, slot.thread, %(client)s, CASE WHEN slot.is_first THEN due_at END, due_at,
    %(run_id)s, %(graph_id)s, %(strategy)s, %(metadata)s, %(searchable)s::jsonb, %(order)s,
    %(is_edit)s, %(has_webhook)s, %(priority)s, %(assistant_id)s, %(begins_turn)s, %(format)s,
    %(request_id)s::uuid, %(api_key)s::bigint, now()
FROM slot, LATERAL (SELECT clock_timestamp() + make_interval(secs => %(delay)s) AS due_at) AS due
RETURNING {rows.COLUMNS}
"""
ADD_ALONE = f"""
WITH slot AS (
    UPDATE consistency_thread
    SET status = 'busy', head_run = nextval('consistency_run_id_seq'), updated_at = now()
    WHERE {VISIBLE} AND thread_id = %(thread_id)s AND status IN ('idle', 'error')
        AND NOT is_crowded AND graph_id IN ('', %(graph_id)s)
    RETURNING id AS thread, head_run AS run, true AS is_first
) {INSERT}"""
ADD = f"""
WITH slot AS (
    SELECT %(thread)s::bigint AS thread, nextval('consistency_run_id_seq') AS run, false AS is_first
) {INSERT}"""

# `{candidates}` selects run `id`s. A thread whose row is locked is left for whoever holds it.
START = """
WITH RECURSIVE {candidates}, free AS MATERIALIZED (
    SELECT candidate.id AS run, candidate.graph_id, thread.*, now.era,
        nextval('consistency_fence') AS fence
    FROM candidate, LATERAL (
        SELECT id AS thread, thread_id, is_at_rest, archive FROM consistency_thread
        WHERE id = candidate.thread_id AND head_run = candidate.id AND fence IS NULL
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS thread, (SELECT (SELECT era FROM consistency_era()) OFFSET 0) AS now
), fenced AS (
    UPDATE consistency_thread AS thread
    SET fence = free.fence, last_run = free.run, graph_id = free.graph_id,
        (assistant_id, turn_fence, previous_run, previous_turn_fence) = (
            SELECT assistant_id,
                CASE WHEN attempt = 0 AND begins_turn THEN free.fence ELSE turn_fence END,
                CASE WHEN attempt = 0 THEN last_run ELSE previous_run END,
                CASE WHEN attempt = 0 THEN turn_fence ELSE previous_turn_fence END
            FROM consistency_run WHERE id = free.run
        ),
        is_at_rest = false,
        -- A new thread has nothing to check, and so saves a statement.
        shape_id = coalesce(shape_id, (%(shapes)s::json ->> free.graph_id)::bigint)
    FROM free WHERE thread.id = free.thread RETURNING free.*, thread.shape_id
)
UPDATE consistency_run AS run
SET status = 'running', priority = 2, ready_at = NULL, attempt = attempt + 1,
    fence = fenced.fence, worker_id = %(worker)s, started_at = coalesce(started_at, now()),
    -- Waiting does not count: it gets the time that it had left when it was requeued.
    deadline = now() + coalesce(
        deadline - updated_at, make_interval(secs => (%(timeouts)s::json ->> run.graph_id)::float)),
    updated_at = now()
FROM fenced WHERE run.id = fenced.run
RETURNING run.id, run.run_id, run.graph_id, run.attempt, run.failures, run.fence, run.worker_id,
    run.work_order, run.metadata, run.client_id, fenced.thread, fenced.thread_id, fenced.is_at_rest,
    run.request_id, run.api_key, fenced.era, fenced.shape_id,
    fenced.archive IS NOT NULL AS is_archived,
    EXISTS (SELECT FROM consistency_quarantine WHERE thread_id = fenced.thread) AS is_quarantined,
    EXISTS (SELECT FROM consistency_run WHERE thread_id = fenced.thread AND stop = 'rollback')
        AS has_rollbacks,
    EXISTS (SELECT FROM consistency_run WHERE thread_id = fenced.thread AND is_input_waiting)
        AS has_inputs_waiting
"""

FINISH = f"""
WITH thread AS (
    UPDATE consistency_thread
    SET fence = NULL, head_run = NULL, is_at_rest = %(is_at_rest)s, updated_at = now(),
        has_failed = CASE WHEN %(is_aside)s THEN has_failed ELSE %(has_failed)s END,
        status = CASE WHEN %(has_failed)s THEN 'error' ELSE 'idle' END,
        searchable_values = coalesce(%(values)s::jsonb, searchable_values),
        state_updated_at = CASE WHEN %(is_refused)s THEN state_updated_at ELSE now() END
    WHERE id = %(thread)s AND fence = %(fence)s AND coalesce(%(era)s::uuid = {ERA}, true)
        AND (%(is_locked)s OR NOT (is_crowded OR EXISTS ({unsettled.OPEN})))
    RETURNING id
)
UPDATE consistency_run SET status = %(status)s, outcome = %(outcome)s, error_class = %(error)s,
    ready_at = NULL, finished_at = now(), updated_at = now()
WHERE id = %(run)s AND EXISTS (SELECT FROM thread) RETURNING id
"""
TAKE_FENCE = f"""
UPDATE consistency_thread SET fence = nextval('consistency_fence')
WHERE id = %(thread)s AND {ERA} IS NOT NULL RETURNING fence
"""
# No worker was there to enforce its timeout, as in a backup. Its next attempt gets a new one.
IS_LONG_OVERDUE = "deadline < now() - interval '1 minute'"
REQUEUE = f"""
WITH thread AS (UPDATE consistency_thread SET fence = NULL WHERE id = %(thread)s),
attempt AS (
    INSERT INTO consistency_attempt (run_id, number, worker_id, cause, outcome)
    SELECT id, attempt, worker_id, %(cause)s, %(outcome)s FROM consistency_run WHERE id = %(run)s
)
UPDATE consistency_run
SET status = 'pending', updated_at = now(), failures = failures + (%(cause)s = 'error')::int,
    only_for = %(only_for)s::uuid[],
    crashes = coalesce(%(crashes)s, crashes), lone_crashes = coalesce(%(lone)s, lone_crashes),
    due_at = CASE WHEN %(cause)s = 'error' THEN now() + make_interval(secs => %(delay)s)
        ELSE due_at END,
    deadline = CASE WHEN %(cause)s <> 'error' AND NOT {IS_LONG_OVERDUE} THEN deadline END
WHERE id = %(run)s
"""
# Puts back what starting the run changed. Refused input would hide a failure that can be retried.
UNBEGIN = """
WITH run AS (UPDATE consistency_run SET attempt = 0 WHERE id = %(run)s), earlier AS (
    SELECT run.id, run.graph_id, run.assistant_id FROM consistency_thread AS thread
    LEFT JOIN consistency_run AS run ON run.id = previous_run
    WHERE thread.id = %(thread)s AND (%(is_aside)s OR (%(is_discarded)s AND has_failed))
)
UPDATE consistency_thread AS thread
SET turn_fence = previous_turn_fence, (last_run, graph_id, assistant_id) = (
    SELECT id, coalesce(graph_id, thread.graph_id), assistant_id FROM earlier
    UNION ALL SELECT thread.last_run, thread.graph_id, thread.assistant_id LIMIT 1
)
WHERE id = %(thread)s
"""
ASK_TO_STOP = """
UPDATE consistency_run SET stop = %(stop)s, updated_at = now(),
    deadline = CASE WHEN stop = '' THEN now() + make_interval(secs => %(grace)s) ELSE deadline END
WHERE id = %(run)s AND (stop = '' OR %(stop)s = 'rollback')
"""
# Not one that was scheduled for later: its input was not meant to arrive yet.
KEEP_INPUTS = """
UPDATE consistency_run SET is_input_waiting = true
WHERE id = ANY(%(runs)s::bigint[]) AND stop = '' AND (due_at <= clock_timestamp() OR attempt > 0)
"""
# Such a run has written nothing, so only its answers have to be put back.
END_UNSTARTED = """
UPDATE consistency_run AS run
SET status = 'interrupted', stop = %(stop)s, ready_at = NULL, finished_at = now(),
    updated_at = now()
WHERE id = ANY(%(runs)s::bigint[]) AND status = 'pending' AND attempt = 0
RETURNING id, run_id, thread_id AS thread,
    EXISTS (SELECT FROM consistency_decision WHERE run_id = run.id OFFSET 0) AS has_answers
"""
ADVANCE = f"""
WITH open AS (
    SELECT id, graph_id, status, priority, stop, row_number() OVER in_order AS place
    FROM consistency_run WHERE thread_id = %(thread)s AND finished_at IS NULL
    WINDOW in_order AS (ORDER BY priority DESC, due_at, id)
    ORDER BY priority DESC, due_at, id LIMIT 2
), question AS (
    SELECT FROM consistency_pendingaction WHERE thread_id = %(thread)s AND status = 'pending'
    LIMIT 1
), unknown AS ({unsettled.FIRST_UNKNOWN}), due AS ({due.OPEN}), head AS (
    SELECT * FROM open WHERE place = 1 AND (priority > 0 OR NOT EXISTS (SELECT FROM question))
        AND (status = 'running' OR NOT EXISTS (SELECT FROM unknown))
), overtaken AS (
    UPDATE consistency_run SET ready_at = NULL
    WHERE id = (SELECT head_run FROM consistency_thread WHERE id = %(thread)s)
        AND ready_at IS NOT NULL AND id NOT IN (SELECT id FROM head)
), promoted AS (
    -- A thread's next run joins the back of the line, unless it has been started before.
    UPDATE consistency_run
    SET ready_at = CASE WHEN priority = 2 THEN due_at ELSE greatest(due_at, now()) END
    WHERE id = (SELECT id FROM head WHERE status = 'pending') AND ready_at IS NULL
)
UPDATE consistency_thread
SET head_run = (SELECT id FROM head), updated_at = now(),
    is_crowded = EXISTS (SELECT FROM open WHERE place = 2 OR stop <> '')
        OR EXISTS (SELECT FROM question) OR EXISTS (SELECT FROM unknown)
        OR EXISTS (SELECT FROM due),
    status = CASE
        WHEN EXISTS (SELECT FROM head) THEN 'busy'
        WHEN EXISTS (SELECT FROM unknown) THEN 'error'
        WHEN EXISTS (SELECT FROM question) THEN 'interrupted'
        WHEN has_failed THEN 'error' ELSE 'idle' END
WHERE id = %(thread)s
RETURNING (SELECT graph_id FROM head WHERE status = 'pending') AS ready_graph,
    EXISTS (SELECT FROM due) AS has_due_effects
"""

# With the name of a graph that has a run to claim.
run_ready: Signal[[str], None] = Signal()
# How long a run that is told to stop may take, before it is fenced out.
STOP_GRACE = ledger.GRACE + 4
INCIDENTS = {Attempt.Cause.CRASH: Incident.RECOVERY, Attempt.Cause.TAKEOVER: Incident.TAKEOVER}


async def add_run_if_alone(principal: Principal, thread_id: str, new: NewRun) -> RunRow | None:
    params = _run_params(new, Priority.QUEUED)
    added = await postgres.fetch_as(
        RunRow, ADD_ALONE, thread_id=thread_id, **principal.params, **params
    )
    if added:
        await run_ready.send(new.graph_id)
    return added[0] if added else None


async def add_run(thread: ThreadRow, new: NewRun, priority: Priority) -> RunRow:
    """The thread's row must be locked."""
    params = _run_params(new, priority)
    (run,) = await postgres.fetch_as(
        RunRow, ADD, client=thread.client_id, thread=thread.id, **params
    )
    return run


async def start_runs(candidates: str, **params: Any) -> list[Any]:
    """Give each run that the SQL in `candidates` picks a new fence, and mark it as running."""
    return await postgres.fetch(START.format(candidates=candidates), **params)


async def finish(fence: Fence, run: int, outcome: Outcome) -> Outcome | None:
    """Return the outcome as recorded, which a cancel may overrule, or None if fenced out."""
    is_simple = outcome.status == RunStatus.SUCCESS and not outcome.questions
    if is_simple and await _finish(fence, run, outcome, is_locked=False):
        return outcome
    async with postgres.transaction():
        if not await fence.lock():
            return None
        outcome = await _finish_locked(fence, await rows.run_by_key(run), outcome)
        await advance(fence.thread)
    return outcome


async def requeue(
    fence: Fence,
    run: int,
    cause: Attempt.Cause,
    *,
    outcome: Outcome | None = None,
    delay: float = 0,
    crashes: int | None = None,
    lone_crashes: int | None = None,
    only_for: list[uuid.UUID] | None = None,
) -> Outcome | None:
    """Let any worker make the next attempt. A run told to stop ends, with the outcome returned."""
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
            await postgres.fetch(
                REQUEUE,
                thread=fence.thread,
                run=run,
                cause=cause.value,
                outcome=outcome and outcome.dump(),
                delay=float(delay),
                crashes=crashes,
                lone=lone_crashes,
                only_for=only_for,
            )
        await advance(fence.thread)
    return ended


async def stop_run(run: int, stop: Stop) -> bool:
    """End a pending run, or tell a running one to stop. The thread's row must be locked."""
    if await stop_unstarted([run], stop):
        return True
    row = await rows.run_by_key(run)
    if row.finished_at:
        return False
    await postgres.fetch(ASK_TO_STOP, run=run, stop=stop.value, grace=STOP_GRACE)
    if row.status == RunStatus.RUNNING and row.worker_id:
        postgres.after_commit(partial(events.nudge_worker, row.worker_id))
        return True
    # It has written to the thread and is first in line, so no one else holds the fence.
    taken = await postgres.fetch_one(TAKE_FENCE, thread=row.thread)
    stopped = Outcome(status=RunStatus.INTERRUPTED)
    await _finish_locked(Fence(row.thread, taken.fence), await rows.run_by_key(run), stopped)
    postgres.after_commit(lambda: events.announce_end(row.run_id))
    return True


async def keep_inputs(runs: list[int]) -> None:
    """These are about to be interrupted by a new run. See `waiting_inputs.py`."""
    if runs:
        await postgres.fetch(KEEP_INPUTS, runs=runs)


async def stop_unstarted(runs: list[int], stop: Stop) -> list[Any]:
    """End and return those that have never been started. Their threads' rows must be locked."""
    ended = await postgres.fetch(END_UNSTARTED, runs=runs, stop=stop.value)
    for run in ended:
        if run.has_answers:
            await actions.ask_again(run.id)
        postgres.after_commit(partial(events.announce_end, run.run_id))
    return ended


async def advance(thread: int) -> None:
    """Choose the thread's next run and set its status. The thread's row must be locked."""
    row = await postgres.fetch_one(ADVANCE, thread=thread)
    if row.ready_graph:
        await run_ready.send(row.ready_graph)
    if row.has_due_effects:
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
        kind = {"is_aside": outcome.is_aside, "is_discarded": outcome.is_discarded}
        await postgres.fetch(UNBEGIN, run=run.id, thread=fence.thread, **kind)
    await _finish(fence, run.id, outcome, is_locked=True)
    if outcome.is_rolled_back or outcome.is_refused:
        await actions.ask_again(run.id, also_superseded=outcome.is_refused)
    elif outcome.questions is not None:
        await actions.record_questions(fence.thread, run.id, run.graph_id, outcome.questions)
    return outcome


async def _finish(fence: Fence, run: int, outcome: Outcome, *, is_locked: bool) -> bool:
    finished = await postgres.fetch(
        FINISH,
        thread=fence.thread,
        fence=fence.number,
        era=fence.receipts.era,
        is_locked=is_locked,
        run=run,
        status=outcome.status.value,
        outcome=outcome.dump(),
        error=outcome.failure["error"] if outcome.failure else "",
        has_failed=outcome.failure is not None and not outcome.is_rolled_back,
        is_aside=outcome.is_aside,
        is_refused=outcome.is_refused,
        is_at_rest=outcome.is_at_rest,
        values=None if outcome.values is None else searchable_state(outcome.values),
    )
    return bool(finished)


def _run_params(new: NewRun, priority: Priority) -> dict[str, Any]:
    return {
        "run_id": uuid.uuid4(),
        "graph_id": new.graph_id,
        "assistant_id": new.spec.assistant_id,
        "strategy": new.strategy,
        "metadata": payloads.dump(new.metadata),
        "searchable": seal_terms(searchable(new.metadata)),
        "order": new.spec.dump(),
        "format": new.spec.format,
        "request_id": new.request_id,
        "api_key": new.api_key,
        "is_edit": new.spec.edit is not None,
        "begins_turn": new.spec.begins_turn,
        "has_webhook": bool(new.spec.webhook),
        "priority": priority.value,
        "delay": float(new.delay),
    }
