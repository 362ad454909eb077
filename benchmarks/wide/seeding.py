"""Fills a database as a month of heavy use would, by copying a few real rows."""

import hashlib
import uuid

import psycopg

from consistency.records.runs.outcome import Outcome
from portal.monitoring import tallying

RUNS_PER_THREAD = 10
ERRORS = ["TimeoutError", "KeyError", "RateLimitError"]
SEEDED_CHAT = str(uuid.UUID(hashlib.md5(b"7").hexdigest()))

# The real thread that the nth is a copy of. One in 100 has subgraphs.
MODEL = """model.thread_id = CASE WHEN n %% 100 IN (0, 2, 3) THEN %(waiting)s
    WHEN n %% 100 = 5 THEN %(nested)s
    ELSE (ARRAY[%(plain)s, %(greeted)s, %(paid)s])[1 + n %% 3] END"""
# Of each 100 threads, 2 have failed, 2 wait for a decision and 1 has a run in the queue.
# One in 1,000 has an unknown outcome, one is quarantined, and one has a run in progress.
THREADS = f"""
INSERT INTO consistency_thread (id, client_id, thread_id, status, has_failed, metadata,
    searchable_metadata, searchable_values, graph_id, shape_id, created_at, updated_at)
SELECT 1000 + n, (SELECT min(id) FROM consistency_client) + n %% 7 %% 3, md5(n::text)::uuid,
    CASE WHEN n %% 100 < 2 THEN 'error' WHEN n %% 100 < 4 THEN 'interrupted'
        WHEN n %% 100 = 4 THEN 'busy' ELSE 'idle' END,
    n %% 100 < 2, metadata, jsonb_build_object('customer', 'c' || n), jsonb_build_object('n', n),
    graph_id, shape_id, at, at
FROM generate_series(1, %(threads)s) AS n
JOIN consistency_thread AS model ON {MODEL},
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
# The rows of a thread's model, as if its first run had written them.
COPIES = f"""
INSERT INTO {{table}} (thread_id, data, refs, {{columns}})
SELECT run.thread_id, data, refs, {{values}}
FROM generate_series(1, %(threads)s) AS n
JOIN consistency_thread AS model ON model.id <= 1000 AND {MODEL}
JOIN consistency_run AS run ON run.id = (1000 + n) * %(each)s + 1
JOIN {{table}} AS original ON original.thread_id = model.id ORDER BY n
"""
CHECKPOINTS = COPIES.format(
    table="consistency_checkpoint",
    columns="ns, checkpoint_id, fence, run_id, shape_id, parent_id, source, created_at",
    values="""ns, checkpoint_id, original.fence, run.run_id, original.shape_id, parent_id, source,
        run.created_at""",
)
WRITES = COPIES.format(
    table="consistency_pendingwrite",
    columns="ns, checkpoint_id, fence, run_id, shape_id, task_id, task_path, idx, node, channel",
    values="""ns, checkpoint_id, original.fence, run.run_id, original.shape_id, task_id, task_path,
        idx, node, channel""",
)
BLOBS = COPIES.format(table="consistency_blob", columns="digest", values="digest")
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
USES = """
INSERT INTO consistency_effectuse
    (thread_id, position, label, digest, ordinal, effect_id, run_id, is_open)
SELECT effect.thread_id, position, label, digest, ordinal, effect.id, effect.run_id,
    status = 'unknown'
