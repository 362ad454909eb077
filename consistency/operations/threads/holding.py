"""Taking a thread's lock and fence outside a run, for one transaction."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from redis.exceptions import RedisError

from consistency.base.connections import postgres, redis
from consistency.base.errors import Conflict, Unavailable
from consistency.base.locks.fence import Fence
from consistency.base.locks.thread_lock import LockLostError, LockTimeoutError, RedisThreadLock
from consistency.records.threads import updates as thread_updates
from consistency.records.threads.models import ThreadStatus
from consistency.records.threads.rows import ThreadRow, thread_by_key
from consistency.storage.archives.restoring import restore

LOCK_TTL = 5.0
# A run that has just ended gives its lock back a moment later.
WAIT_FOR_LOCK = 2.0


@asynccontextmanager
async def holding(thread: int) -> AsyncIterator[tuple[ThreadRow, Fence]]:
    """Raises `Conflict` while a run is running or may start."""
    _refuse_if_busy(await thread_by_key(thread))
    lock = RedisThreadLock(redis.client(), LOCK_TTL).acquire(thread, timeout=WAIT_FOR_LOCK)
    try:
        async with lock, postgres.transaction():
            row = await thread_by_key(thread, lock=True)
            _refuse_if_busy(row)
            if row.archive:
                await restore(thread)
            async with fenced(thread) as fence:
                yield row, fence
    except (LockTimeoutError, LockLostError, RedisError) as error:
        raise Unavailable("The thread's lock could not be taken or was lost. Try again.") from error


@asynccontextmanager
async def fenced(thread: int) -> AsyncIterator[Fence]:
    """Call this in a transaction that has locked or created the thread's row."""
    yield await thread_updates.take_fence(thread)
    await thread_updates.drop_fence(thread)


def _refuse_if_busy(thread: ThreadRow) -> None:
    if thread.status == ThreadStatus.BUSY:
        raise Conflict(f"Thread {thread.thread_id} is busy with a run.")
