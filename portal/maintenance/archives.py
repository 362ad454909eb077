"""The chore that archives idle threads, and deletes the archives of restored and erased ones."""

import asyncio
from datetime import timedelta

from django.conf import settings

from consistency.operations.threads.archiving import archive_idle_threads
from consistency.storage.archives.store import discard_due_archives

# Finding idle threads reads all threads' rows, since no index may slow a run's updates.
LONGEST_PAUSE = 600


async def tend_archives() -> None:
    if not settings.INTERLOCK_ARCHIVE_URL:
        return
    idle = timedelta(days=settings.INTERLOCK_ARCHIVE_DAYS)
    await asyncio.sleep(min(idle.total_seconds() or LONGEST_PAUSE, LONGEST_PAUSE))
    await discard_due_archives()
    if idle:
        await archive_idle_threads(idle)
