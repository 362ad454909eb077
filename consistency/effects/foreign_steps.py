"""Steps that were copied or imported into a thread. Its ledger has none of their calls."""

from consistency.base.connections import postgres
from consistency.storage.encoding.steps import Step

# A condition on `step`. A copy's steps are older than the thread. An import keeps the source's
# times, but stores its steps below the fence of any run, and its audit entry never expires.
IS_FOREIGN = """(
    step.created_at < (SELECT created_at FROM consistency_thread WHERE id = %(thread)s)
    OR EXISTS (
        SELECT FROM consistency_auditentry
        WHERE subject = 'thread ' || %(thread)s::bigint AND event = 'thread.imported'
    ) AND step.fence < (SELECT min(fence) FROM consistency_run WHERE thread_id = %(thread)s)
)"""
BEGINS_FOREIGN = f"""
SELECT FROM (
    SELECT created_at, fence FROM consistency_checkpoint WHERE thread_id = %(thread)s AND ns = ''
    ORDER BY checkpoint_id LIMIT 1
) AS step WHERE {IS_FOREIGN}
"""
AT = f"""
SELECT FROM consistency_checkpoint AS step
WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = %(id)s AND {IS_FOREIGN}
"""
# In any branch or subgraph. The checkpoint itself counts if a node has run from it.
AFTER = f"""
SELECT FROM consistency_checkpoint AS step
WHERE thread_id = %(thread)s AND checkpoint_id >= %(id)s AND {IS_FOREIGN} AND (
    checkpoint_id > %(id)s OR EXISTS (
        SELECT FROM consistency_pendingwrite
        WHERE thread_id = %(thread)s AND ns = '' AND checkpoint_id = %(id)s
    )
) LIMIT 1
"""


async def has_foreign_steps(thread: int) -> bool:
    return bool(await postgres.fetch(BEGINS_FOREIGN, thread=thread))


async def is_foreign(step: Step) -> bool:
    place = {"thread": step.thread, "ns": step.ns, "id": step.record.checkpoint_id}
    return bool(await postgres.fetch(AT, **place))


async def has_foreign_steps_after(root: Step) -> bool:
    return bool(await postgres.fetch(AFTER, thread=root.thread, id=root.record.checkpoint_id))
