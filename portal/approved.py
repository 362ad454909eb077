"""Finding the effects that an action's graph declares. One of them may carry out the action."""

from consistency.base.connections import postgres
from consistency.effects.declaration import Declaration
from portal.deployment import deployments

ACTION = "SELECT thread_id, graph_id FROM consistency_pendingaction WHERE id = %(action)s"


async def find_effects(action: int) -> list[Declaration]:
    row = await postgres.fetch_one(ACTION, action=action)
    deployment = deployments().get(row.graph_id) if row else None
    return await deployment.effects_of(row.thread_id) if deployment else []
