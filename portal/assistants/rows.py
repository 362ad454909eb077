"""Finding a client's assistants, among which each graph's default one appears."""

import contextlib
import json
import uuid
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import forms_of_terms
from consistency.base.errors import NotFound
from portal.deployment import deployments, find_deployment
from portal.searching import as_jsonb

DEFAULT_METADATA = {"created_by": "system"}

VERSIONS = """
SELECT * FROM (
    SELECT assistant.assistant_id, saved.version, saved.version = assistant.version AS is_current,
        graph_id, name, details, searchable_metadata, assistant.created_at, updated_at,
        saved.created_at AS saved_at
    FROM portal_assistant AS assistant
    JOIN portal_assistantversion AS saved ON saved.assistant_id = assistant.id
    WHERE client_id = %(client)s
    UNION ALL
    SELECT value, 1, true, key, key, NULL, %(default_metadata)s::jsonb,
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

# A row of `VERSIONS`. A default assistant's has no `details`.
AssistantRow = Any


def params_for(client: int, metadata: Any = None, **others: Any) -> dict[str, Any]:
    return {
        "client": client,
        "defaults": json.dumps({name: each.assistant_id for name, each in deployments().items()}),
        "default_metadata": json.dumps(DEFAULT_METADATA),
        "metadata": forms_of_terms(as_jsonb(metadata or {})),
        **others,
    }


def canonical_id(name: str) -> str:
    """The id of the assistant that a graph's name, or any spelling of an id, stands for."""
    with contextlib.suppress(NotFound):
        return find_deployment(name).assistant_id
    try:
        return str(uuid.UUID(name))
    except ValueError:
        raise _not_found(name) from None


async def find_assistant(client: int, name: str) -> AssistantRow:
    params = params_for(client, assistant_id=canonical_id(name))
    if assistant := await postgres.fetch_one(BY_ID, **params):
        return assistant
    raise _not_found(name)


def details_of(assistant: AssistantRow) -> dict[str, Any]:
    if assistant.details is not None:
        return dict(payloads.load(assistant.details))
    description = find_deployment(assistant.graph_id).deployed.description
    return {"description": description, "config": {}, "context": {}, "metadata": DEFAULT_METADATA}


def _not_found(name: str) -> NotFound:
    graphs = ", ".join(deployments())
    return NotFound(f"{name!r} is not deployed, nor is it an assistant. Graphs: {graphs}.")
