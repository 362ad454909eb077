"""Finding assistants: those that a client has made, and each graph's default assistant.

These lookups are SQL, because a run's path uses them and a default assistant has no row.
"""

import contextlib
import json
import uuid
from datetime import datetime
from typing import Any, NamedTuple

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import forms_of_terms
from consistency.base.errors import NotFound
from consistency.records.principal import VISIBLE, Principal
from portal.assistants.models import Assistant, AssistantVersion
from portal.deployment import default_graphs, deployments, find_deployment
from portal.searching import as_jsonb

DEFAULT_METADATA = {"created_by": "system"}


class AssistantRow(NamedTuple):
    """One version of an assistant."""

    assistant_id: str
    version: int
    graph_id: str
    name: str
    # None for a default assistant.
    details: bytes | None
    created_at: datetime
    updated_at: datetime
    # When this version was made.
    saved_at: datetime

    @classmethod
    def of(cls, assistant: Assistant, saved: AssistantVersion) -> "AssistantRow":
        content = saved.version, saved.graph_id, saved.name, bytes(saved.details)
        times = assistant.created_at, assistant.updated_at, saved.created_at
        return cls(assistant.assistant_id, *content, *times)


VERSIONS = f"""
SELECT {", ".join(AssistantRow._fields)} FROM (
    SELECT assistant.assistant_id, saved.version, saved.version = assistant.version AS is_current,
        graph_id, name, details, searchable_metadata, assistant.created_at, updated_at,
        saved.created_at AS saved_at
    FROM portal_assistant AS assistant
    JOIN portal_assistantversion AS saved ON saved.assistant_id = assistant.id
    WHERE {VISIBLE}
    UNION ALL
    SELECT key, 1, true, value, value, NULL, %(default_metadata)s::jsonb,
        created_at, created_at, created_at
    FROM json_each_text(%(defaults)s::json), consistency_client WHERE id = %(client)s
) AS versions
"""
BY_ID = f"{VERSIONS} WHERE is_current AND assistant_id = %(assistant_id)s"
HISTORY = f"""{VERSIONS}
WHERE assistant_id = %(assistant_id)s AND searchable_metadata @> ANY(%(metadata)s::jsonb[])"""
MATCHING = f"""{VERSIONS}
WHERE is_current AND searchable_metadata @> ANY(%(metadata)s::jsonb[])
    AND graph_id = coalesce(%(graph_id)s, graph_id) AND strpos(lower(name), lower(%(name)s)) > 0"""


def params_for(principal: Principal, metadata: Any = None, **others: Any) -> dict[str, Any]:
    return principal.params | {
        "defaults": json.dumps(default_graphs()),
        "default_metadata": json.dumps(DEFAULT_METADATA),
        "metadata": forms_of_terms(as_jsonb(metadata or {})),
        **others,
    }


def canonical_id(name: str) -> str:
    """The assistant's id in its stored form. `name` is a graph's name or any form of a UUID."""
    with contextlib.suppress(NotFound):
        return find_deployment(name).assistant_id
    try:
        return str(uuid.UUID(name))
    except ValueError:
        raise not_found(name) from None


async def find_assistant(principal: Principal, name: str) -> AssistantRow:
    params = params_for(principal, assistant_id=canonical_id(name))
    for assistant in await postgres.fetch_as(AssistantRow, BY_ID, **params):
        return assistant
    raise not_found(name)


def details_of(assistant: AssistantRow) -> dict[str, Any]:
    if assistant.details is not None:
        return dict(payloads.load(assistant.details))
    description = find_deployment(assistant.graph_id).deployed.description
    return {"description": description, "config": {}, "context": {}, "metadata": DEFAULT_METADATA}


def not_found(name: str) -> NotFound:
    graphs = ", ".join(deployments())
    return NotFound(f"{name!r} is not deployed, nor is it an assistant. Graphs: {graphs}.")
