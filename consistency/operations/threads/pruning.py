"""Deleting a thread's history, and keeping what its next run needs."""

from consistency.effects.unsettled import refuse_if_unsettled
from consistency.operations.threads.holding import holding
from consistency.records.audit import log
from consistency.storage.checkpoints import deleting


async def prune_thread(thread: int, by: str) -> None:
    """Keep the latest checkpoint, with its open questions, shut gates and unfinished subgraphs."""
    async with holding(thread) as (row, fence):
        await refuse_if_unsettled(thread)
        await deleting.keep_latest(fence, is_at_rest=row.is_at_rest)
        await log.record(by, "thread.pruned", f"thread {thread}", thread=thread)
