"""Records the effects that an approval makes due, and their outcomes. Callers lock the thread."""

import contextlib
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from consistency.approvals.kind import Kind
from consistency.approvals.kinds import kind_of
from consistency.approvals.tool_kinds import ToolBatch, ToolCall
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.signal import Signal
from consistency.base.values.errors import UnreadableValue
from consistency.effects.declaration import Declaration
from consistency.records.question import Question
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.blockers import DUE_EFFECTS
from consistency.unfinished.judging import Call, Due, Standing, Turn, judge

ADD = """
INSERT INTO consistency_dueeffect (thread_id, turn, action_id, proposal, name, is_declared)
SELECT id, turn_fence, %(action)s, due.* FROM consistency_thread,
    unnest(%(proposals)s::int[], %(names)s::text[], %(declared)s::bool[]) AS due
WHERE id = %(thread)s
"""
# Includes the turn's closed rows: each is paired with a call that no other row may count.
OF_OPEN_TURNS = f"""
SELECT due.*, action.name AS action_name, action.question, decision.detail, decision.run_id,
    thread.turn_fence,
    EXISTS (
        SELECT FROM consistency_pendingaction
        WHERE thread_id = thread.id AND replaces_id = action.id
    ) AS is_replaced,
    edit.id IS NOT NULL AS is_edited,
    -- The run that delivers another approval of such an action, after that edit.
    (
        SELECT min(run_id) FROM consistency_pendingaction AS other
        JOIN consistency_decision ON action_id = other.id AND verdict = 'approved'
        WHERE other.thread_id = thread.id AND other.name = action.name AND run_id > edit.id
    ) AS restarted_by,
    thread.status IN ('busy', 'interrupted') AS is_going_on,
    EXISTS (
        SELECT FROM consistency_run WHERE thread_id = thread.id AND id >= decision.run_id
            AND status IN ('error', 'timeout', 'interrupted')
            AND (attempt > 0 OR id = decision.run_id)
    ) AS has_stopped,
    -- The graph has reached its end, or a rejection has ended the turn.
    EXISTS (
        SELECT FROM consistency_run AS last
        WHERE id = thread.last_run AND fence >= turn AND status = 'success' AND NOT is_edit
            AND (thread.is_at_rest OR thread.status = 'idle' AND EXISTS (
                SELECT FROM consistency_decision
                WHERE run_id = last.id AND verdict IN ('rejected', 'expired')
            ))
    ) AS has_completed
FROM consistency_dueeffect AS due
JOIN consistency_thread AS thread ON thread.id = due.thread_id
JOIN consistency_pendingaction AS action ON action.id = due.action_id
JOIN consistency_decision AS decision ON decision.action_id = action.id, LATERAL (
    SELECT min(id) AS id FROM consistency_run
    WHERE thread_id = thread.id AND id > decision.run_id AND is_edit AND status = 'success'
) AS edit
WHERE due.thread_id = %(thread)s AND turn IN ({DUE_EFFECTS.replace("SELECT", "SELECT turn")})
ORDER BY turn, restarted_by, due.id
"""
CALLS_SINCE = """
SELECT effect.id, effect.name, effect.kind, effect.status, effect.arguments, run.id AS run,
    run.begins_turn AND run.attempt > 0 AS begins_turn, run.fence
FROM consistency_run AS run
LEFT JOIN consistency_effectuse AS use ON use.run_id = run.id AND label <> '(model)'
LEFT JOIN consistency_effect AS effect ON effect.id = use.effect_id
WHERE run.thread_id = %(thread)s AND run.fence IS NOT NULL
    AND run.fence >= (SELECT coalesce(fence, %(turn)s) FROM consistency_run WHERE id = %(run)s)
ORDER BY run.fence, use.id
"""
# Runs that forked from a checkpoint with one of these fences, and reached the graph's end.
FINISHED_FORKS = """
SELECT run.id, run.work_order FROM consistency_checkpoint AS fork
JOIN consistency_checkpoint AS origin
    ON (origin.thread_id, origin.ns, origin.checkpoint_id) = (fork.thread_id, '', fork.parent_id)
JOIN consistency_run AS run ON (run.thread_id, run.fence) = (fork.thread_id, fork.fence)
WHERE fork.thread_id = %(thread)s AND fork.ns = '' AND fork.source = 'fork'
    AND origin.fence = ANY(%(fences)s::bigint[]) AND run.status = 'success'
    AND NOT EXISTS (
        SELECT FROM consistency_pendingaction WHERE thread_id = %(thread)s AND asked_by_id = run.id
    )
"""
UPDATE = """
UPDATE consistency_dueeffect
SET effect_id = %(effect)s, closed_at = CASE WHEN %(is_closed)s THEN now() END,
    listed_at = CASE WHEN %(is_listed)s THEN coalesce(listed_at, now()) END
WHERE id = %(id)s
"""

