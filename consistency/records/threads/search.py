"""Finding a client's threads by their metadata, values and status."""

import json
from collections.abc import Mapping
from typing import Any

from consistency.base.encrypted_columns import forms_of_terms
from consistency.base.encryption_keys import keyring
from consistency.base.errors import Invalid
from consistency.records.principal import VISIBLE, Principal
from consistency.records.threads import searchable
from consistency.records.threads.rows import COLUMNS

# A run sets these columns on its thread. Until then, the search uses the thread's own metadata.
UNSTAMPED = "graph_id = '' AND searchable_metadata @> ANY(%(own_{0})s::jsonb[])"
STAMPED = {
    "graph_id": "graph_id = %(graph_id)s",
    # A graph's default assistant is not stored.
    "assistant_id": """assistant_id = %(assistant_id)s
        OR (assistant_id IS NULL AND graph_id = %(default_of)s)""",
}


def thread_query(
    principal: Principal,
    metadata: Mapping[str, Any],
    values: Mapping[str, Any],
    status: str | None,
    ids: list[str] | None = None,
    default_assistants: Mapping[str, str] = {},
) -> tuple[str, dict[str, Any]]:
    """A statement and its parameters. A filter that could never match is refused.

    `default_assistants` has each graph's name by the id of its default assistant.
    """
    if values and keyring().writing:
        raise Invalid("values: state is encrypted here, so it cannot be searched. Use metadata.")
    _check("metadata", metadata, searchable.searchable_metadata(metadata), searchable.METADATA_RULE)
    _check("values", values, searchable.searchable(values), searchable.VALUES_RULE)
    stamps = {
        name: metadata[name]
        for name in STAMPED
        if isinstance(metadata.get(name), str) and metadata[name]
    }
    rest = {name: value for name, value in metadata.items() if name not in stamps}
    conditions = {
        f"{VISIBLE} AND NOT is_temporary": True,
        "searchable_metadata @> ANY(%(metadata)s::jsonb[])": rest,
        "searchable_values @> %(values)s::jsonb": values,
        "status = %(status)s": status,
        "thread_id = ANY(%(ids)s::text[])": ids is not None,
        **{f"({STAMPED[name]} OR ({UNSTAMPED.format(name)}))": True for name in stamps},
    }
    where = " AND ".join(condition for condition, is_asked in conditions.items() if is_asked)
    params = {**principal.params, "status": status, "ids": ids, **stamps}
    params["default_of"] = default_assistants.get(stamps.get("assistant_id", ""))
    params |= {f"own_{name}": forms_of_terms(json.dumps({name: stamps[name]})) for name in stamps}
    params |= {"metadata": forms_of_terms(json.dumps(rest)), "values": json.dumps(values)}
    return f"SELECT {COLUMNS} FROM consistency_thread WHERE {where}", params


def _check(parameter: str, wanted: Mapping[str, Any], kept: str, rule: str) -> None:
    if lost := wanted.keys() - json.loads(kept).keys():
        raise Invalid(f"{parameter}: {min(lost)!r} cannot be searched for. {rule}")
