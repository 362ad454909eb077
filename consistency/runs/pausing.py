"""Pausing a graph: its runs are still accepted, and those under way finish, but none starts."""

from consistency.runs.models import Graph


def set_paused(graph_id: str, is_paused: bool) -> None:
    Graph.objects.update_or_create(graph_id=graph_id, defaults={"is_paused": is_paused})
