"""Current counts of runs, workers and waiting work, for the overview page and Prometheus."""

from typing import Any

from consistency.base.connections import postgres
from consistency.unfinished.listed import UNFINISHED

# Seconds without a heartbeat after which a worker counts as silent. It sends two a second.
SILENT_AFTER = 3

# A run is queued while it waits for a worker, and a waiter while another run holds its thread.
OPEN_RUNS = """
SELECT graph_id, count(*) FILTER (WHERE status = 'running') AS running,
    count(*) FILTER (WHERE status = 'pending') AS pending,
    count(*) FILTER (WHERE ready_at <= now()) AS queued,
    greatest(0, extract(epoch FROM now() - min(ready_at))::float) AS queue_age,
    count(*) FILTER (WHERE status = 'pending' AND due_at <= now() AND thread_id IN (
        SELECT thread_id FROM consistency_run WHERE status = 'running'
    )) AS waiters
FROM consistency_run WHERE finished_at IS NULL GROUP BY 1
"""
NEEDS = f"""
WITH heard AS (
    SELECT * FROM consistency_worker WHERE heartbeat_at > now() - interval '{SILENT_AFTER} s'
)
SELECT (SELECT count(*) FROM consistency_pendingaction WHERE closed_at IS NULL) AS approvals,
    (SELECT created_at FROM consistency_pendingaction WHERE closed_at IS NULL ORDER BY id LIMIT 1)
        AS oldest_approval,
    (SELECT count(*) FROM consistency_effect WHERE status = 'unknown') AS unknown_outcomes,
    (SELECT count(DISTINCT action_id) {UNFINISHED}) AS unfinished,
    (SELECT count(*) FROM consistency_quarantine) AS quarantined,
    (SELECT count(*) FROM consistency_thread WHERE status = 'error') AS failed_threads,
    (SELECT count(*) FROM consistency_graph WHERE is_paused) AS paused_graphs,
    (SELECT count(*) FROM heard WHERE is_consuming AND NOT is_spare) AS workers,
    (
        SELECT count(*) FROM consistency_run
        WHERE status = 'running' AND worker_id NOT IN (SELECT id FROM heard)
    ) AS silent_locks,
    now()
"""


async def open_runs() -> list[Any]:
    """One row of counts for each graph that has unfinished runs."""
    return await postgres.fetch(OPEN_RUNS)


async def needs() -> Any:
    return await postgres.fetch_one(NEEDS)
