"""Erasing the threads of stateless runs, once their callers have had time to get the result."""

from consistency.base.connections import postgres
from consistency.operations.threads.erasing import erase_thread
from consistency.queue.events import KEEP_IF_RESUMABLE
from consistency.records.threads import updates as thread_updates
from portal.retention.rules import AWAITS_WEBHOOK

BATCH = 500
OVER = f"""
SELECT id, EXISTS (SELECT FROM consistency_pendingaction WHERE thread_id = thread.id)
    OR EXISTS (
        SELECT FROM consistency_effectuse AS use
        JOIN consistency_effect AS effect ON effect.id = effect_id
        WHERE use.thread_id = thread.id AND kind <> 'model'
    ) AS has_records
FROM consistency_thread AS thread
WHERE is_temporary AND status <> 'busy' AND updated_at < now() - make_interval(secs => %(keep)s)
    -- A webhook is sent from its run.
    AND NOT EXISTS (
        SELECT FROM consistency_run AS run WHERE run.thread_id = thread.id AND {AWAITS_WEBHOOK}
    )
ORDER BY id LIMIT 1 FOR UPDATE OF thread SKIP LOCKED
"""


async def erase_temporary_threads() -> None:
    """A thread that has asked a question or had an effect is kept as an ordinary thread."""
    for _ in range(BATCH):
        async with postgres.transaction():
            thread = await postgres.fetch_one(OVER, keep=float(KEEP_IF_RESUMABLE))
            if thread is None:
                return
            if thread.has_records:
                await thread_updates.make_permanent(thread.id)
            else:
                await erase_thread(thread.id, None)
