"""The job that archives idle threads, and deletes the archives of restored and erased ones."""

from datetime import timedelta

from django.conf import settings

from consistency.operations.threads.archiving import archive_idle_threads
from consistency.storage.archives.store import discard_due_archives

# Finding idle threads reads every thread's row, since an index would slow each run's updates.
LONGEST_PAUSE = 600


def archive_interval() -> float:
    return float(min(settings.INTERLOCK_ARCHIVE_DAYS * 86400 or LONGEST_PAUSE, LONGEST_PAUSE))


async def tend_archives() -> None:
    await discard_due_archives()
    if idle := timedelta(days=settings.INTERLOCK_ARCHIVE_DAYS):
        await archive_idle_threads(idle)
