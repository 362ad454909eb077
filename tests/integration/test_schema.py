"""The rules that the database holds by itself."""

import io
import os
import subprocess
import sys

import psycopg
import pytest
from django.core.management import call_command
from psycopg import errors

from consistency.approvals.bare_answers import WAITING
from consistency.base.connections.postgres import TUNING
from consistency.records.threads.rows import BY_NAME
from tests.support.holds import new_thread, sql

RUN = """
INSERT INTO consistency_run (run_id, thread_id, client_id, graph_id, multitask_strategy, metadata,
    searchable_metadata, work_order, is_edit, priority, due_at, status, worker_id, fence)
SELECT gen_random_uuid(), id, client_id, 'graph', 'enqueue', '', '{}', '', false, 0, now(),
    'running', gen_random_uuid(), 1
FROM consistency_thread WHERE id = %s
"""
QUESTION = """
INSERT INTO consistency_pendingaction (thread_id, asked_by_id, interrupt_id, kind, name, question)
SELECT thread_id, id, 'interrupt', 'kind', 'name', '' FROM consistency_run WHERE thread_id = %s
"""
DECISION = """
INSERT INTO consistency_decision (action_id, run_id, verdict, decided_by, detail)
SELECT id, asked_by_id, 'approved', 'admin', '' FROM consistency_pendingaction WHERE thread_id = %s
"""
REQUEST_KEY = """
INSERT INTO consistency_requestkey (client_id, key, fingerprint)
SELECT client_id, 'key', '' FROM consistency_thread WHERE id = %s
"""
SAME_THREAD = """
INSERT INTO consistency_thread (client_id, thread_id, metadata)
SELECT client_id, thread_id, metadata FROM consistency_thread WHERE id = %s
"""
CHANGE_OF_MIND = """
UPDATE consistency_decision SET verdict = 'rejected'
WHERE action_id IN (SELECT id FROM consistency_pendingaction WHERE thread_id = %s)
"""


def update(table, change):
    key = "id" if table == "thread" else "thread_id"
    return f"UPDATE consistency_{table} SET {change} WHERE {key} = %s"


REFUSALS = [
    ("thread_id_per_client", SAME_THREAD),
    ("thread_status_known", update("thread", "status = 'asleep'")),
    ("request_key_per_client", REQUEST_KEY),
    ("one_running_run_per_thread", RUN),
    ("run_fits_its_status", update("run", "status = 'asleep'")),
    ("run_fits_its_status", update("run", "status = 'success'")),
    ("run_fits_its_status", update("run", "finished_at = now()")),
    ("run_fits_its_status", update("run", "ready_at = now()")),
    ("run_fits_its_status", update("run", "fence = NULL")),
    ("run_fits_its_status", update("run", "worker_id = NULL")),
    ("question_open_once", QUESTION),
    ("action_fits_its_status", update("pendingaction", "status = 'decided'")),
    ("action_fits_its_status", update("pendingaction", "closed_at = now()")),
    ("consistency_decision_pkey", DECISION),
    ("immutable", CHANGE_OF_MIND),
]


@pytest.mark.parametrize(("rule", "statement"), REFUSALS, ids=[rule for rule, _ in REFUSALS])
def test_database_refuses_what_breaks_a_rule(database, rule, statement):
    thread = new_thread()
    for insert in (RUN, QUESTION, DECISION, REQUEST_KEY):
        sql(insert, thread)

    try:
        with pytest.raises(errors.IntegrityError, match=rule):
            sql(statement, thread)
    finally:
        # Other tests share this database, and must not find a running run or an open question.
        sql(update("run", "status = 'error', finished_at = now()"), thread)
        sql(update("pendingaction", "status = 'decided', closed_at = now()"), thread)


def test_plans_made_for_empty_tables_go_straight_to_one_thread(servers):
    """A prepared plan stays in use through a burst, until Postgres next gathers statistics."""
    with psycopg.connect(servers.fresh_urls()[0]) as empty:
        empty.execute(TUNING)
        for statement in BY_NAME, WAITING:
            plan = empty.execute(
                f"EXPLAIN {statement}", {"client": 1, "thread": 1, "thread_id": ""}
            )
            assert any("Index Cond" in line and "thread_id" in line for (line,) in plan), statement


def test_no_migration_is_missing(database):
    output = io.StringIO()
    call_command("makemigrations", "--dry-run", stdout=output)
    assert output.getvalue().strip() == "No changes detected"


def test_consistency_imports_without_django():
    script = "import sys, consistency; print([m for m in sys.modules if m.startswith('django')])"
    bare = {"PATH": os.environ["PATH"]}

    done = subprocess.run([sys.executable, "-c", script], env=bare, capture_output=True, text=True)

    assert (done.stdout, done.stderr) == ("[]\n", "")
