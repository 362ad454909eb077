"""How long a graph's nodes take and how often they fail, worked out from its latest runs."""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.models import Run
from portal.admin.runs.failures import failed_node
from portal.admin.showing import decoded

RUNS = 200
STEPS_OF_A_RUN = 20
# A step lasts from one checkpoint to the next, so nodes that run side by side share their time.
TIMINGS = """
WITH step AS MATERIALIZED (
    SELECT run.thread_id, run.fence, run.attempt, run.started_at, saved.*
    FROM consistency_run AS run, LATERAL (
        SELECT parent_id, source, created_at FROM consistency_checkpoint
        WHERE thread_id = run.thread_id AND ns = '' AND fence = run.fence
        ORDER BY checkpoint_id DESC LIMIT %(steps)s
    ) AS saved
    WHERE run.id = ANY(%(runs)s::bigint[])
)
SELECT node, count(*) AS steps,
    percentile_disc(0.5) WITHIN GROUP (ORDER BY length) AS median,
    percentile_disc(0.95) WITHIN GROUP (ORDER BY length) AS slow
FROM step, LATERAL (
    SELECT step.created_at - greatest(created_at, step.started_at) AS length
    FROM consistency_checkpoint
    WHERE thread_id = step.thread_id AND ns = '' AND checkpoint_id = step.parent_id
        AND (fence = step.fence OR step.attempt = 1) OFFSET 0
) AS parent, LATERAL (
    SELECT DISTINCT node FROM consistency_pendingwrite
    WHERE thread_id = step.thread_id AND ns = '' AND checkpoint_id = step.parent_id
        AND fence = step.fence AND idx >= 0
) AS wrote
WHERE source = 'loop' GROUP BY node
"""


@dataclass(frozen=True)
class NodeFigures:
    name: str
    failures: int
    steps: int = 0
    median: timedelta | None = None
    # The 95th percentile.
    slow: timedelta | None = None


def figures_of(graph_id: str, nodes: list[str]) -> tuple[int, list[NodeFigures]]:
    """How many runs were read, and each node's figures."""
    # Through the ORM: the best index depends on the graph, and the pool's plans are generic.
    finished = Run.objects.filter(graph_id=graph_id, finished_at__isnull=False, is_edit=False)
    keys = list(finished.order_by("-finished_at").values_list("id", flat=True)[:RUNS])
    failed = Run.objects.filter(id__in=keys).exclude(error_class="").only("outcome")
    failures = Counter(failed_node(decoded(run.outcome)) for run in failed)
    rows = run_sync(postgres.fetch(TIMINGS, runs=keys, steps=STEPS_OF_A_RUN))
    timings = {row.node: row[1:] for row in rows}
    return len(keys), [NodeFigures(name, failures[name], *timings.get(name, ())) for name in nodes]
