"""The statements that change a run's status, and its thread's status with it.

`queue/status.py` decides when each applies. All but `START` and `finish` need the caller to have
locked the thread's row.
"""

import uuid
from typing import NamedTuple

from consistency.base.connections import postgres
from consistency.base.eras import is_current_era
from consistency.base.locks.fence import Fence
from consistency.records.runs.models import Attempt, Stop
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.rows import RunRow
from consistency.records.threads.blockers import DUE_EFFECTS, FIRST_UNKNOWN, OPEN_EFFECTS
from consistency.records.threads.searchable import searchable_state

# `{candidates}` defines the CTE `candidate`. A run whose thread's row is locked is skipped.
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
    -- Waiting does not count: a requeued run gets the time that it had left.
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
    WHERE id = %(thread)s AND fence = %(fence)s AND {is_current_era("%(era)s::uuid")}
        AND (%(is_locked)s OR NOT (is_crowded OR EXISTS ({OPEN_EFFECTS})))
    RETURNING id
)
UPDATE consistency_run SET status = %(status)s, outcome = %(outcome)s, error_class = %(error)s,
    ready_at = NULL, finished_at = now(), updated_at = now()
WHERE id = %(run)s AND EXISTS (SELECT FROM thread) RETURNING id
"""
# No worker was there to enforce the timeout, as in a backup. The next attempt gets a new timeout.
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
# Undoes what starting the run changed. Otherwise refused input would hide a failure to retry.
UNDO_START = """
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
# A run that never started has written nothing. Only its questions have to be asked again.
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
), unknown AS ({FIRST_UNKNOWN}), due AS ({DUE_EFFECTS}), head AS (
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


class EndedRun(NamedTuple):
    id: int
    run_id: uuid.UUID
    thread: int
    has_answers: bool


async def finish(fence: Fence, run: int, outcome: Outcome, *, is_locked: bool) -> bool:
    """Unless the caller has locked the thread's row, this works only for a run that is alone."""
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


async def requeue(
    run: RunRow,
    cause: Attempt.Cause,
    *,
    outcome: Outcome | None = None,
    delay: float = 0,
    crashes: int | None = None,
    lone_crashes: int | None = None,
    only_for: list[uuid.UUID] | None = None,
) -> None:
    await postgres.fetch(
        REQUEUE,
        thread=run.thread,
        run=run.id,
        cause=cause.value,
        outcome=outcome and outcome.dump(),
        delay=float(delay),
        crashes=crashes,
        lone=lone_crashes,
        only_for=only_for,
    )


async def undo_start(run: RunRow, outcome: Outcome) -> None:
    kind = {"is_aside": outcome.is_aside, "is_discarded": outcome.is_discarded}
    await postgres.fetch(UNDO_START, run=run.id, thread=run.thread, **kind)


async def ask_to_stop(run: int, stop: Stop, grace: float) -> None:
    await postgres.fetch(ASK_TO_STOP, run=run, stop=stop.value, grace=grace)


async def end_unstarted(runs: list[int], stop: Stop) -> list[EndedRun]:
    return await postgres.fetch_as(EndedRun, END_UNSTARTED, runs=runs, stop=stop.value)


async def advance(thread: int) -> tuple[str | None, bool]:
    """Return the graph of the run that is now ready, if any, and whether effects are due."""
    row = await postgres.fetch_one(ADVANCE, thread=thread)
    return row.ready_graph, row.has_due_effects
