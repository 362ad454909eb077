"""Opening and closing pending actions. Whoever changes them holds their thread's row lock."""

from dataclasses import dataclass

from consistency.approvals.kinds import kind_of
from consistency.approvals.question import Question
from consistency.connections import postgres

OPEN = """
SELECT id, asked_by_id, interrupt_id, question FROM consistency_pendingaction
WHERE thread_id = %(thread)s AND status = 'pending' ORDER BY id
"""
# Open, or decided with the answer still on its way to the graph.
UNDELIVERED = """
SELECT id, interrupt_id, question, true AS is_open FROM consistency_pendingaction
WHERE thread_id = %(thread)s AND status = 'pending'
UNION ALL
SELECT action.id, action.interrupt_id, action.question, false
FROM consistency_run AS run
JOIN consistency_decision AS decision ON decision.run_id = run.id
JOIN consistency_pendingaction AS action ON action.id = decision.action_id
WHERE run.thread_id = %(thread)s AND run.finished_at IS NULL
"""
ASK = """
INSERT INTO consistency_pendingaction (thread_id, asked_by_id, interrupt_id, kind, name, question)
VALUES (%(thread)s, %(run)s, %(interrupt_id)s, %(kind)s, %(name)s, %(question)s)
"""
SUPERSEDE = """
UPDATE consistency_pendingaction SET status = 'superseded', closed_at = now()
WHERE thread_id = %(thread)s AND status = 'pending' AND id <> ALL(%(kept)s::bigint[])
"""
# Not if the run made way for another, which would then have to wait for the answer.
ASK_AGAIN = """
INSERT INTO consistency_pendingaction (thread_id, asked_by_id, interrupt_id, kind, name, question)
SELECT thread_id, asked_by_id, interrupt_id, kind, name, question
FROM consistency_decision AS decision
JOIN consistency_pendingaction AS action ON action.id = decision.action_id
WHERE decision.run_id = %(run)s AND NOT EXISTS (
    SELECT FROM consistency_run WHERE thread_id = action.thread_id AND finished_at IS NULL
        AND id > %(run)s AND multitask_strategy IN ('interrupt', 'rollback')
)
ON CONFLICT DO NOTHING
"""


@dataclass(frozen=True)
class OpenAction:
    id: int
    asked_by: int
    question: Question


async def open_actions(thread: int) -> list[OpenAction]:
    rows = await postgres.fetch(OPEN, thread=thread)
    return [OpenAction(row.id, row.asked_by_id, Question.load(row.question)) for row in rows]


async def open_interrupt_ids(thread: int) -> set[str]:
    return {row.interrupt_id for row in await postgres.fetch(OPEN, thread=thread)}


async def record_questions(thread: int, run: int, questions: list[Question]) -> None:
    """Make the open actions match what the graph waits for, now that `run` has finished."""
    undelivered = await postgres.fetch(UNDELIVERED, thread=thread)
    earlier = {row.interrupt_id: row for row in undelivered}
    kept, new = [], []
    for question in questions:
        row = earlier.get(question.interrupt_id)
        # A node runs again when its sibling is answered, and may then ask something different.
        if row and (not row.is_open or row.question == question.dump()):
            kept.append(row.id)
        else:
            new.append(question)
    if len(kept) < len(undelivered):
        await postgres.fetch(SUPERSEDE, thread=thread, kept=kept)
    for question in new:
        kind = kind_of(question)
        await postgres.fetch(
            ASK,
            thread=thread,
            run=run,
            interrupt_id=question.interrupt_id,
            kind=kind.key,
            name=kind.name,
            question=question.dump(),
        )


async def supersede_all(thread: int) -> None:
    await postgres.fetch(SUPERSEDE, thread=thread, kept=[])


async def ask_again(run: int) -> None:
    """The run was cancelled before it used its answers, so their questions are open anew."""
    await postgres.fetch(ASK_AGAIN, run=run)
