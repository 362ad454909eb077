"""What the searches for threads, assistants, crons and store items share."""

import json
from collections.abc import Mapping
from typing import Any

from django.db.models import Q

from consistency.base.connections import postgres
from consistency.base.encrypted_columns import forms_of_terms, seal_terms
from consistency.base.values.jsonform import to_plain

# jsonb cannot hold NUL. This escape keeps texts distinct and in the same order.
WITHOUT_NUL = str.maketrans({"\0": "\1\1", "\1": "\1\2"})
# A search whose matches end within this many rows of its page needs no statement to count them.
LOOK_AHEAD = 100


def as_jsonb(value: Any) -> str:
    """JSON for a searchable column, or for a filter on one. It is never shown to a client."""
    return json.dumps(_escaped(to_plain(value)))


def searchable(metadata: Mapping[str, Any]) -> Any:
    """The value of a model's `searchable_metadata` field."""
    return json.loads(seal_terms(as_jsonb(metadata)))


def has_metadata(wanted: Mapping[str, Any]) -> Q:
    """Rows whose metadata contains `wanted`, whichever encryption key they were written with."""
    forms = map(json.loads, forms_of_terms(as_jsonb(wanted)))
    return Q(*(Q(searchable_metadata__contains=form) for form in forms), _connector=Q.OR)


async def count(query: str, params: Mapping[str, Any]) -> int:
    (row,) = await postgres.search(f"SELECT count(*) AS total FROM ({query}) AS found", **params)
    return int(row.total)


async def page(
    query: str, params: Mapping[str, Any], order: str, limit: int, offset: int
) -> tuple[list[Any], int]:
    """One page of rows, and the total. `order` is SQL, so it must never be a client's text."""
    statement = f"""
    SELECT *, count(*) OVER () AS rows_seen
    FROM ({query} ORDER BY {order} LIMIT %(limit)s + {LOOK_AHEAD} OFFSET %(offset)s) AS seen
    ORDER BY {order} LIMIT %(limit)s"""
    rows = await postgres.search(statement, limit=limit, offset=offset, **params)
    seen = rows[0].rows_seen if rows else 0
    has_seen_all = seen < limit + LOOK_AHEAD and (rows or not offset)
    return rows, offset + seen if has_seen_all else await count(query, params)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    return value.translate(WITHOUT_NUL) if isinstance(value, str) else value
