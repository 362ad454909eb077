"""The store's operations. Reads ignore an expired item, even before the sweep deletes it."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from langgraph.store.base import GetOp, Item, ListNamespacesOp, PutOp, SearchItem, SearchOp

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import seal_document
from consistency.base.encryption_keys import keyring
from consistency.base.errors import Invalid
from consistency.base.locks.fence import HELD, NO_TRACE, Fence
from consistency.records.incidents.counting import stale_write
from consistency.records.principal import VISIBLE, Principal
from portal.searching import as_jsonb
from portal.store.filters import LIVE, MEETS_CONDITIONS, UNDER_PREFIX, conditions_of
from portal.store.sealed_search import matching_ids, newest_matches

# In bytes. An item's namespace and key must fit in one index entry together.
LONGEST_ADDRESS = 2000
LONGEST_TTL = 100 * 366 * 24 * 60
MOST_SCANS = 3
NO_INDEX = "semantic search is not supported, and the store has no index."

AT_ADDRESS = "namespace = %(namespace)s AND key = %(key)s"
ALLOWED = f"""{HELD}, allowed AS MATERIALIZED (
    SELECT WHERE %(thread)s::bigint IS NULL OR EXISTS (SELECT FROM held)
)"""
READ = f"""
WITH {ALLOWED}, found AS (
    SELECT id, namespace, key, value, created_at, updated_at FROM portal_storeitem
    WHERE {LIVE} AND {{which}}
), refreshed AS (
    -- Skipping locked rows keeps two searches from deadlocking. The locker renews them.
    UPDATE portal_storeitem SET expires_at = now() + ttl WHERE id = ANY(ARRAY(
        SELECT id FROM portal_storeitem
        WHERE %(refresh)s AND id = ANY(ARRAY(SELECT id FROM found)) AND ttl IS NOT NULL
            AND EXISTS (SELECT FROM allowed)
        FOR NO KEY UPDATE SKIP LOCKED))
)
SELECT * FROM found ORDER BY updated_at DESC, id DESC
"""
GET = READ.format(which=AT_ADDRESS)
BY_IDS = READ.format(which="id = ANY(%(ids)s::bigint[])")
SEARCH = READ.format(
    which=f"""{UNDER_PREFIX} AND {MEETS_CONDITIONS}
    ORDER BY updated_at DESC, id DESC LIMIT %(limit)s OFFSET %(offset)s"""
)
PUT = f"""
WITH {ALLOWED}
INSERT INTO portal_storeitem AS item
    (client_id, namespace, key, value, searchable_value, ttl, expires_at)
SELECT %(client)s, %(namespace)s, %(key)s, %(value)s, %(searchable)s::jsonb, %(ttl)s::interval,
    now() + %(ttl)s::interval
FROM allowed
ON CONFLICT (client_id, namespace, key) DO UPDATE
SET value = excluded.value, searchable_value = excluded.searchable_value, ttl = excluded.ttl,
    expires_at = excluded.expires_at, updated_at = now(),
    created_at = CASE WHEN item.expires_at <= now() THEN now() ELSE item.created_at END
RETURNING id
"""
DELETE = f"""
WITH {ALLOWED}, deleted AS (
    DELETE FROM portal_storeitem
    WHERE {VISIBLE} AND {AT_ADDRESS} AND EXISTS (SELECT FROM allowed)
)
SELECT true AS is_allowed FROM allowed
"""
NAMESPACES = f"""
WITH used AS MATERIALIZED (
    SELECT DISTINCT namespace FROM portal_storeitem WHERE {LIVE} AND {UNDER_PREFIX}
)
SELECT DISTINCT
    (string_to_array(btrim(namespace, '.'), '.'))[:coalesce(%(depth)s::int, 9999)] AS labels
FROM used WHERE namespace ~ ALL(%(patterns)s::text[])
ORDER BY labels LIMIT %(limit)s OFFSET %(offset)s
"""
SWEEP = """
DELETE FROM portal_storeitem WHERE id = ANY(ARRAY(
    SELECT id FROM portal_storeitem WHERE expires_at <= now() LIMIT 5000 FOR UPDATE SKIP LOCKED))
