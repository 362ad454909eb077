"""The configured object store, and the deletion of archives that are no longer needed."""

import asyncio
import contextlib
import functools
import uuid
from datetime import timedelta

from django.conf import settings

from consistency.base.connections import postgres
from consistency.base.connections.loops import spawn
from consistency.base.eras import MAY_ACT
from consistency.storage.objects.bucket import Bucket
from consistency.storage.objects.errors import CorruptObject, StoreUnavailable
from consistency.storage.objects.format import Segment
from consistency.storage.objects.log import LogAppend, ThreadLog

# A backup, or a standby that lags, may still hold the thread as archived.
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


async def release(thread: int) -> None:
    """In the transaction that restores the thread."""
    grace = timedelta(days=settings.INTERLOCK_ARCHIVE_GRACE_DAYS)
    await postgres.fetch(RELEASE, thread=thread, grace=grace)


async def erase(thread: int) -> None:
    """In the transaction that erases the thread. All its archives go after the commit."""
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
