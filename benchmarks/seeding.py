"""Fills a database as a month of heavy use would, by copying a few real rows."""

from dataclasses import dataclass
from pathlib import Path

import psycopg

from consistency.runs.order import Outcome
from portal.monitoring import tallying
from tests.support.browser import Operator

# The cluster must serve these graphs.
CONFIG = Path(__file__).with_name("pages.json")
RUNS_PER_THREAD = 10
LONGEST_CHAT = 1_000
ERRORS = ["TimeoutError", "KeyError", "RateLimitError"]

# Of each 100 threads, 2 have failed, 2 wait for a decision and 1 has a run in the queue.
# One in 1,000 has an unknown outcome, one is quarantined, and one has a run in progress.
THREADS = """
INSERT INTO consistency_thread (id, client_id, thread_id, status, has_failed, metadata,
    searchable_metadata, graph_id, shape_id, created_at, updated_at)
SELECT 1000 + n, (SELECT min(id) FROM consistency_client) + n %% 7 %% 3, md5(n::text)::uuid,
    CASE WHEN n %% 100 < 2 THEN 'error' WHEN n %% 100 < 4 THEN 'interrupted'
        WHEN n %% 100 = 4 THEN 'busy' ELSE 'idle' END,
    n %% 100 < 2, metadata, jsonb_build_object('customer', 'c' || n), graph_id, shape_id, at, at
FROM generate_series(1, %(threads)s) AS n
JOIN consistency_thread AS model ON model.thread_id = CASE WHEN n %% 100 IN (0, 2, 3)
    THEN %(waiting)s ELSE (ARRAY[%(plain)s, %(chat)s, %(paid)s])[1 + n %% 3] END,
LATERAL (SELECT now() - interval '30 days' * (1 - n::float / %(threads)s) AS at) AS made
ORDER BY n
"""
RUNS = """
INSERT INTO consistency_run (id, run_id, thread_id, client_id, graph_id, status, multitask_strategy,
    metadata, searchable_metadata, work_order, is_edit, priority, attempt, worker_id, fence,
    outcome, error_class, due_at, ready_at, created_at, updated_at, started_at, finished_at)
SELECT key, gen_random_uuid(), thread.id, thread.client_id, thread.graph_id, fate,
    multitask_strategy, model.metadata, jsonb_build_object('order', 'o' || key), work_order, false,
    CASE WHEN fate = 'pending' THEN 0 ELSE 2 END, (fate <> 'pending')::int,
    CASE WHEN fate <> 'pending' THEN model.worker_id END, CASE WHEN fate <> 'pending' THEN key END,
    CASE WHEN fate = 'error' THEN (%(outcomes)s::bytea[])[1 + thread.id %% 3] END,
    CASE WHEN fate = 'error' THEN (%(errors)s::text[])[1 + thread.id %% 3] ELSE '' END,
    at, CASE WHEN fate = 'pending' THEN at END, at, at,
    CASE WHEN fate <> 'pending' THEN at + interval '0.2 s' * random() END,
    CASE WHEN fate IN ('success', 'error') THEN at + interval '1 s' * (0.2 + 4 * random() ^ 3) END
FROM consistency_thread AS thread JOIN (
    SELECT DISTINCT ON (graph_id) * FROM consistency_run ORDER BY graph_id, id
) AS model USING (graph_id), generate_series(1, %(each)s) AS turn, LATERAL (
    SELECT thread.id * %(each)s + turn AS key,
        thread.created_at - interval '5 s' * (1 + %(each)s - turn) AS at,
        CASE WHEN turn < %(each)s THEN 'success' WHEN thread.has_failed THEN 'error'
            WHEN thread.id %% 1000 = 4 THEN 'running'
            WHEN thread.status = 'busy' THEN 'pending' ELSE 'success' END AS fate
) AS made
WHERE thread.id > 1000 ORDER BY key
"""
HEADS = """
UPDATE consistency_thread
SET last_run = id * %(each)s + %(each)s - (status = 'busy' AND id %% 1000 <> 4)::int,
    head_run = CASE WHEN status = 'busy' THEN id * %(each)s + %(each)s END,
    fence = CASE WHEN id %% 1000 = 4 THEN id * %(each)s + %(each)s END,
    is_crowded = status = 'interrupted'
WHERE id > 1000
"""
ACTIONS = """
INSERT INTO consistency_pendingaction (thread_id, asked_by_id, interrupt_id, kind, name, question,
    graph_id, search_text, created_at)
SELECT thread.id, last_run, interrupt_id, kind, name, question, model.graph_id, search_text,
    thread.created_at
FROM consistency_thread AS thread, consistency_pendingaction AS model
WHERE thread.id > 1000 AND thread.status = 'interrupted' AND model.status = 'pending'
"""
EFFECTS = """
INSERT INTO consistency_effect (client_id, kind, name, provider_key, arguments, ttl, status, result,
    thread_id, run_id, node, fence, sender, created_at, finished_at)
SELECT thread.client_id, kind, name, gen_random_uuid(), arguments, model.ttl,
    CASE WHEN thread.id %% 1000 = 0 THEN 'unknown' ELSE 'done' END, result,
    thread.id, last_run, node, last_run, gen_random_uuid(), thread.created_at, thread.created_at
FROM consistency_thread AS thread, consistency_effect AS model
WHERE thread.id > 1000 AND thread.graph_id = 'refunds' AND thread.status <> 'busy'
"""
QUARANTINES = """
INSERT INTO consistency_quarantine (thread_id, shape_id, error, message, traceback)
SELECT id, shape_id, 'StateMismatch', 'The field `budget` is missing.', ''
FROM consistency_thread WHERE id > 1000 AND id %% 1000 = 1
"""
ATTEMPTS = """
INSERT INTO consistency_attempt (run_id, number, worker_id, cause, ended_at)
SELECT id, 1, worker_id, 'crash', started_at FROM consistency_run
WHERE id %% 500 = 0 AND finished_at IS NOT NULL
"""
SEQUENCES = """
SELECT setval('consistency_thread_id_seq', (SELECT max(id) FROM consistency_thread)),
    setval('consistency_run_id_seq', max(id)), setval('consistency_fence', max(id))
FROM consistency_run
"""


