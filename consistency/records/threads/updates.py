"""Changes to a thread's row other than its status, which `runs/transitions.py` sets."""

import uuid

from django.db import connection

from consistency.base.connections import postgres
from consistency.base.eras import ERA
from consistency.base.locks.fence import Fence

TAKE_FENCE = f"""
UPDATE consistency_thread SET fence = nextval('consistency_fence')
WHERE id = %(thread)s AND {ERA} IS NOT NULL RETURNING fence
"""
DROP_FENCE = "UPDATE consistency_thread SET fence = NULL WHERE id = %(thread)s"
SET_SCHEMA_FROM_HEAD = """
UPDATE consistency_thread SET shape_id = (
    SELECT shape_id FROM consistency_checkpoint WHERE thread_id = %(thread)s AND ns = ''
        AND NOT is_hidden ORDER BY fence DESC, checkpoint_id DESC LIMIT 1
) WHERE id = %(thread)s AND archive IS NULL
"""
# The end of a statement whose CTE `migrated` has the columns `id`, `shape` and `searchable`.
SET_MIGRATED = """
UPDATE consistency_thread AS thread SET shape_id = shape, searchable_values = searchable::jsonb
FROM migrated WHERE thread.id = migrated.id RETURNING thread.id
"""
COPY_SETTINGS = """
UPDATE consistency_thread AS copy
SET graph_id = source.graph_id, assistant_id = source.assistant_id, ttl = source.ttl,
    ttl_strategy = source.ttl_strategy, searchable_values = source.searchable_values,
    is_at_rest = source.is_at_rest
FROM consistency_thread AS source WHERE copy.id = %(copy)s AND source.id = %(source)s
"""
SET_ARCHIVED = "UPDATE consistency_thread SET archive = %(archive)s WHERE id = %(thread)s"
SET_RESTORED = """
UPDATE consistency_thread SET archive = NULL, restored_at = now()
WHERE id = %(thread)s AND archive = %(archive)s RETURNING id
"""
# `updated_at` stays as it is, or pruning would postpone the thread's erasure.
SET_PRUNED = "UPDATE consistency_thread SET pruned_at = now() WHERE id = %(thread)s RETURNING fence"
MAKE_PERMANENT = "UPDATE consistency_thread SET is_temporary = false WHERE id = %(thread)s"
CLEAR_SEARCH_VALUES = """
UPDATE consistency_thread SET searchable_values = '{}' WHERE searchable_values <> '{}'
"""


async def take_fence(thread: int) -> Fence:
    return Fence(thread, (await postgres.fetch_one(TAKE_FENCE, thread=thread)).fence)


async def drop_fence(thread: int) -> None:
    await postgres.fetch(DROP_FENCE, thread=thread)


async def set_schema_from_head(thread: int) -> None:
    """After a rollback or a copy, the latest checkpoint may be of an older graph schema."""
    await postgres.fetch(SET_SCHEMA_FROM_HEAD, thread=thread)


async def copy_settings(source: int, copy: int) -> None:
    await postgres.fetch(COPY_SETTINGS, source=source, copy=copy)


async def set_archived(thread: int, archive: uuid.UUID) -> None:
    await postgres.fetch(SET_ARCHIVED, thread=thread, archive=archive)


async def set_restored(thread: int, archive: uuid.UUID) -> bool:
    """If several processes restore at once, one gets True. The others wait for its commit."""
    return bool(await postgres.fetch(SET_RESTORED, thread=thread, archive=archive))


async def set_pruned(thread: int) -> Fence:
    """Return the fence that the thread already has."""
    return Fence(thread, (await postgres.fetch_one(SET_PRUNED, thread=thread)).fence)


async def make_permanent(thread: int) -> None:
    await postgres.fetch(MAKE_PERMANENT, thread=thread)


def clear_search_values() -> None:
    with connection.cursor() as cursor:
        cursor.execute(CLEAR_SEARCH_VALUES)
