"""Store filters. A filter becomes a list of conditions in JSON, which one fixed statement tests."""

from collections.abc import Iterator, Mapping
from typing import Any

from consistency.base.errors import Invalid
from consistency.records.principal import VISIBLE
from portal.searching import as_jsonb

OPERATORS = ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte")

LIVE = f"{VISIBLE} AND (expires_at IS NULL OR expires_at > now())"
# "/" is the character after ".".
UNDER_PREFIX = "namespace >= %(prefix)s::text AND namespace < left(%(prefix)s, -1) || '/'"
# A missing field counts as null. Only values of one type have an order.
MEETS_CONDITIONS = """NOT EXISTS (
    SELECT FROM jsonb_to_recordset(%(conditions)s::jsonb) AS _(path text[], op text, given jsonb),
    LATERAL (
        SELECT coalesce(searchable_value #> path, 'null') AS has, coalesce(given, 'null') AS wanted
    ) AS pair
    WHERE NOT CASE
        WHEN op = '$eq' THEN has = wanted
        WHEN op = '$ne' THEN has <> wanted
        WHEN jsonb_typeof(has) <> jsonb_typeof(wanted) THEN false
        WHEN op = '$gt' THEN has > wanted
        WHEN op = '$gte' THEN has >= wanted
        WHEN op = '$lt' THEN has < wanted
        WHEN op = '$lte' THEN has <= wanted
    END
)"""


def conditions_of(wanted: Mapping[str, Any] | None) -> str:
    return as_jsonb(list(_conditions([], wanted or {})))


def _conditions(path: list[str], wanted: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for name, given in wanted.items():
        if name.startswith("$"):
            if name not in OPERATORS or not path:
                known = ", ".join(OPERATORS)
                raise Invalid(f"filter: {name!r} is not supported here. A field takes: {known}.")
            yield {"path": path, "op": name, "given": given}
        elif isinstance(given, Mapping) and given:
            yield from _conditions([*path, name], given)
        else:
            yield {"path": [*path, name], "op": "$eq", "given": given}
