"""Pausing a graph: its runs are still accepted, and those under way finish, but none starts."""

from django.db import transaction

from consistency.records.audit import log
from consistency.records.runs.graphs import store_paused


@transaction.atomic
def set_paused(graph_id: str, is_paused: bool, by: str) -> None:
    store_paused(graph_id, is_paused)
    log.record_with_orm(by, "graph.paused" if is_paused else "graph.resumed", f"graph {graph_id}")
