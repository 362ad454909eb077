"""Times the inbox's pages with 100,000 waiting actions: `python -m benchmarks.inbox`."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.browser import Operator
from tests.support.cluster import GRAPHS, Cluster
from tests.support.servers import Servers

ACTIONS = 100_000
# Copies of one real action, each on a thread of its own. A tenth have a deadline.
FILL = f"""
WITH threads AS (
    INSERT INTO consistency_thread (client_id, thread_id, status, metadata, graph_id)
    SELECT client_id, 'thread-' || n, status, metadata, graph_id
    FROM consistency_thread, generate_series(2, {ACTIONS}) AS n RETURNING id
)
INSERT INTO consistency_pendingaction (thread_id, asked_by_id, interrupt_id, kind, name, question,
    graph_id, search_text, groups, expires_at)
SELECT threads.id, asked_by_id, interrupt_id, kind, name, question, graph_id,
    search_text || md5(threads.id::text), '{{finance}}',
    CASE WHEN threads.id % 10 = 0 THEN now() + interval '1 day' * (1 + random()) END
FROM consistency_pendingaction, threads
"""
PAGES = {
    "List": "",
    "Last page": f"?after={ACTIONS - 50}",
    "By deadline": "?sort=deadline",
    "By deadline, last page": f"?sort=deadline&after={ACTIONS - 51}",
    "Search, no match": "?q=teapot",
    "Search, two words": "?q=kettle+c0ffe",
    "Search by thread": "?q=thread-77777",
    "Mine, one match": "?show=mine",
    "Graph, no match": "?graph=trip",
    "Client": "?client=1",
    "Client, no match": "?client=2",
    "Closed": "?show=closed",
    "An action": "1/",
    "Next action, none is mine": "1/next/",
}


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def measure(cluster):
    given = {"given": {"customer": "Sam"}}
    cluster.sdk.runs.wait(cluster.new_thread(), "refunds", input=given)
    cluster.sql(FILL)
    cluster.sql("INSERT INTO consistency_client (name) VALUES ('idle')")
    cluster.sql("ANALYZE")
    operator = Operator.in_groups(cluster, "operator", "Operator")
    (row,) = cluster.sql("SELECT split_part(pg_read_file('postmaster.pid'), E'\\n', 1) AS pid")
    # Postgres counts a connection's time as its own once the connection has ended.
    processes = [psutil.Process(cluster.webs[0].pid), psutil.Process(int(row.pid))]
    for name, path in PAGES.items():
        operator.http.get(f"/admin/inbox/{path}").raise_for_status()
        times, cpu_before = [], cpu_seconds(processes)
        for _ in range(7):
            began = time.perf_counter()
            operator.http.get(f"/admin/inbox/{path}", follow_redirects=False)
            times.append(time.perf_counter() - began)
        cpu = (cpu_seconds(processes) - cpu_before) / len(times)
        print(
            f"{name:28} median {statistics.median(times) * 1000:4.0f} ms, CPU {cpu * 1000:4.0f} ms"
        )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Servers(folder) as servers, Cluster(servers, folder, GRAPHS / "desk.json") as cluster:
            measure(cluster)


if __name__ == "__main__":
    main()
