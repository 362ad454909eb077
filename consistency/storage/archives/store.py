"""The configured object store, and the deletion of archives that are no longer needed."""

import asyncio
import contextlib
import functools
import uuid
from datetime import timedelta

from django.conf import settings

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.connections.loops import spawn
from consistency.base.eras import MAY_ACT
from consistency.storage.objects.bucket import Bucket
from consistency.storage.objects.errors import CorruptObject, StoreUnavailable
from consistency.storage.objects.format import Segment
from consistency.storage.objects.log import LogAppend, ThreadLog

# A condition on `thread`.
IS_IDLE = """status = 'idle' AND archive IS NULL AND NOT is_temporary AND NOT is_crowded
    AND greatest(updated_at, restored_at) < now() - %(idle)s::interval
    AND NOT EXISTS (SELECT FROM consistency_quarantine WHERE thread_id = thread.id)
    AND EXISTS (SELECT FROM consistency_checkpoint WHERE thread_id = thread.id)"""
# The row keeps other workers off the thread. After a failure it stays, which delays the next try.
BEGIN = f"""
INSERT INTO consistency_archive (id, thread, sealed_with, discard_at)
SELECT gen_random_uuid(), id, %(sealed_with)s, now() + interval '1 hour'
FROM consistency_thread AS thread WHERE id = %(thread)s AND {IS_IDLE} AND {MAY_ACT}
ON CONFLICT DO NOTHING RETURNING id
"""
KEEP = f"""
UPDATE consistency_archive SET discard_at = NULL
WHERE id = %(archive)s AND thread = %(thread)s
    AND EXISTS (SELECT FROM consistency_thread AS thread WHERE id = %(thread)s AND {IS_IDLE})
RETURNING id
"""
GIVE_UP = "UPDATE consistency_archive SET discard_at = now() WHERE id = %(archive)s"
# The archive stays for a while, since a backup or a lagging standby may still point to it.
RELEASE = """
UPDATE consistency_archive
SET thread = NULL, former_thread = thread, discard_at = now() + %(grace)s::interval
WHERE thread = %(thread)s
"""
ERASE = """
UPDATE consistency_archive SET thread = NULL, former_thread = NULL, discard_at = now()
WHERE id = ANY(ARRAY(
    SELECT id FROM consistency_archive WHERE thread = %(thread)s
    UNION ALL SELECT id FROM consistency_archive WHERE former_thread = %(thread)s
)) RETURNING id
"""
# A restored copy shares its archives with the original, which may still be running.
DUE = f"""
UPDATE consistency_archive
SET thread = NULL, former_thread = NULL, discard_at = now() + interval '1 minute'
WHERE {MAY_ACT} AND id = ANY(ARRAY(
    SELECT id FROM consistency_archive WHERE discard_at <= now() LIMIT 50 FOR UPDATE SKIP LOCKED
)) RETURNING id
"""
FORGET = "DELETE FROM consistency_archive WHERE id = %(archive)s"


def bucket() -> Bucket:
    if not settings.INTERLOCK_ARCHIVE_URL:
        raise StoreUnavailable("The archive cannot be reached: INTERLOCK_ARCHIVE_URL is not set.")
    return _bucket(settings.INTERLOCK_ARCHIVE_URL, **settings.INTERLOCK_ARCHIVE_OPTIONS)


_bucket = functools.cache(Bucket)


def download(archive: uuid.UUID) -> Segment:
    log = ThreadLog(bucket(), str(archive))
    if not log.read().checkpoints:
        raise CorruptObject(f"The archive {log.bucket.url_of(log.folder)} is missing.")
    return log.rows()


def upload(archive: uuid.UUID, rows: Segment) -> None:
    ThreadLog(bucket(), str(archive)).change(lambda _: LogAppend(rows, is_whole=True))


def remove(archive: uuid.UUID) -> None:
    ThreadLog(bucket(), str(archive)).delete()


async def begin(thread: int, idle: timedelta) -> uuid.UUID | None:
    """Return the id of a new archive, or None if the thread cannot be archived now."""
    sealed_with = payloads.prefix().hex()
    row = await postgres.fetch_one(BEGIN, thread=thread, idle=idle, sealed_with=sealed_with)
    return row.id if row else None


async def keep(archive: uuid.UUID, thread: int, idle: timedelta) -> bool:
    """Return False if the thread is no longer idle, or the upload took too long."""
    return bool(await postgres.fetch(KEEP, archive=archive, thread=thread, idle=idle))


async def give_up(archive: uuid.UUID) -> None:
    await postgres.fetch(GIVE_UP, archive=archive)
    await discard_due_archives()


async def release(thread: int) -> None:
    """Call this in the transaction that restores the thread."""
    grace = timedelta(days=settings.INTERLOCK_ARCHIVE_GRACE_DAYS)
    await postgres.fetch(RELEASE, thread=thread, grace=grace)


async def erase(thread: int) -> None:
    """Call this in the transaction that erases the thread. Its archives go after the commit."""
    if await postgres.fetch(ERASE, thread=thread):
        postgres.after_commit(lambda: spawn(_discard_now()))


async def discard_due_archives() -> None:
    while rows := await postgres.fetch(DUE):
        for row in rows:
            await asyncio.to_thread(remove, row.id)
            await postgres.fetch(FORGET, archive=row.id)


async def _discard_now() -> None:
    with contextlib.suppress(StoreUnavailable, postgres.DatabaseDown):  # Workers try again.
        await discard_due_archives()
