"""The flags of a deployed graph: whether it is paused, and whether it has used a policy."""

from consistency.base.connections import postgres
from consistency.records.runs.models import Graph

NOTE_POLICY = """
INSERT INTO consistency_graph (graph_id, has_policy) SELECT %(graph_id)s, true
WHERE NOT EXISTS (SELECT FROM consistency_graph WHERE graph_id = %(graph_id)s AND has_policy)
ON CONFLICT (graph_id) DO UPDATE SET has_policy = true
"""


async def note_policy(graph_id: str) -> None:
    await postgres.fetch(NOTE_POLICY, graph_id=graph_id)


def store_paused(graph_id: str, is_paused: bool) -> None:
    Graph.objects.update_or_create(graph_id=graph_id, defaults={"is_paused": is_paused})
