"""Moving idle threads' state to the object store. Their runs, decisions and effects stay."""

import asyncio
import contextlib
import logging
import uuid
from datetime import timedelta

from django.db.models import Q

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.base.eras import MAY_ACT
from consistency.base.errors import Conflict, NotFound, Unavailable
from consistency.base.values.errors import UnreadableValue
from consistency.operations.threads.holding import holding
from consistency.records.installation import restores
from consistency.storage.archives import store, tables
from consistency.storage.archives.models import Archive
from consistency.storage.objects.errors import CorruptObject
from consistency.storage.objects.format import Segment

logger = logging.getLogger(__name__)

BATCH = 100
IS_IDLE = """status = 'idle' AND archive IS NULL AND NOT is_temporary AND NOT is_crowded
    AND greatest(updated_at, restored_at) < now() - %(idle)s::interval
    AND NOT EXISTS (SELECT FROM consistency_quarantine WHERE thread_id = thread.id)
    AND EXISTS (SELECT FROM consistency_checkpoint WHERE thread_id = thread.id)"""
NEXT = f"""
SELECT id FROM consistency_thread AS thread WHERE id > %(after)s AND {IS_IDLE}
ORDER BY id LIMIT {BATCH}
"""
# Keeps other workers off the thread. After a failure it stays, and so puts off the next try.
BEGIN = f"""
INSERT INTO consistency_archive (id, thread, sealed_with, discard_at)
SELECT gen_random_uuid(), id, %(sealed_with)s, now() + interval '1 hour'
FROM consistency_thread AS thread WHERE id = %(thread)s AND {IS_IDLE} AND {MAY_ACT}
ON CONFLICT DO NOTHING RETURNING id
"""
COMMIT = f"""
WITH kept AS (
    UPDATE consistency_archive SET discard_at = NULL
    WHERE id = %(archive)s AND thread = %(thread)s
        AND EXISTS (SELECT FROM consistency_thread AS thread WHERE id = %(thread)s AND {IS_IDLE})
    RETURNING id
)
UPDATE consistency_thread AS thread SET archive = kept.id FROM kept
WHERE thread.id = %(thread)s RETURNING thread.id
"""
GIVE_UP = "UPDATE consistency_archive SET discard_at = now() WHERE id = %(archive)s"


async def archive_idle_threads(idle: timedelta) -> int:
    archived = after = 0
    while rows := await postgres.fetch(NEXT, after=after, idle=idle):
        after = rows[-1].id
        for row in rows:
            try:
                archived += await archive_thread(row.id, idle)
            except UnreadableValue as error:
                logger.warning("Thread %s was not archived: %s", row.id, error)
    return archived


async def archive_thread(thread: int, idle: timedelta) -> bool:
    """Return False if the thread is in use. It is held only once the upload has been checked."""
    chosen = {"thread": thread, "idle": idle}
    begun = await postgres.fetch_one(BEGIN, **chosen, sealed_with=payloads.prefix().hex())
    if begun is None:
        return False
    rows = await tables.read_rows(thread)
    await asyncio.to_thread(_upload_and_check, begun.id, rows)
    with contextlib.suppress(Conflict, NotFound):
        async with holding(thread):
            is_same = await tables.read_rows(thread) == rows
            if is_same and await postgres.fetch(COMMIT, **chosen, archive=begun.id):
                await tables.delete_rows(thread)
                return True
    await postgres.fetch(GIVE_UP, archive=begun.id)
    await store.discard_due_archives()
    return False


def reseal_archives() -> int:
    """Rewrite those that are under another encryption key than the first. Return how many."""
    sealed_with, count = payloads.prefix().hex(), 0
    live = Archive.objects.filter(Q(discard_at=None) | Q(former_thread__isnull=False))
    stale = list(live.exclude(sealed_with=sealed_with).values_list("id", flat=True))
    if stale and run_sync(restores.held_since()) is not None:
        raise Unavailable(f"The original's archives would be rewritten. {restores.HELD}")
    for archive in stale:
        try:
            _upload_and_check(archive, store.download(archive))
        except CorruptObject:
            if live.filter(id=archive, discard_at=None).exists():
                raise
            continue  # No thread needs it any more.
        if live.filter(id=archive).update(sealed_with=sealed_with):
            count += 1
        else:
            store.remove(archive)  # Discarded meanwhile, and perhaps uploaded since.
    return count


def _upload_and_check(archive: uuid.UUID, rows: Segment) -> None:
    store.upload(archive, rows)
    if store.download(archive) != rows:
        raise CorruptObject(f"Archive {archive} does not read back as it was written.")