"""


class ItemRow(NamedTuple):
    """A row of `READ`."""

    id: int
    namespace: str
    key: str
    value: bytes
    created_at: datetime
    updated_at: datetime


class Items:
    """The items that a principal may see. With a fence, only the run's current worker can write."""

    def __init__(self, principal: Principal, fence: Fence | None) -> None:
        self.principal, self.fence = principal, fence
        # The era matters only to a run's writes, and `Fence.fetch` supplies it for those.
        held = {"thread": fence and fence.thread, "fence": fence and fence.number, "era": None}
        self.params = principal.params | held

    async def get(self, op: GetOp) -> Item | None:
        rows = await self._read(GET, op, **_address(op))
        return Item(**_fields(rows[0])) if rows else None

    async def search(self, op: SearchOp) -> list[SearchItem]:
        if op.query:
            raise Invalid(f"query: {NO_INDEX}")
        prefix, conditions = _path(op.namespace_prefix), conditions_of(op.filter)
        if op.filter and keyring().by_id:
            rows = await self._search_sealed(op, prefix, conditions)
        else:
            page = {"limit": op.limit, "offset": op.offset}
            rows = await self._read(SEARCH, op, prefix=prefix, conditions=conditions, **page)
        return [SearchItem(**_fields(row)) for row in rows]

    async def _read(self, statement: str, op: GetOp | SearchOp, **params: Any) -> list[ItemRow]:
        params |= self.params
        return await postgres.fetch_as(ItemRow, statement, refresh=op.refresh_ttl, **params)

    async def _search_sealed(self, op: SearchOp, prefix: str, conditions: str) -> list[ItemRow]:
        """Scan again if an item changed or was deleted between the scan and reading the page."""
        for _ in range(MOST_SCANS):
            found = await newest_matches(self.principal, prefix, conditions, op.offset + op.limit)
            page = {item: written for written, item in found[op.offset :]}
            rows = await self._read(BY_IDS, op, ids=[*page])
            changed = {row.id: row.value for row in rows if row.updated_at != page[row.id]}
            documents = ((item, as_jsonb(payloads.load(value))) for item, value in changed.items())
            lost = changed.keys() - await matching_ids(conditions, documents)
            rows = [row for row in rows if row.id not in lost]
            # A short page would tell the caller that it is the last.
            if len(rows) == len(page):
                break
        return rows

    async def put(self, op: PutOp) -> None:
        statement, content = (DELETE, {}) if op.value is None else (PUT, _content(op))
        if self.fence is None:
            await postgres.fetch(statement, **self.params, **_address(op), **content)
        elif await self.fence.fetch(statement, **self.principal.params, **_address(op), **content):
            self.fence.receipts.add(NO_TRACE)
        else:
            raise stale_write()

    async def namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        prefix, patterns = ".", []
        for side, labels in op.match_conditions or ():
            path = _path(labels)
            parts = ("[^.]+" if label == "*" else re.escape(label) for label in path.split("."))
            pattern = r"\.".join(parts)
            patterns.append(f"^{pattern}" if side == "prefix" else f"{pattern}$")
            if side == "prefix":
                prefix = _path(labels[: labels.index("*")]) if "*" in labels else path
        rows = await postgres.fetch(
            NAMESPACES,
            prefix=prefix,
            patterns=patterns,
            depth=op.max_depth,
            limit=op.limit,
            offset=op.offset,
            **self.params,
        )
        return [tuple(row.labels) for row in rows]


async def sweep_expired_items() -> None:
    await postgres.fetch(SWEEP)


def _path(labels: Sequence[str]) -> str:
    path = ".".join(["", *labels, ""])
    if len(path.encode()) > LONGEST_ADDRESS:
        raise Invalid(f"namespace: it may be at most {LONGEST_ADDRESS} bytes.")
    return path


def _address(op: GetOp | PutOp) -> dict[str, str]:
    namespace = _path(op.namespace)
    if "\0" in op.key or len((namespace + op.key).encode()) > LONGEST_ADDRESS:
        raise Invalid(
            f"key: with its namespace it may be at most {LONGEST_ADDRESS} bytes, with no NUL."
        )
    return {"namespace": namespace, "key": op.key}


def _content(op: PutOp) -> dict[str, Any]:
    if op.index:
        raise Invalid(f"index: {NO_INDEX}")
    if op.ttl is not None and not 0 < op.ttl <= LONGEST_TTL:
        raise Invalid("ttl: expected minutes, above 0 and up to 100 years.")
    if not isinstance(op.value, Mapping):
        raise Invalid(f"value: expected a mapping, and got {type(op.value).__name__}.")
    value = dict(op.value)
    ttl = None if op.ttl is None else timedelta(minutes=op.ttl)
    return {"value": payloads.dump(value), "searchable": seal_document(as_jsonb(value)), "ttl": ttl}


def _fields(row: ItemRow) -> dict[str, Any]:
    return {
        "namespace": tuple(row.namespace.split(".")[1:-1]),
        "key": row.key,
        "value": payloads.load(row.value),
        "created_at": row.created_at,
        "updated_at": row.updated_at,
    }
