"""`make backfill`: 50,000 paused threads, or `$BACKFILL_THREADS`. It prints what it measures."""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.waiting import wait_for
from tests.versions.rollout import NEW, Rollout

THREADS = int(os.environ.get("BACKFILL_THREADS", 50_000))
CLIENTS = 4
SHIFT = "n * 1000"
# In a new database, keys below 1,000 belong to the threads that are copied.
COPIES = {
    "thread": {
        "id": f"id + {SHIFT}",
        "thread_id": "gen_random_uuid()",
        "last_run": f"last_run + {SHIFT}",
    },
    "run": {"id": f"id + {SHIFT}", "run_id": "gen_random_uuid()"},
    "pendingaction": {"id": f"id + {SHIFT}", "asked_by_id": f"asked_by_id + {SHIFT}"},
    "checkpoint": {},
    "pendingwrite": {},
    "blob": {},
}
COLUMNS = """
SELECT column_name FROM information_schema.columns WHERE table_name = %s AND is_generated = 'NEVER'
"""


def copy_threads(cluster, copies):
    for name, changed in COPIES.items():
        table, changed = f"consistency_{name}", {"thread_id": f"thread_id + {SHIFT}"} | changed
        columns = [f'"{row.column_name}"' for row in cluster.sql(COLUMNS, table)]
        values = [changed.get(each.strip('"'), each) for each in columns]
        cluster.sql(
            f"INSERT INTO {table} ({', '.join(columns)}) "
            f"SELECT {', '.join(values)} FROM {table}, generate_series(1, {copies}) AS n"
        )
        if "id" in changed:
            cluster.sql(
                f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}"
            )
    cluster.sql("ANALYZE")


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_threads_are_backfilled_once_under_load_with_a_kill_midway(servers, tmp_path):
    with Rollout(servers, tmp_path) as cluster:
        cluster.paused(5)
        copy_threads(cluster, THREADS - 1)
        cluster.kill(cluster.workers[0])
        first = cluster.add_new_processes()
        began = time.monotonic()
        assert cluster.state("rehearse")[1]["fine"] == THREADS
        print(f"Rehearsed {THREADS:,} threads in {time.monotonic() - began:.0f} s, with start-up.")

        threads = cluster.sql("SELECT thread_id FROM consistency_thread ORDER BY md5(id::text)")
        waiting, is_over = iter([row.thread_id for row in threads]), threading.Event()

        def answer_threads():
            answered = 0
            for thread in itertools.takewhile(lambda _: not is_over.is_set(), waiting):
                values = cluster.new_sdk.runs.wait(thread, "payments", command={"resume": True})
                assert sorted(values["paid"], key=str) == [[3, 500], "priced"]
                answered += 1
            return answered

        with ThreadPoolExecutor(CLIENTS) as pool:
            assert cluster.state("migrate", "--no-wait", "--rate", "100000")[0] == 0
            watch("Alone", cluster, first, lambda row: row.migrated >= THREADS * 0.3)
            clients = [pool.submit(answer_threads) for _ in range(CLIENTS)]
            try:
                watch("Under load", cluster, first, lambda row: row.migrated >= THREADS * 0.55)
                cluster.kill(first)
                assert cluster.backfill().status == "running"
                second = cluster.start_worker(env=NEW)
                watch("After the kill", cluster, second, lambda row: row.finished_at)
            finally:
                is_over.set()
            print(
                f"{CLIENTS} clients resumed {sum(c.result() for c in clients):,} threads meanwhile."
            )

        (found,) = cluster.sql(
            """SELECT count(*) AS migrations, count(DISTINCT thread_id) AS threads,
                count(backfill_id) AS backfilled FROM consistency_statemigration"""
        )
        assert found == (THREADS, THREADS, cluster.backfill().migrated)
        cents = "SELECT DISTINCT searchable_values ->> 'cents' AS cents FROM consistency_thread"
        assert cluster.sql(cents) == [("500",)]
        assert cluster.state("check")[1]["shapes"][0]["threads"] == THREADS


def watch(phase, cluster, worker, is_reached):
    """Print the worker's pace and memory, from its first batch on."""
    start = cluster.backfill().batches
    first = wait_for(lambda: (row := cluster.backfill()).batches > start and row, 60)
    process, began = psutil.Process(worker.pid), time.monotonic()
    cpu, sizes = sum(process.cpu_times()[:2]), [process.memory_info().rss >> 20]
    while not is_reached(row := cluster.backfill()):
        time.sleep(0.25)
        sizes.append(process.memory_info().rss >> 20)
    done, cpu = row.migrated - first.migrated, sum(process.cpu_times()[:2]) - cpu
    print(
        f"{phase}: {done:,} threads at {done / (time.monotonic() - began):.0f} a second, and "
        f"{1000 * cpu / max(done, 1):.2f} ms of the worker's CPU each, live runs included. "
        f"Memory: {sizes[0]} MB at first, {max(sizes)} MB at most."
    )
