"""Creating, finding and locking threads."""

import uuid
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import seal_terms
from consistency.base.eras import ERA
from consistency.base.errors import Conflict, NotFound
from consistency.records.principal import VISIBLE, Principal
from consistency.records.threads.request_keys import RequestKey
from consistency.records.threads.searchable import searchable_metadata


class ThreadRow(NamedTuple):
    """See the model `Thread`."""

    id: int
    client_id: int
    thread_id: str
    status: str
    metadata: bytes
    graph_id: str
    fence: int | None
    head_run: int | None
    last_run: int | None
    assistant_id: str | None
    is_at_rest: bool
    ttl: timedelta | None
    ttl_strategy: str
    created_at: datetime
    updated_at: datetime
    state_updated_at: datetime
    turn_fence: int
    archive: uuid.UUID | None


COLUMNS = ", ".join(ThreadRow._fields)
# Reading the era first keeps a new thread from getting the id of a thread that a failover lost.
CREATE = f"""
INSERT INTO consistency_thread (client_id, thread_id, metadata, searchable_metadata, ttl,
    ttl_strategy, is_temporary)
SELECT %(client)s, %(thread_id)s, %(metadata)s, %(searchable)s::jsonb, %(ttl)s::interval,
    %(strategy)s, %(is_temporary)s
WHERE {ERA} IS NOT NULL
ON CONFLICT DO NOTHING RETURNING {COLUMNS}
"""
BY_NAME = f"""
SELECT {COLUMNS} FROM consistency_thread WHERE {VISIBLE} AND thread_id = %(thread_id)s
"""
BY_KEY = f"SELECT {COLUMNS} FROM consistency_thread WHERE id = %(thread)s"
PATCH = f"""
UPDATE consistency_thread
SET metadata = %(metadata)s, searchable_metadata = %(searchable)s::jsonb, ttl = %(ttl)s::interval,
    ttl_strategy = %(strategy)s, updated_at = now()
WHERE id = %(thread)s RETURNING {COLUMNS}
"""
LOCK = " FOR NO KEY UPDATE"


class Ttl(NamedTuple):
    ttl: timedelta | None = None
    strategy: str = "delete"


async def create_thread(
    client: int,
    thread_id: str,
    metadata: dict[str, Any],
    *,
    exist_ok: bool = False,
    key: RequestKey | None = None,
    ttl: Ttl | None = None,
    is_temporary: bool = False,
) -> ThreadRow:
    if key:
        async with postgres.transaction():
            if earlier := await key.earlier_use():
                return await thread_by_key(earlier.thread_id)
            thread = await create_thread(
                client, thread_id, metadata, exist_ok=exist_ok, ttl=ttl, is_temporary=is_temporary
            )
            await key.record(thread.id)
            return thread
    made = await postgres.fetch_as(
        ThreadRow,
        CREATE,
        client=client,
        thread_id=thread_id,
        metadata=payloads.dump(metadata),
        searchable=seal_terms(searchable_metadata(metadata)),
        is_temporary=is_temporary,
        **(ttl or Ttl())._asdict(),
    )
    if not made and not exist_ok:
        raise Conflict(f"Thread {thread_id} already exists.")
    return made[0] if made else await find_thread(Principal(client), thread_id)


async def patch_thread(
    principal: Principal, thread_id: str, metadata: dict[str, Any], ttl: Ttl | None
) -> ThreadRow:
    async with postgres.transaction():
        thread = await find_thread(principal, thread_id, lock=True)
        merged = payloads.load(thread.metadata) | metadata
        (patched,) = await postgres.fetch_as(
            ThreadRow,
            PATCH,
            thread=thread.id,
            metadata=payloads.dump(merged),
            searchable=seal_terms(searchable_metadata(merged)),
            **(ttl or Ttl(thread.ttl, thread.ttl_strategy))._asdict(),
        )
        return patched


async def find_thread(principal: Principal, thread_id: str, *, lock: bool = False) -> ThreadRow:
    statement = BY_NAME + LOCK if lock else BY_NAME
    for thread in await postgres.fetch_as(
        ThreadRow, statement, thread_id=thread_id, **principal.params
    ):
        return thread
    raise NotFound(f"Thread {thread_id} not found.")


async def thread_by_key(thread: int, *, lock: bool = False) -> ThreadRow:
    if found := await thread_if_exists(thread, lock=lock):
        return found
    raise NotFound("The thread has been deleted.")


async def thread_if_exists(thread: int, *, lock: bool = False) -> ThreadRow | None:
    found = await postgres.fetch_as(ThreadRow, BY_KEY + LOCK if lock else BY_KEY, thread=thread)
    return found[0] if found else None
