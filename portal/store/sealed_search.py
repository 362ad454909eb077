"""Filtering items that Postgres cannot read, because they are encrypted.

This process decrypts them a batch at a time, and sends Postgres the fields that the filter names.
Postgres does the comparing, so that a filter means the same with and without encryption.
"""

import asyncio
import heapq
import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from consistency.base.connections import postgres
from consistency.base.encrypted_columns import unseal_text
from consistency.records.principal import Principal
from portal.store.filters import LIVE, MEETS_CONDITIONS, UNDER_PREFIX

BATCH_ITEMS = 500
BATCH_BYTES = 4 * 2**20

# Batches follow the order of namespace and key, which no write changes, so no item is missed.
BATCH = f"""
SELECT id, namespace, key, updated_at, {MEETS_CONDITIONS} AS meets,
    CASE WHEN jsonb_typeof(searchable_value) = 'string' THEN searchable_value #>> '{{}}' END
        AS sealed
FROM (
    SELECT id, namespace, key, updated_at, searchable_value,
        sum(pg_column_size(searchable_value)) OVER (
            ORDER BY namespace, key ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS bytes_before
    FROM portal_storeitem
    WHERE {LIVE} AND {UNDER_PREFIX} AND (namespace, key) > (%(namespace)s, %(key)s)
        AND updated_at >= coalesce(%(oldest)s::timestamptz, '-infinity')
    ORDER BY namespace, key LIMIT {BATCH_ITEMS}
) AS batch
WHERE coalesce(bytes_before, 0) < {BATCH_BYTES} ORDER BY namespace, key
"""
COMPARE = f"""
SELECT id::bigint FROM jsonb_each(%(items)s::jsonb) AS item(id, searchable_value)
WHERE {MEETS_CONDITIONS}
"""


async def newest_matches(
    principal: Principal, prefix: str, conditions: str, count: int
) -> list[tuple[datetime, int]]:
    """`updated_at` and the id of up to `count` matches, newest first. No value stays in memory."""
    newest: list[tuple[datetime, int]] = []
    search = principal.params | {"prefix": prefix, "conditions": conditions}
    after, oldest = {"namespace": "", "key": ""}, None
    while count and (rows := await postgres.fetch(BATCH, **search, **after, oldest=oldest)):
        decrypted = ((row.id, unseal_text(row.sealed)) for row in rows if row.sealed)
        passed = await matching_ids(conditions, decrypted)
        for row in rows:
            if row.id in passed if row.sealed else row.meets:
                keep = heapq.heappush if len(newest) < count else heapq.heappushpop
                keep(newest, (row.updated_at, row.id))
        after = {"namespace": rows[-1].namespace, "key": rows[-1].key}
        oldest = newest[0][0] if len(newest) == count else None
    return sorted(newest, reverse=True)


async def matching_ids(conditions: str, documents: Iterable[tuple[int, str]]) -> set[int]:
    """The ids whose JSON meets the conditions. `documents` is consumed off the event loop."""
    names = {each["path"][0] for each in json.loads(conditions)}

    def named_fields() -> dict[int, Any]:
        return {
            item: {name: value for name, value in json.loads(document).items() if name in names}
            for item, document in documents
        }

    if not (items := await asyncio.to_thread(named_fields)):
        return set()
    rows = await postgres.fetch(COMPARE, items=json.dumps(items), conditions=conditions)
    return {row.id for row in rows}
