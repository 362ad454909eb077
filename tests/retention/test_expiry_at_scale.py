"""`pytest -m soak -s` on this file prints what sweeps cost. `THREADS` sets the size."""

import os
import time

import pytest

from portal.graphs.options import Options
from portal.retention.sweep import expire
from tests.support.holds import StoredThread, sql

pytestmark = [pytest.mark.usefixtures("database"), pytest.mark.soak, pytest.mark.timeout(1800)]

THREADS = int(os.environ.get("THREADS", 100_000))
# Each has ten runs. Their ages are 0.5, 1.5 and so on to 99.5 days, half a day from any limit.
FILL = """
WITH threads AS (
    INSERT INTO consistency_thread
        (client_id, thread_id, metadata, graph_id, last_run, created_at, updated_at)
    SELECT client_id, 't' || n, '', 'scale', -10 * n, at, at
    FROM consistency_thread, generate_series(1, %s) AS n,
        LATERAL (SELECT now() - interval '1 day' * (99.5 - (n - 1) * 100 / %s) AS at) AS made
    WHERE id = %s RETURNING *
)
INSERT INTO consistency_run (id, run_id, thread_id, client_id, graph_id, status, multitask_strategy,
    metadata, searchable_metadata, work_order, is_edit, priority, due_at, finished_at)
SELECT last_run - turn, gen_random_uuid(), id, client_id, graph_id, 'success', 'enqueue', '', '{}',
    '', false, 2, updated_at, updated_at
FROM threads, generate_series(0, 9) AS turn
"""


async def sweep(what, **limits):
    options = Options.model_validate({"graphs": {"scale": {"retention": limits}}})
    began = time.perf_counter()
    report = await expire(options)
    print(f"{what}: {time.perf_counter() - began:.3f} s, {dict(+report.counts)}")
    assert not report.failures
    return dict(+report.counts)


async def test_sweeps_among_a_million_runs():
    sql(FILL, THREADS, THREADS, StoredThread().key)
    sql("VACUUM ANALYZE")

    assert await sweep("First, with no limits") == {}
    assert await sweep("No limits") == {}
    assert await sweep("Nothing old enough", thread_days=101, run_days=101) == {}
    assert await sweep("A day's threads", thread_days=99) == {"threads": THREADS // 100}
    assert await sweep("Old runs", run_days=30) == {"runs": THREADS * 69 // 100 * 9}
    sql("VACUUM ANALYZE")
    assert await sweep("Past the runs that stay", run_days=30) == {}
