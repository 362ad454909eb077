"""Times the admin's pages and the API's reads on a full database: `python -m benchmarks.pages`."""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import django

from tests.support.browser import Operator
from tests.support.cluster import Cluster
from tests.support.servers import Servers

LIMIT_MS = 300
# Timed besides every page in the sidebar. Names in braces come from `names_in`.
PAGES = [
    "/admin/?period=day",
    "/admin/locks/?period=day",
    "/admin/migrations/quarantine/",
    "/admin/migrations/history/",
    "/admin/inbox/{action}/",
    "/admin/effects/{effect}/",
    "/admin/effects/?status=done",
    "/admin/audit/1/",
    "/admin/consistency/thread/?status__exact=error",
    "/admin/consistency/thread/?q={chat}",
    "/admin/consistency/thread/{chat_key}/change/",
    "/admin/consistency/thread/{long_key}/change/",
    "/admin/consistency/run/?status__exact=error",
    "/admin/consistency/run/?status__exact=pending",
    "/admin/consistency/run/?graph=long",
    "/admin/consistency/run/?q={run}",
    "/admin/consistency/run/{run_key}/change/",
    "/admin/consistency/run/?q=order=o15000",
    "/admin/consistency/run/?q=a",
    "/admin/consistency/run/?status__exact=timeout",
    "/admin/consistency/run/?client__id__exact=2",
    "/admin/consistency/run/?failures=unresolved&error_class=KeyError",
    "/admin/consistency/thread/{long_key}/change/?checkpoint={checkpoint}",
    "/admin/threads/{long_key}/edit/",
    "/admin/threads/{long_key}/fork/?checkpoint={checkpoint}",
    "/admin/graphs/long/",
    "/admin/graphs/chain5/",
]
GETS = [
    "/metrics",
    "/assistants/long",
    "/assistants/long/graph",
    "/assistants/long/schemas",
    "/assistants/long/subgraphs",
    "/threads/{long}",
    "/threads/{long}/state",
    "/threads/{long}/runs",
    "/threads/{long}/runs/{run}",
    "/threads/{long}/runs/{run}/join",
]
POSTS = [
    "/threads/{long}/history",
    "/threads/search",
    "/threads/count",
    "/assistants/search",
    "/assistants/count",
    "/runs/crons/search",
    "/runs/crons/count",
    "/store/namespaces",
]
NAMES = """
SELECT run.run_id AS run, run.id AS run_key, thread.id AS long_key,
    (SELECT id FROM consistency_thread WHERE thread_id = %s) AS chat_key,
    (SELECT min(id) FROM consistency_pendingaction WHERE status = 'pending') AS action,
    (SELECT min(id) FROM consistency_effect) AS effect,
    (SELECT max(parent_id) FROM consistency_checkpoint WHERE thread_id = thread.id) AS checkpoint
FROM consistency_thread AS thread JOIN consistency_run AS run ON run.id = last_run
WHERE thread.thread_id = %s
"""
STATEMENT = re.compile(rb"LOG:  (?:statement|execute [^:]*): (?!SET|BEGIN|COMMIT|\n\tSET)")


def names_in(cluster, real):
    return vars(real) | cluster.sql(NAMES, real.chat, real.long)[0]._asdict()


def sidebar_links(operator):
    sidebar = operator.http.get("/admin/").text.partition('id="nav-sidebar-apps"')[2]
    links = re.findall(r'href="(/admin/[^"]*)"', sidebar.partition('id="main"')[0])
    assert "/admin/inbox/" in links
    return list(dict.fromkeys(links))


def requests_to(cluster, real):
    names, operator = names_in(cluster, real), Operator(cluster)
    for paths, send in (
        (sidebar_links(operator) + PAGES, operator.http.get),
        (GETS, cluster.http.get),
        (POSTS, partial(cluster.http.post, json={})),
    ):
        for path in paths:
            yield path, partial(send, path.format(**names))


def log_statements(cluster):
    """Postgres's own log counts the statements of the ORM and of the async pool alike."""
    database = urlsplit(cluster.database_url).path[1:]
    cluster.sql(f"ALTER DATABASE {database} SET log_statement = 'all'")
    old = cluster.webs[0]
    cluster.kill(old)
    cluster.start_web(port=old.port)


def measure(cluster, real, only, repeats=5):
    """Print a line for each request, and return whether all were answered within the limit."""
    log_statements(cluster)
    is_good = True
    with cluster.servers.postgres.log.open("rb") as log:
        for path, send in requests_to(cluster, real):
            if only not in path:
                continue
            status, times = send().status_code, []
            for _ in range(repeats):
                log.seek(0, os.SEEK_END)
                began = time.perf_counter()
                send()
                times.append((time.perf_counter() - began) * 1000)
            queries, median = len(STATEMENT.findall(log.read())), statistics.median(times)
            fault = f"HTTP {status}" if status != 200 else "SLOW" if median > LIMIT_MS else ""
            print(f"{path:60} {median:6.0f} ms {queries:3} queries {fault}", flush=True)
            is_good = is_good and not fault
    return is_good


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=100_000, help="each gets ten runs")
    parser.add_argument("--steps", type=int, default=5_000, help="of the longest thread")
    parser.add_argument("--only", default="", help="time only the paths that contain this")
    options = parser.parse_args()
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
    django.setup()
    from benchmarks.seeding import CONFIG, seed

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Servers(folder) as servers, Cluster(servers, folder, CONFIG) as cluster:
            real = seed(cluster, options.threads, options.steps)
            sys.exit(0 if measure(cluster, real, options.only) else 1)


if __name__ == "__main__":
    main()
