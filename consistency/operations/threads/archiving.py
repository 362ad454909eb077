"""Moving idle threads' state to the object store. Their runs, decisions and effects stay."""

import asyncio
import contextlib
import logging
import uuid
from datetime import timedelta

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.base.errors import Conflict, NotFound, Unavailable
from consistency.base.values.errors import UnreadableValue
from consistency.operations.threads.holding import holding
from consistency.records.installation import restores
from consistency.records.threads import updates as thread_updates
from consistency.storage.archives import resealing, store, tables
from consistency.storage.objects.errors import CorruptObject
from consistency.storage.objects.format import Segment

logger = logging.getLogger(__name__)

BATCH = 100
NEXT = f"""
SELECT id FROM consistency_thread AS thread WHERE id > %(after)s AND {store.IS_IDLE}
ORDER BY id LIMIT {BATCH}
"""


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
    """Return False if the thread is in use. The thread is locked only after the upload."""
    if (archive := await store.begin(thread, idle)) is None:
        return False
    rows = await tables.read_rows(thread)
    await asyncio.to_thread(_upload_and_check, archive, rows)
    with contextlib.suppress(Conflict, NotFound):
        async with holding(thread):
            if await tables.read_rows(thread) == rows and await store.keep(archive, thread, idle):
                await thread_updates.set_archived(thread, archive)
                await tables.delete_rows(thread)
                return True
    await store.give_up(archive)
    return False


def reseal_archives() -> int:
    """Re-encrypt the archives that are not under the first key. Return how many."""
    live, count = resealing.in_use(), 0
    stale = list(live.exclude(sealed_with=payloads.prefix().hex()).values_list("id", flat=True))
    if stale and run_sync(restores.held_since()) is not None:
        raise Unavailable(f"The original's archives would be rewritten. {restores.HELD}")
    for archive in stale:
        try:
            _upload_and_check(archive, store.download(archive))
        except CorruptObject:
            if live.filter(id=archive, discard_at=None).exists():
                raise
            continue  # No thread needs this archive any more.
        if resealing.note_resealed(archive):
            count += 1
        else:
            store.remove(archive)  # It was discarded meanwhile, maybe before this upload.
    return count


def _upload_and_check(archive: uuid.UUID, rows: Segment) -> None:
    store.upload(archive, rows)
    if store.download(archive) != rows:
        raise CorruptObject(f"Archive {archive} does not read back as it was written.")
