"""Noting, as an action is approved, which of its graph's effects are due to carry it out."""

from consistency import payloads
from consistency.approvals.kinds import kind_of
from consistency.approvals.listeners import Change
from consistency.approvals.question import Question
from consistency.connections import postgres
from consistency.unfinished.due import note_approval
from portal.deployment import deployments

APPROVED = """
SELECT id, thread_id, graph_id, question, detail FROM consistency_pendingaction AS action
JOIN consistency_decision ON action_id = action.id
WHERE id = ANY(%(actions)s::bigint[])
"""


async def note_due_effects(change: Change, actions: list[int]) -> None:
    for row in await postgres.fetch(APPROVED, actions=actions) if change == Change.APPROVED else ():
        deployment = deployments().get(row.graph_id)
        kind, answer = kind_of(Question.load(row.question)), payloads.load(row.detail)["answer"]
        effects = await deployment.effects_of(row.thread_id) if deployment else []
        await note_approval(row.thread_id, row.id, kind, answer, effects)
