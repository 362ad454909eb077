"""What operators, deadlines and migrations change in an action that stays open."""

from django.db.models.functions import Lower

from consistency.approvals.actions import OpenAction
from consistency.approvals.models import PendingAction
from consistency.approvals.needs import Operator
from consistency.base.connections import postgres
from consistency.base.eras import MAY_ACT

THREAD = "SELECT thread_id FROM consistency_pendingaction WHERE id = %(action)s"
APPROVE = """
INSERT INTO consistency_approval (action_id, revision, operator_id, operator, groups, age)
VALUES (%(action)s, %(revision)s, %(id)s, %(name)s, %(groups)s::text[], %(age)s)
ON CONFLICT DO NOTHING
"""
EDIT = """
UPDATE consistency_pendingaction
SET revision = revision + 1, edited_answer = %(answer)s, edited_proposals = %(proposals)s
WHERE id = %(action)s
"""
CLAIM = "UPDATE consistency_pendingaction SET claimed_by = %(by)s WHERE id = %(action)s"
# Moving `review_at` forward claims these rows, so that no other worker takes them. If this worker
# then fails to review an action, the action comes due again.
TAKE_DUE = f"""
UPDATE consistency_pendingaction SET review_at = now() + interval '10 s' WHERE id = ANY(ARRAY(
    SELECT id FROM consistency_pendingaction WHERE status = 'pending' AND review_at <= now()
        AND {MAY_ACT}
    ORDER BY review_at LIMIT 50 FOR NO KEY UPDATE SKIP LOCKED
)) RETURNING id
"""
# Matches on the question, not the id: after a refused run, it is open again under a new id.
REPLACE_QUESTIONS = """
UPDATE consistency_pendingaction AS stored
SET question = new.question, name = new.name, revision = revision + is_revised::int,
    edited_answer = CASE WHEN NOT is_revised THEN edited_answer END
FROM json_to_recordset(%(rows)s::json)
    AS new(thread bigint, was bytea, question bytea, name text, is_revised bool)
WHERE stored.thread_id = thread AND stored.question = was
"""


async def thread_of(action: int) -> int | None:
    """The thread to lock before the action is changed."""
    row = await postgres.fetch_one(THREAD, action=action)
    return row.thread_id if row else None


async def add_approval(action: OpenAction, revision: int, operator: Operator) -> None:
    who = vars(operator) | {"groups": list(operator.groups), "age": action.age}
    await postgres.fetch(APPROVE, action=action.id, revision=revision, **who)


async def store_edit(action: int, answer: bytes, proposals: bytes) -> None:
    await postgres.fetch(EDIT, action=action, answer=answer, proposals=proposals)


async def set_claimed_by(action: int, by: str) -> None:
    await postgres.fetch(CLAIM, action=action, by=by)


async def take_due_for_review() -> list[int]:
    return [row.id for row in await postgres.fetch(TAKE_DUE)]


async def replace_questions(rows_json: str) -> None:
    await postgres.fetch(REPLACE_QUESTIONS, rows=rows_json)


def clear_search_text() -> None:
    PendingAction.objects.update(search_text=Lower("name"))
