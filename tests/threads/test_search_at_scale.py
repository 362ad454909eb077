"""`pytest -m soak -s` on this file prints how long each kind of search takes."""

import time

import pytest

from consistency.base.connections import postgres
from consistency.records.threads import search
from portal import searching
from tests.support.holds import StoredThread, sql

pytestmark = [pytest.mark.usefixtures("database"), pytest.mark.soak]

FILL = """
INSERT INTO consistency_thread (client_id, thread_id, metadata, graph_id, status,
    searchable_metadata, searchable_values, created_at, updated_at)
SELECT client_id, 't' || n, '', 'graph' || mod(n, 10),
    CASE WHEN mod(n, 100) = 0 THEN 'interrupted' ELSE 'idle' END,
    jsonb_build_object('user', mod(n, 5000)), jsonb_build_object('order', n),
    now() - n * interval '1 s', now() - mod(n * 7, 1000) * interval '1 s'
FROM consistency_thread, generate_series(1, 100000) AS n WHERE id = %s RETURNING client_id
"""
SEARCHES = [
    ({}, {}, None, "created_at", "threads_by_age"),
    ({"user": 7}, {}, None, "created_at", "threads_by_metadata"),
    ({}, {"order": 7}, None, "created_at", "threads_by_values"),
    ({"graph_id": "graph3"}, {}, None, "created_at", "threads_by_"),
    ({}, {}, "interrupted", "created_at", "threads_by_age"),
    ({}, {}, None, "updated_at", "Sort"),
]


async def test_searches_among_100_000_threads_use_their_indexes():
    # For a client that has every thread, the index that retention uses does as well.
    client, other = (sql(FILL, StoredThread().key)[0].client_id for _ in range(2))
    assert client != other
    sql("VACUUM ANALYZE consistency_thread")

    for metadata, values, status, sort_by, expected in SEARCHES:
        query, params = search.thread_query(client, metadata, values, status)
        order = f"{sort_by} DESC, id DESC"
        started = time.perf_counter()
        _, total = await searching.page(query, params, order, 10, 0)
        took = time.perf_counter() - started
        explain = f"EXPLAIN (FORMAT JSON) {query} ORDER BY {order} LIMIT 10"
        assert expected in str(await postgres.search(explain, **params))
        print(metadata, values, status, sort_by, f"{total} found in {took * 1000:.0f} ms")