# Sent with an action's id. A receiver returns the effects that its graph's code declares.
effects_wanted: Signal[[int], list[Declaration]] = Signal()


async def effects_for(action: int) -> list[Declaration]:
    """Call this before locking the thread, since it may import graphs or wait for a factory."""
    return [effect for found in await effects_wanted.send(action) for effect in found]


async def note_approval(
    thread: int, action: int, kind: Kind, answer: Any, effects: Sequence[Declaration]
) -> None:
    """`effects` are those that the graph's code declares."""
    named = {
        (number, effect.label)
        for effect in effects
        for number, _ in kind.granted(effect.approval or effect.label, answer)
    }
    rows = [(number, name, True) for number, name in sorted(named)]
    is_about_tools = isinstance(kind, ToolBatch | ToolCall)
    for number, proposal in enumerate(kind.proposals_in(answer)):
        if not proposal.is_refused and all(number != each for each, _ in named):
            name = proposal.name.replace("\0", "") if is_about_tools else ""
            rows.append((number, name, bool(effects) and not is_about_tools))
    if rows:
        proposals, names, declared = map(list, zip(*rows, strict=True))
        columns = {"proposals": proposals, "names": names, "declared": declared}
        await postgres.fetch(ADD, thread=thread, action=action, **columns)


async def review(thread: int) -> None:
    """Close the due effects that are done, and list as unfinished those whose turn has stopped."""
    rows = await postgres.fetch(OF_OPEN_TURNS, thread=thread)
    # An action that is approved again after an edit is judged as if it were in a new turn.
    groups = groupby(rows, key=lambda row: (row.turn, row.restarted_by))
    done_later: list[Due] = []
    for (turn, restarted_by), of_turn in [(key, list(group)) for key, group in groups][::-1]:
        calls = await _calls_since(thread, turn, of_turn[0].run_id, restarted_by)
        dues = [_due(row) for row in of_turn]
        standings = judge(dues, calls, done_later)
        done = {call.effect for call in calls if call.is_done}
        for due in (each for each in dues if not each.standing.is_closed):
            if standings[due.id] != due.standing:
                await postgres.fetch(UPDATE, id=due.id, **standings[due.id]._asdict())
            if standings[due.id].effect in done:
                done_later.append(due)


def approved_arguments(question: bytes, detail: bytes, proposal: int) -> Any:
    """None if the arguments hold a class that this code lacks. That must not fail the run."""
    with contextlib.suppress(UnreadableValue):
        answer = payloads.load(detail)["answer"]
        return kind_of(Question.load(question)).proposals_in(answer)[proposal].args
    return None


async def _calls_since(thread: int, turn: int, run: int, restarted_by: int | None) -> list[Call]:
    """The effect calls since the approval. A replayed or retried effect appears once per use."""
    rows = await postgres.fetch(CALLS_SINCE, thread=thread, turn=turn + 1, run=run)
    of_turn = list(takewhile(lambda row: not row.begins_turn and row.run != restarted_by, rows))
    own = {row.run for row in of_turn}
    if any(row.id for row in rows[len(of_turn) :]):
        # A fork from a checkpoint after the approval continues this turn, so its calls count.
        fences = list({row.fence for row in of_turn if row.run >= run})
        for fork in await postgres.fetch(FINISHED_FORKS, thread=thread, fences=fences):
            with contextlib.suppress(UnreadableValue):
                spec = RunSpec.load(fork.work_order)
                if spec.input is None and not (spec.steers or spec.edit):
                    own.add(fork.id)
    calls = []
    for row in (each for each in rows if each.id):
        arguments, is_later = None, row.run not in own
        with contextlib.suppress(UnreadableValue):
            arguments = payloads.load(row.arguments)
        calls.append(Call(row.id, row.name, row.kind, row.status, arguments, row.run, is_later))
    return calls


def _due(row: Any) -> Due:
    if row.turn != row.turn_fence:
        turn = Turn.OVER
    elif row.has_completed:
        turn = Turn.COMPLETED
    else:
        turn = Turn.GOING_ON if row.is_going_on and not row.has_stopped else Turn.STOPPED
    return Due(
        id=row.id,
        proposal=(row.action_id, row.proposal),
        action_name=row.action_name,
        name=row.name,
        is_declared=row.is_declared,
        arguments=approved_arguments(row.question, row.detail, row.proposal),
        run=row.run_id,
        is_replaced=row.is_replaced,
        is_edited=row.is_edited,
        turn=turn,
        standing=Standing(row.effect_id, row.listed_at is not None, row.closed_at is not None),
    )
