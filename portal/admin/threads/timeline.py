"""One list of what has happened on a thread, newest first, a page at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Model, QuerySet
from langgraph.graph import START

from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.base.langgraph_internals.namespaces import node_names
from consistency.models import Attempt, Effect, PendingAction, Run, StateMigration

PAGE_SIZE = 25
# Entries with the same time must stay on one page, so more are read than are shown.
READ = 3 * PAGE_SIZE
# A step lasts from the checkpoint before it, or from when its worker took the thread over.
STEPS = """
SELECT step.*, wrote.nodes, run.id AS run,
    CASE WHEN parent.fence = step.fence THEN step.at - parent.created_at
        WHEN run.attempt = 1 THEN step.at - run.started_at END AS length
FROM (
    SELECT ns, checkpoint_id, parent_id, source, fence, run_id, created_at AS at
    FROM consistency_checkpoint
    WHERE thread_id = %(thread)s AND NOT is_hidden AND (source <> 'input' OR ns = '')
        AND created_at < coalesce(%(before)s::timestamptz, 'infinity')
    ORDER BY created_at DESC, checkpoint_id DESC LIMIT %(limit)s
) AS step
LEFT JOIN LATERAL (
    SELECT fence, created_at FROM consistency_checkpoint
    WHERE thread_id = %(thread)s AND ns = step.ns AND checkpoint_id = step.parent_id OFFSET 0
) AS parent ON true
LEFT JOIN LATERAL (
    SELECT id, attempt, started_at FROM consistency_run
    WHERE run_id = nullif(step.run_id, '')::uuid AND thread_id = %(thread)s OFFSET 0
) AS run ON true
CROSS JOIN LATERAL (
    SELECT array_agg(DISTINCT node) AS nodes FROM consistency_pendingwrite
    WHERE thread_id = %(thread)s AND ns = step.ns AND checkpoint_id = step.parent_id
        AND fence <= step.fence AND idx >= 0 AND node <> '' AND step.source = 'loop'
) AS wrote
ORDER BY at DESC, checkpoint_id DESC
"""
SOURCES = {"input": "Input received", "update": "State edited", "fork": "Forked"}


@dataclass(frozen=True)
class Entry:
    at: datetime
    # Chooses its wording in `parts/timeline.html`.
    kind: str
    row: Any
    label: str = ""


def timeline_of(
    thread: int, before: datetime | None, may_view: Callable[[type[Model]], bool]
) -> tuple[list[Entry], datetime | None]:
    """A page, and the `before` of the next one if there is more."""

    def latest(kind: str, rows: QuerySet[Any], column: str, needs: type[Model]) -> list[Entry]:
        rows = rows.filter(
            **({f"{column}__lt": before} if before else {f"{column}__isnull": False})
        )
        rows = rows.order_by(f"-{column}", "-pk")[:READ] if may_view(needs) else rows.none()
        return [Entry(getattr(row, column), kind, row) for row in rows]

    runs = Run.objects.filter(thread=thread).defer("order", "outcome", "metadata")
    attempts = Attempt.objects.filter(run__thread=thread).defer("outcome")
    actions = PendingAction.objects.filter(thread=thread).select_related("decision")
    actions = actions.defer("question", "search_text", "decision__detail")
    effects = Effect.objects.filter(thread=thread).only("name", "status", "created_at")
    migrations = (
        StateMigration.objects.filter(thread=thread)
        .select_related("from_shape", "to_shape")
        .only("created_at", "undone_at", "from_shape__version", "to_shape__version")
    )
    steps = run_sync(postgres.fetch(STEPS, thread=thread, before=before, limit=READ))
    # The sort is stable, so entries with the same time keep this order: later events first.
    entries = [
        *latest("accepted", runs.filter(is_edit=False), "created_at", Run),
        *latest("closed", actions, "closed_at", PendingAction),
        *latest("ended", runs, "finished_at", Run),
        *latest("asked", actions, "created_at", PendingAction),
        *latest("attempt", attempts, "ended_at", Run),
        *(Entry(step.at, "step", step, _step_label(step)) for step in steps),
        *latest("effect", effects, "created_at", Effect),
        *latest("migrated", migrations, "created_at", Run),
    ]
    entries.sort(key=lambda each: each.at, reverse=True)
    if len(entries) <= PAGE_SIZE:
        return entries, None
    cut = entries[PAGE_SIZE - 1].at
    return [each for each in entries if each.at >= cut], cut if entries[-1].at < cut else None


def _step_label(step: Any) -> str:
    nodes = ["start" if name == START else name for name in step.nodes or ()]
    # Pure nodes store no writes.
    own = SOURCES.get(step.source) or ", ".join(nodes) or "Step"
    return " / ".join([*node_names(step.ns), own])
