"""Adds finished runs up by the minute, so that neither a run nor a chart pays for the counting."""

from consistency.base.connections import postgres
from consistency.records.incidents.counting import DELETE_OLD_COUNTS
from portal.live.topics import Topic, announce
from portal.monitoring.models import BOUNDS
from portal.monitoring.present import OPEN_RUNS

START = """
INSERT INTO portal_tallymark (id, until) SELECT 1, now() - interval '1 day'
WHERE NOT EXISTS (SELECT FROM portal_tallymark) ON CONFLICT DO NOTHING
"""
WITHIN = ", ".join(f"count(*) FILTER (WHERE seconds <= {bound})" for bound in BOUNDS)
SUMMED = ", ".join(f"sum(within[{n + 1}])::bigint" for n in range(len(BOUNDS)))
ADDED = ", ".join(f"old.within[{n + 1}] + excluded.within[{n + 1}]" for n in range(len(BOUNDS)))
# Moving the mark and adding the runs is one statement, so no run is counted twice. The mark stays
# two seconds behind, since a run's `finished_at` is from before its commit.
TALLY = f"""
WITH started AS ({START}), mark AS MATERIALIZED (
    SELECT until AS since, now() - interval '2 s' AS until FROM portal_tallymark
    WHERE id = 1 AND until < now() - interval '6 s' FOR UPDATE SKIP LOCKED
), moved AS (
    UPDATE portal_tallymark SET until = mark.until FROM mark WHERE id = 1
), forgotten AS (
    DELETE FROM portal_tally
    WHERE minute > 'epoch' AND minute < now() - interval '2 days' AND EXISTS (SELECT FROM mark)
), forgotten_incidents AS (
    {DELETE_OLD_COUNTS} AND EXISTS (SELECT FROM mark)
), finished AS (
    SELECT date_trunc('minute', finished_at) AS minute, graph_id, status,
        greatest(0, extract(epoch FROM finished_at - due_at)::float) AS seconds
    FROM consistency_run WHERE NOT is_edit
        AND finished_at > (SELECT since FROM mark) AND finished_at <= (SELECT until FROM mark)
), new (minute, graph_id, runs, failures, seconds, within, queued, queue_age, waiters) AS (
    SELECT minute, graph_id, count(*), count(*) FILTER (WHERE status IN ('error', 'timeout')),
        sum(seconds), ARRAY[{WITHIN}], 0, 0, 0
    FROM finished GROUP BY 1, 2
    UNION ALL
    SELECT date_trunc('minute', now()), graph_id, 0, 0, 0,
        array_fill(0::bigint, ARRAY[{len(BOUNDS)}]), queued, queue_age, waiters
    FROM ({OPEN_RUNS}) AS open WHERE EXISTS (SELECT FROM mark)
)
INSERT INTO portal_tally AS old
    (minute, graph_id, runs, failures, seconds, within, queued, queue_age, waiters)
SELECT slot, graph_id, sum(runs), sum(failures), sum(seconds), ARRAY[{SUMMED}],
    max(queued), max(queue_age), max(waiters)
FROM new, unnest(ARRAY[minute, 'epoch']) AS slot GROUP BY 1, 2
ON CONFLICT (minute, graph_id) DO UPDATE
SET runs = old.runs + excluded.runs, failures = old.failures + excluded.failures,
    seconds = old.seconds + excluded.seconds, within = ARRAY[{ADDED}],
    queued = greatest(old.queued, excluded.queued),
    queue_age = greatest(old.queue_age, excluded.queue_age),
    waiters = greatest(old.waiters, excluded.waiters)
RETURNING 1
"""


async def tally_runs() -> None:
    if await postgres.fetch(TALLY):
        announce(Topic.ACTIVITY)
        announce(Topic.LOCKS)
