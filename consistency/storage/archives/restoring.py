"""Bringing an archived thread's state back, row for row."""

import asyncio
import uuid

from consistency.base.connections import postgres
from consistency.records.threads import updates as thread_updates
from consistency.records.threads.rows import thread_if_exists
from consistency.storage.archives import store, tables
from consistency.storage.objects.errors import CorruptObject


async def restore(thread: int) -> None:
    """Safe at any time, also inside a transaction and from many processes at once."""
    if (archive := await _archive_of(thread)) is None:
        return
    if postgres.is_in_transaction():
        await tables.extend_idle_timeout()
    try:
        rows = await asyncio.to_thread(store.download, archive)
    except CorruptObject:
        if await _archive_of(thread) == archive:
            raise
        return  # The thread has been erased, with its archive.
    async with postgres.transaction():
        if await thread_updates.set_restored(thread, archive):
            await tables.insert_rows(thread, rows)
            await store.release(thread)


async def _archive_of(thread: int) -> uuid.UUID | None:
    row = await thread_if_exists(thread)
    return row.archive if row else None
