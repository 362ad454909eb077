"""Claiming, recovery and cancelling, in a backlog that Postgres has no statistics on yet."""

from functools import partial

from benchmarks.wide.admin import time_page
from benchmarks.wide.api import FIVE_NODES, PENDING, call
from benchmarks.wide.stopwatch import Timing, length
from tests.support.waiting import wait_for

# How many of a backlog's runs are timed.
SAMPLE = 100
# Few, or one claim would take the whole sample, and the rest of a backlog would run beside it.
AT_ONCE = 10
PAUSE = """
INSERT INTO consistency_graph (graph_id, is_paused) VALUES ('chain5', %s)
ON CONFLICT (graph_id) DO UPDATE SET is_paused = excluded.is_paused
"""
# Copies of a real run, spread over new threads.
QUEUE = """
WITH model AS MATERIALIZED (SELECT * FROM consistency_run WHERE id = %s), threads AS (
    INSERT INTO consistency_thread (client_id, thread_id, metadata, status)
    SELECT client_id, gen_random_uuid(), metadata, 'busy' FROM model, generate_series(1, %s)
    RETURNING id
)
INSERT INTO consistency_run (run_id, thread_id, client_id, graph_id, multitask_strategy, metadata,
    searchable_metadata, work_order, is_edit, priority, due_at, ready_at)
SELECT gen_random_uuid(), threads.id, client_id, graph_id, multitask_strategy, metadata, '{}',
    work_order, false, 0, clock_timestamp(), CASE WHEN turn = 1 THEN now() END
FROM model, threads, generate_series(1, %s) AS turn ORDER BY turn
"""
HEADS = """
UPDATE consistency_thread AS thread SET head_run = run.id, is_crowded = %s
FROM consistency_run AS run WHERE run.thread_id = thread.id AND run.id > %s AND ready_at IS NOT NULL
"""
# As a worker leaves them that died a minute ago.
ABANDON = f"""
WITH runs AS (
    UPDATE consistency_run
    SET status = 'running', ready_at = NULL, attempt = 1, priority = 2, worker_id = %s,
        fence = nextval('consistency_fence'), updated_at = now() - interval '1 minute'
    WHERE id IN (
        SELECT id FROM consistency_run WHERE status = 'pending' AND id > %s
        ORDER BY ready_at, id LIMIT {SAMPLE}
    )
    RETURNING id, thread_id, fence
)
UPDATE consistency_thread SET fence = runs.fence, last_run = runs.id
FROM runs WHERE consistency_thread.id = runs.thread_id
"""
DEAD_WORKER = "00000000-0000-0000-0000-000000000001"
# Postgres's own times, from the first run to the last, so that looking costs them nothing.
SPAN = f"""
SELECT extract(epoch FROM max(ended) - min(began))::float * 1000 AS ms
FROM ({{}} ORDER BY ended LIMIT {SAMPLE}) AS sample HAVING count(*) = {SAMPLE}
"""
RECOVERED = SPAN.format(
    "SELECT ended_at AS began, ended_at AS ended FROM consistency_attempt WHERE run_id > %s"
)
FINISHED = SPAN.format(
    """SELECT started_at AS began, finished_at AS ended FROM consistency_run
    WHERE id > %s AND graph_id = 'chain5' AND status = 'success'"""
)
LAST_THREAD = "SELECT thread_id FROM consistency_thread ORDER BY id DESC LIMIT 1"


def time_backlogs(site):
    """With 100,000 threads, each backlog has 10,000 runs. With 1,000, it has only the sample."""
    size = site.threads // 10
    site.wait_until_quiet()
    for worker in site.cluster.workers:
        worker.terminate()
        worker.wait()
    site.cluster.start_worker(env={"INTERLOCK_CONCURRENCY": str(AT_ONCE)})
    _time_backlog(site, "backlog on many threads", size, 1)
    _time_backlog(site, "backlog on one thread", 1, size)


def _time_backlog(site, note, threads, each):
    sql, timed = site.cluster.sql, partial(call, site, note=note)

    def time_span(name, statement):
        (span,) = wait_for(lambda: sql(statement, before), 120, name)
        site.timings[f"{name}  {note}"] = Timing(span.ms, must_stay_flat=True)

    site.wait_until_quiet()
    model = site.ids_of(site.run("chain5", {"n": 0}))["run_key"]
    before = site.value("SELECT max(id) FROM consistency_run")
    sql(PAUSE, True)
    sql(QUEUE, model, threads, each)
    sql(HEADS, each > 1, before)
    last = {"thread_id": site.value(LAST_THREAD)}

    timed("POST /runs/wait", {"n": 9}, FIVE_NODES | {"assistant_id": "nested"})
    timed("POST /threads/{thread_id}/runs", PENDING, FIVE_NODES, ids=last)
    timed("GET /threads/{thread_id}/runs?limit=3", length(3), ids=last)
    timed("GET /metrics", bool)
    for path in ("/admin/", "/admin/locks/", "/admin/consistency/run/"):
        time_page(site, path, note)
    if threads >= SAMPLE:
        sql(ABANDON, DEAD_WORKER, before)
        time_span(f"Recover {SAMPLE} runs", RECOVERED)
    sql(PAUSE, False)
    time_span(f"Claim and finish the first {SAMPLE} runs", FINISHED)
    sql(PAUSE, True)
    wait_for(lambda: not sql("SELECT 1 FROM consistency_run WHERE status = 'running'"), 60)
    timed("POST /runs/cancel", "", {"status": "all"}, repeats=1, limit=None)
    assert not sql("SELECT 1 FROM consistency_run WHERE finished_at IS NULL")
    sql(PAUSE, False)
