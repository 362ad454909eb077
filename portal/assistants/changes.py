"""Creating, changing and deleting assistants. Each change is a new version."""

from dataclasses import replace
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import seal_terms
from consistency.base.errors import Conflict, NotFound
from consistency.operations.threads.erasing import erase_thread
from consistency.records.principal import Principal, Scope
from consistency.records.threads.request_keys import RequestKey
from portal.assistants.rows import AssistantRow, canonical_id, details_of, find_assistant
from portal.deployment import deployments, find_deployment
from portal.searching import as_jsonb

CREATE = """
INSERT INTO portal_assistant (client_id, assistant_id, version)
VALUES (%(client)s, %(assistant_id)s, 1) ON CONFLICT DO NOTHING RETURNING id
"""
LOCK = """
SELECT id FROM portal_assistant WHERE client_id = %(client)s AND assistant_id = %(assistant_id)s
FOR UPDATE
"""
ADD_VERSION = """
INSERT INTO portal_assistantversion
    (assistant_id, version, graph_id, name, details, searchable_metadata)
SELECT %(id)s, coalesce(max(version), 0) + 1, %(graph_id)s, %(name)s, %(details)s,
    %(searchable)s::jsonb
FROM portal_assistantversion WHERE assistant_id = %(id)s RETURNING version
"""
USE_VERSION = """
UPDATE portal_assistant SET version = saved.version, updated_at = now()
FROM portal_assistantversion AS saved
WHERE portal_assistant.id = %(id)s AND saved.assistant_id = %(id)s AND saved.version = %(version)s
RETURNING saved.version
"""
THREADS = """
SELECT id FROM consistency_thread WHERE client_id = %(client)s AND assistant_id = %(assistant_id)s
"""
DELETE = """
WITH versions AS (DELETE FROM portal_assistantversion WHERE assistant_id = %(id)s)
DELETE FROM portal_assistant WHERE id = %(id)s
"""


async def create_assistant(
    client: int,
    assistant_id: str,
    fields: dict[str, Any],
    *,
    exist_ok: bool,
    key: RequestKey | None,
) -> AssistantRow:
    async with postgres.transaction():
        is_repeat = key and await replace(key, is_for_thread=False).earlier_use()
        is_default = any(each.assistant_id == assistant_id for each in deployments().values())
        if not is_default and (
            row := await postgres.fetch_one(CREATE, client=client, assistant_id=assistant_id)
        ):
            await _add_version(row.id, **fields)
        elif not (exist_ok or is_repeat):
            raise Conflict(f"Assistant {assistant_id} already exists.")
        return await find_assistant(client, assistant_id)


async def update_assistant(client: int, name: str, changes: dict[str, Any]) -> AssistantRow:
    """Metadata is merged. Any other field is replaced."""
    async with postgres.transaction():
        row = await lock_assistant(client, name)
        old = await find_assistant(client, name)
        fields = {"graph_id": old.graph_id, "name": old.name, **details_of(old)}
        metadata = fields["metadata"] | changes.get("metadata", {})
        await _add_version(row, **fields | changes | {"metadata": metadata})
        return await find_assistant(client, name)


async def use_version(client: int, name: str, version: int) -> AssistantRow:
    async with postgres.transaction():
        row = await lock_assistant(client, name)
        if not await postgres.fetch(USE_VERSION, id=row, version=version):
            raise NotFound(f"Assistant {name} has no version {version}.")
        return await find_assistant(client, name)


async def delete_assistant(principal: Principal, name: str, *, with_threads: bool) -> None:
    """The threads go first, one by one, so that a request refused midway can be repeated."""
    client = principal.client
    if with_threads:
        await lock_assistant(client, name)
        for thread in await postgres.fetch(THREADS, client=client, assistant_id=canonical_id(name)):
            may_steer = principal.may(Scope.STEER)
            await erase_thread(thread.id, principal.name, may_erase_verdicts=may_steer)
    async with postgres.transaction():
        await postgres.fetch(DELETE, id=await lock_assistant(client, name))


async def lock_assistant(client: int, name: str) -> int:
    """Return its row's key, if the client may change it."""
    if row := await postgres.fetch_one(LOCK, client=client, assistant_id=canonical_id(name)):
        return int(row.id)
    default = await find_assistant(client, name)
    raise Conflict(
        f"The default assistant of {default.graph_id} cannot be changed or deleted. "
        "Create an assistant of your own."
    )


async def _add_version(row: int, graph_id: str, name: str, **details: Any) -> None:
    added = await postgres.fetch_one(
        ADD_VERSION,
        id=row,
        graph_id=find_deployment(graph_id).name,
        name=name,
        details=payloads.dump(details),
        searchable=seal_terms(as_jsonb(details["metadata"])),
    )
    await postgres.fetch(USE_VERSION, id=row, version=added.version)
