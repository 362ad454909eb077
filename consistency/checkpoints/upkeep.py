"""Deleting, pruning and copying a thread's checkpoints. All of it needs the thread's fence."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from consistency.checkpoints import steps
from consistency.connections import postgres
from consistency.locks.fence import IS_CURRENT, FencedOut, Hold

STEP_TABLES = ("consistency_checkpoint", "consistency_pendingwrite")
DELETE_UNUSED_BLOBS = """
WITH RECURSIVE used(digest) AS (
    SELECT unnest(refs) FROM consistency_checkpoint WHERE thread_id = %(thread)s
    UNION
    SELECT unnest(refs) FROM consistency_pendingwrite WHERE thread_id = %(thread)s
    UNION
    SELECT child FROM used, LATERAL (
        SELECT unnest(refs) AS child FROM consistency_blob
        WHERE thread_id = %(thread)s AND digest = used.digest
    ) AS children
)
DELETE FROM consistency_blob WHERE thread_id = %(thread)s AND digest = ANY(ARRAY(
    SELECT digest FROM consistency_blob WHERE thread_id = %(thread)s
    EXCEPT SELECT digest FROM used
))
"""
STEP_COLUMNS = "ns, checkpoint_id, fence, run_id, shape_id, refs, data"
COPIED_COLUMNS = {
    "consistency_blob": "digest, refs, data",
    "consistency_checkpoint": f"{STEP_COLUMNS}, parent_id, source, created_at",
    "consistency_pendingwrite": f"{STEP_COLUMNS}, task_id, task_path, idx, node, channel",
}


async def delete_all(hold: Hold) -> None:
    async with _fenced(hold):
        await _delete(hold, "true")


async def delete_runs(hold: Hold, run_ids: Sequence[str]) -> None:
    async with _fenced(hold):
        await _delete(hold, "run_id = ANY(%(run_ids)s::text[])", run_ids=list(run_ids))


async def keep_latest(hold: Hold) -> None:
    """Keep each namespace's head, and the ancestors that its delta channels are rebuilt from."""
    async with _fenced(hold):
        kept = []
        for ns in await steps.namespaces(hold.thread):
            (head,) = await steps.newest(hold.thread, ns, 1)
            kept.append(head.record.checkpoint_id)
            deltas = head.record.metadata.get("counters_since_delta_snapshot", {}).keys()
            written = head.record.progress["channel_versions"].keys()
            unseeded = (deltas & written) - head.record.values.keys()
            async for step in steps.ancestors(hold.thread, head):
                if not unseeded:
                    break
                kept.append(step.record.checkpoint_id)
                unseeded -= step.record.values.keys()
        await _delete(hold, "checkpoint_id <> ALL(%(kept)s::text[])", kept=kept)


async def copy(source: int, target: Hold) -> None:
    # One statement, so that the three tables are copied as of one moment.
    inserts = ", ".join(
        f"""{table}_copy AS (INSERT INTO {table} (thread_id, {columns})
        SELECT %(target)s, {columns} FROM {table} WHERE thread_id = %(source)s)"""
        for table, columns in COPIED_COLUMNS.items()
    )
    async with _fenced(target):
        await postgres.fetch(f"WITH {inserts} SELECT 1", source=source, target=target.thread)


@asynccontextmanager
async def _fenced(hold: Hold) -> AsyncIterator[None]:
    async with postgres.transaction():
        if not await postgres.fetch(
            f"{IS_CURRENT} FOR NO KEY UPDATE", thread=hold.thread, fence=hold.fence
        ):
            raise FencedOut
        yield


async def _delete(hold: Hold, condition: str, **params: object) -> None:
    for table in STEP_TABLES:
        statement = f"DELETE FROM {table} WHERE thread_id = %(thread)s AND {condition}"
        await postgres.fetch(statement, thread=hold.thread, **params)
    await postgres.fetch(DELETE_UNUSED_BLOBS, thread=hold.thread)
