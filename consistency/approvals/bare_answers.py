"""Keeps a bare answer, which names no question, from answering one that the client never saw.

A bare `resume`, or a run with no input at a static gate, looks the same when it is sent twice. So
after a turn's first answer, a bare answer is accepted only for a question that has been sent to the
client. `sent_at` is stored before the question goes out, since the answer may come at once.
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
# If a turn's first run asks just one question, no earlier answer can be repeated: skip `sent_at`.
WAITING = f"""
SELECT action.id, interrupt_id, {IS_GATE}, sent_at IS NULL AND (NOT asker.begins_turn OR EXISTS (
    SELECT FROM consistency_pendingaction WHERE asked_by_id = asker.id AND id <> action.id
)) AS needs_note
FROM {WITH_ASKER} WHERE action.thread_id = %(thread)s AND action.status = 'pending'
"""
# Rows are locked in id order, so that two concurrent searches cannot deadlock.
NOTE = f"""
UPDATE consistency_pendingaction SET sent_at = now() WHERE id = ANY(ARRAY(
    SELECT action.id FROM {WITH_ASKER}
    WHERE action.status = 'pending' AND sent_at IS NULL AND {{}}
    ORDER BY action.id FOR NO KEY UPDATE OF action
))
"""
NOTE_ACTIONS = NOTE.format("action.id = ANY(%(actions)s::bigint[])")
# A client can fetch an old run's result again. That does not send it the questions of later runs.
NOTE_AFTER_RUN = NOTE.format(f"""action.thread_id = %(thread)s
    AND (interrupt_id = ANY(%(interrupts)s::text[]) OR (%(gates)s AND {IS_GATE}))
    AND asker.fence <= (SELECT fence FROM consistency_run WHERE id = %(run)s)""")
# The turn's actions. If the question is older than the latest turn, that turn was undone.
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
    # `sent_at` is not set yet, and a bare answer may depend on it.
    needs_note: bool


async def waiting_on(thread: int) -> list[Waiting]:
    return [Waiting(*row) for row in await postgres.fetch(WAITING, thread=thread)]


async def note_sent(questions: Collection[Waiting]) -> None:
    if actions := [each.action for each in questions if each.needs_note]:
        await _note(NOTE_ACTIONS, actions=actions)


async def note_sent_after(run: RunRow, interrupts: Collection[str], *, gates: bool) -> None:
    """Mark questions as sent. `gates` means that the client is told that the graph has stopped."""
    if interrupts or gates:
        sent = {"interrupts": list(interrupts), "gates": gates}
        # The HTTP response has begun, so it is too late for a 503.
        await postgres.until_it_answers(
            lambda: _note(NOTE_AFTER_RUN, thread=run.thread, run=run.id, **sent)
        )


async def refuse_if_unsent(thread: ThreadRow, reply: Reply) -> None:
    """Refuse a bare answer that may be a repeat. The thread's row must be locked."""
    action, question = reply.action, reply.action.question
    # A gate takes no value, so an answer with a value cannot be a repeated request to pass a gate.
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
        # This action, or an earlier action for the same question whose answer was never used.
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
    """Release 0.1.0 did not record where a turn began, so read that from the run's spec."""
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
