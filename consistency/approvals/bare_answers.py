"""Keeping an answer that names no question from going to one that its client has never seen.

A bare `resume`, or a run with no input at a static gate, looks the same when it is sent twice. So
once a turn has had an answer, a bare one counts only for a question that has been sent to the
client. The note of that is stored before the question goes out, as the answer may come at once.
"""

from collections.abc import Collection
from itertools import takewhile
from typing import Any, NamedTuple

from psycopg.errors import ReadOnlySqlTransaction

from consistency.approvals.actions import OpenAction
from consistency.approvals.replies import Reply
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.base.values.codec import salvaging
from consistency.records.runs.rows import RunRow, run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import ThreadRow

IS_GATE = "starts_with(action.interrupt_id, 'gate-')"
WITH_ASKER = """
consistency_pendingaction AS action JOIN consistency_run AS asker ON asker.id = action.asked_by_id
"""
# No answer can come before the only question of the run that began the turn.
WAITING = f"""
SELECT action.id, interrupt_id, {IS_GATE}, sent_at IS NULL AND (NOT asker.begins_turn OR EXISTS (
    SELECT FROM consistency_pendingaction WHERE asked_by_id = asker.id AND id <> action.id
)) AS needs_note
FROM {WITH_ASKER} WHERE action.thread_id = %(thread)s AND action.status = 'pending'
"""
# In order, so that two searches cannot deadlock.
NOTE = f"""
UPDATE consistency_pendingaction SET sent_at = now() WHERE id = ANY(ARRAY(
    SELECT action.id FROM {WITH_ASKER}
    WHERE action.status = 'pending' AND sent_at IS NULL AND {{}}
    ORDER BY action.id FOR NO KEY UPDATE OF action
))
"""
NOTE_ACTIONS = NOTE.format("action.id = ANY(%(actions)s::bigint[])")
# An earlier run's result can be fetched again, and says nothing of what was asked after it.
NOTE_AFTER_RUN = NOTE.format(f"""action.thread_id = %(thread)s
    AND (interrupt_id = ANY(%(interrupts)s::text[]) OR (%(gates)s AND {IS_GATE}))
    AND asker.fence <= (SELECT fence FROM consistency_run WHERE id = %(run)s)""")
# A question from before the latest turn began is open again because that turn was taken back.
OF_TURN = f"""
SELECT action.status, sent_at, asked_by_id, {IS_GATE} AS is_gate,
    CASE WHEN interrupt_id = %(interrupt)s THEN question END AS question
FROM {WITH_ASKER} WHERE action.thread_id = %(thread)s AND asker.fence >= (
    SELECT CASE WHEN begins_turn THEN fence WHEN fence >= %(turn)s THEN %(turn)s ELSE 0 END
    FROM consistency_run WHERE id = %(asker)s
)
ORDER BY action.id
"""


class Waiting(NamedTuple):
    """An open question."""

    action: int
    interrupt_id: str
    is_gate: bool
    # A bare answer may depend on its having been sent, and that is not noted yet.
    needs_note: bool


async def waiting_on(thread: int) -> list[Waiting]:
    return [Waiting(*row) for row in await postgres.fetch(WAITING, thread=thread)]


async def note_sent(questions: Collection[Waiting]) -> None:
    if actions := [each.action for each in questions if each.needs_note]:
        await _note(NOTE_ACTIONS, actions=actions)


async def note_sent_after(run: RunRow, interrupts: Collection[str], *, gates: bool) -> None:
    """With `gates`, the client hears that the graph has stopped, which is all that a gate asks."""
    if interrupts or gates:
        sent = {"interrupts": list(interrupts), "gates": gates}
        # The reply has begun, so it is too late for a 503.
        await postgres.until_it_answers(
            lambda: _note(NOTE_AFTER_RUN, thread=run.thread, run=run.id, **sent)
        )


async def refuse_if_unsent(thread: ThreadRow, reply: Reply) -> None:
    """For a bare answer. The thread's row must be locked."""
    action, question = reply.action, reply.action.question
    # A gate takes no value, so an answer with one repeats no passing of a gate.
    fits_gate = question.is_gate or reply.answer is None
    rows = await postgres.fetch(
        OF_TURN,
        thread=thread.id,
        turn=thread.turn_fence,
        asker=action.asked_by_id,
        interrupt=question.interrupt_id,
    )
    answered = []
    for row in rows:
        # Itself, or an earlier asking of the very same question, whose answer was never used.
        is_same = row.question and payloads.are_same(row.question, action.payload)
        if is_same and row.sent_at:
            return
        if not is_same and row.status == "decided" and (fits_gate or not row.is_gate):
            answered.append(row.asked_by_id)
    # An edit gives a question a new id, and the client may have been sent it under the old one.
    since_answer = takewhile(lambda row: row.status != "decided", rows[::-1])
    is_before_edit = question.place and question.place.get("is_before_edit")
    if is_before_edit and any(row.sent_at for row in since_answer):
        return
    if not answered or await _is_first_of_older_turn(action, answered):
        return
    if question.is_gate:
        raise Conflict(
            f"The thread now waits at {question.interrupt_id}, before {', '.join(question.nodes)}, "
            "and this client has not been told of that gate. This run may be a repeat of an "
            "earlier one, so it was refused. Read the thread's state, then start the run again."
        )
    raise Conflict(
        f"Question {question.interrupt_id} is waiting, and has not been sent to this client. This "
        "answer may be a repeat of an earlier one, so it was not used. Read the thread's state, "
        "then answer again, best by that id."
    )


async def _is_first_of_older_turn(action: OpenAction, answered: list[int]) -> bool:
    """Release 0.1.0 did not record where a turn began, so only the run's order tells."""
    if action.asked_by_id in answered:
        return False
    asker = await run_by_key(action.asked_by_id)
    with salvaging():
        return RunSpec.load(asker.work_order).begins_turn


async def _note(statement: str, **params: Any) -> None:
    try:
        await postgres.fetch(statement, **params)
    except postgres.DatabaseDown as error:
        # A standby still serves reads. A bare answer is later refused, which is safe.
        if not isinstance(error.__cause__, ReadOnlySqlTransaction):
            raise