FROM consistency_effect AS effect, consistency_effectuse WHERE effect.thread_id > 1000
"""
# Each payment had its approval.
DECISIONS = """
WITH decided AS (
    INSERT INTO consistency_pendingaction (thread_id, asked_by_id, interrupt_id, kind, name,
        question, graph_id, search_text, status, created_at, closed_at)
    SELECT effect.thread_id, run_id - 1, interrupt_id, model.kind, model.name, question, graph_id,
        search_text, model.status, effect.created_at, effect.created_at
    FROM consistency_effect AS effect, consistency_pendingaction AS model
    WHERE effect.thread_id > 1000 AND model.status = 'decided' RETURNING id, asked_by_id
)
INSERT INTO consistency_decision (action_id, run_id, verdict, decided_by, detail)
SELECT id, asked_by_id + 1, verdict, decided_by, detail FROM decided, consistency_decision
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
# Ten to a namespace.
STORE_ITEMS = """
INSERT INTO portal_storeitem (client_id, namespace, key, value, searchable_value, updated_at)
SELECT client_id, '.users.u' || (n - 1) / 10 || '.', 'k' || n, value,
    jsonb_build_object('n', n, 'text', md5(n::text)), now() - interval '1 s' * (%(threads)s - n)
FROM portal_storeitem, generate_series(1, %(threads)s) AS n
"""
ASSISTANTS = """
WITH added AS (
    INSERT INTO portal_assistant (client_id, assistant_id, version)
    SELECT 1, gen_random_uuid(), 1 FROM generate_series(3, %(threads)s / 10) RETURNING id
)
INSERT INTO portal_assistantversion
    (assistant_id, version, graph_id, name, details, searchable_metadata)
SELECT added.id, 1, graph_id, 'Seeded ' || added.id, details, jsonb_build_object('n', added.id)
FROM added, portal_assistantversion
"""
CRONS = """
INSERT INTO portal_cron (client_id, cron_id, key_id, assistant_id, schedule, timezone, enabled,
    payload, searchable_metadata, next_run_date)
SELECT client_id, gen_random_uuid(), key_id, assistant_id, schedule, timezone, enabled, payload,
    jsonb_build_object('n', n), next_run_date
FROM portal_cron, generate_series(1, %(threads)s / 10) AS n
"""
REQUEST_KEYS = """
INSERT INTO consistency_requestkey (client_id, key, fingerprint, thread_id, run_id, created_at)
SELECT client_id, thread_id, sha256(''), id, last_run, created_at FROM consistency_thread
WHERE id > 1000
"""
# One about each thread's last run. The destination is off, so nothing is ever sent.
NOTICES = """
WITH destination AS (
    INSERT INTO portal_destination (name, channel, is_active, secret)
    VALUES ('Operators', 'email', false, '') RETURNING id
)
INSERT INTO portal_notice (destination_id, event, subject, status, due_at, tries, finished_at)
SELECT destination.id, 'run.finished', 'run ' || run_id,
    CASE WHEN run.id %% 10000 = 0 THEN 'failed' ELSE 'delivered' END, NULL, 1, now()
FROM destination, consistency_run AS run WHERE run.id > 1000 AND run.id %% %(each)s = 0
"""
# As many again, each with the detail of a real approval. A trigger adds them to the chain.
AUDIT_ENTRIES = """
WITH model AS MATERIALIZED (
    SELECT * FROM consistency_auditentry JOIN consistency_auditdetail ON entry_id = id
    WHERE event = 'action.approved'
), added AS (
    INSERT INTO consistency_auditentry
        (at, actor, event, subject, client, thread_id, detail_digest, digest)
    SELECT thread.created_at, actor, event, named, client, thread.thread_id, detail_digest, sha256(
        jsonb_build_array(actor, event, named, client, thread.thread_id)::text::bytea
            || detail_digest)
    FROM model, consistency_thread AS thread, concat('action ', 1000000 + thread.id) AS named
    WHERE thread.id > 1000 RETURNING id
)
INSERT INTO consistency_auditdetail (entry_id, salt, data)
SELECT added.id, salt, data FROM added, model
"""
RULE = """
INSERT INTO consistency_rule (name, is_active, graph_id, action, field, comparison, value, "group",
    approvals, escalate_to)
VALUES ('Large refunds', false, 'retired', '', '', '>', '', '', 2, '')
"""
WITHOUT_TRIGGERS = [
    *(THREADS, RUNS, HEADS, EFFECTS, USES, DECISIONS, ACTIONS, QUARANTINES, ATTEMPTS, SEQUENCES),
    *(CHECKPOINTS, WRITES, BLOBS, STORE_ITEMS, ASSISTANTS, CRONS, REQUEST_KEYS, NOTICES, RULE),
]


def seed(site):
    """Ten runs to a thread. The workers are killed, or they would empty the queue."""
    _make_real_rows(site)
    for worker in site.cluster.workers:
        site.cluster.kill(worker)
    outcomes = [Outcome.failed(name, "The provider did not answer.").dump() for name in ERRORS]
    params = {"each": RUNS_PER_THREAD, "errors": ERRORS, "outcomes": outcomes}
    params |= site.real | {"threads": site.threads}
    with psycopg.connect(site.cluster.database_url, autocommit=True) as database:
        # Without triggers, and so without a foreign key check for each row.
        database.execute("SET session_replication_role = replica; SET work_mem = '256MB'")
        database.execute("INSERT INTO consistency_client (name) VALUES ('shop'), ('support')")
        for statement in WITHOUT_TRIGGERS:
            database.execute(statement, params)
        database.execute("RESET session_replication_role; SET enable_seqscan = off")
        database.execute(AUDIT_ENTRIES)
        database.execute("DELETE FROM portal_storeitem WHERE key = 'model'")
        database.execute("TRUNCATE portal_tally, portal_tallymark")
        database.execute(tallying.START)
        database.execute(tallying.TALLY)
        database.execute("VACUUM ANALYZE")


def _make_real_rows(site):
    """With 100,000 threads, `chat` has 1,000 messages and `long` has 5,000 steps."""
    refund, hello = {"given": {"customer": "Sam"}}, [{"role": "user", "content": "Hello"}]
    chat = site.run("chat", {"messages": hello})
    site.real = {
        "plain": site.run("chain5", {"n": 0}),
        "chat": site.run("chat", {"messages": hello * (site.threads // 100 - 3)}, chat),
        "greeted": site.run("chat", {"messages": hello}),
        "nested": site.run("nested", {"n": 0}),
        "paid": site.run("refunds", refund),
        "waiting": site.run("refunds", refund),
        "long": site.run("long", {"left": site.threads // 20, "label": "long"}),
    }
    site.operator.decide(site.real["paid"], "approve")
    site.sdk.store.put_item(["users"], "model", {"n": 0})
    site.sdk.assistants.create("chat")
    site.sdk.crons.create("chain5", schedule="0 0 1 1 *", input={"n": 0})