@dataclass(frozen=True)
class RealThreads:
    """Only these have checkpoints."""

    plain: str
    chat: str
    paid: str
    waiting: str
    long: str


def seed(cluster, threads=100_000, steps=5_000):
    """Ten runs to a thread. The workers are killed, or they would empty the queue."""
    real = _run_real_threads(cluster, steps)
    for worker in cluster.workers:
        cluster.kill(worker)
    outcomes = [Outcome.failed(name, "The provider did not answer.").dump() for name in ERRORS]
    params = {"threads": threads, "each": RUNS_PER_THREAD, "errors": ERRORS, "outcomes": outcomes}
    with psycopg.connect(cluster.database_url, autocommit=True) as database:
        # Without triggers, and so without a foreign key check for each row.
        database.execute("SET session_replication_role = replica; SET work_mem = '256MB'")
        database.execute("INSERT INTO consistency_client (name) VALUES ('shop'), ('support')")
        for statement in THREADS, RUNS, HEADS, ACTIONS, EFFECTS, QUARANTINES, ATTEMPTS, SEQUENCES:
            database.execute(statement, params | vars(real))
        database.execute("TRUNCATE portal_tally, portal_tallymark")
        database.execute(tallying.START)
        database.execute(tallying.TALLY)
        database.execute("VACUUM ANALYZE")
    return real


def _run_real_threads(cluster, steps):
    def run(graph, given):
        thread = cluster.new_thread()
        body = {"assistant_id": graph, "input": given, "config": {"recursion_limit": steps + 10}}
        cluster.http.post(f"/threads/{thread}/runs/wait", json=body, timeout=900).raise_for_status()
        return thread

    refund = {"given": {"customer": "Sam"}}
    real = RealThreads(
        plain=run("chain5", {"n": 0}),
        chat=run("chat", {"messages": [{"role": "user", "content": "Hello"}] * LONGEST_CHAT}),
        paid=run("refunds", refund),
        waiting=run("refunds", refund),
        long=run("long", {"left": steps, "label": "long"}),
    )
    Operator(cluster).decide(real.paid, "approve")
    return real
