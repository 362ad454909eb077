"""Deleting, pruning and copying a thread's checkpoints. All of it needs the thread's fence."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.base.locks.errors import FencedOut
from consistency.base.locks.fence import NO_TRACE, Fence
from consistency.records.threads import updates as thread_updates
from consistency.storage.archives import tables
from consistency.storage.checkpoints import queries
from consistency.storage.checkpoints.origins import RAN_BEFORE, nodes_before
from consistency.storage.encoding import steps

DELETE_ALL_ORIGINALS = "DELETE FROM consistency_statemigration WHERE thread_id = %(thread)s"
# `{doomed}` is a condition that picks the checkpoints and pending writes to delete.
HIDE = """
UPDATE consistency_checkpoint SET is_hidden = true
WHERE thread_id = %(thread)s AND NOT is_hidden AND {doomed}
"""
# The heirs: checkpoints that stay, and were made from a checkpoint or a write that is deleted.
HEIRS = """
SELECT ns, checkpoint_id FROM consistency_checkpoint
WHERE thread_id = %(thread)s AND NOT is_hidden AND parent_id IN (
    SELECT checkpoint_id FROM consistency_checkpoint WHERE thread_id = %(thread)s AND is_hidden
    UNION
    SELECT checkpoint_id FROM consistency_pendingwrite WHERE thread_id = %(thread)s AND {doomed}
)
"""
# A write is needed only by an heir that was stored after it.
DELETE_STEPS = """
WITH checkpoints AS (
    DELETE FROM consistency_checkpoint
    WHERE thread_id = %(thread)s AND is_hidden AND NOT %(needed)s::jsonb ? checkpoint_id
    RETURNING checkpoint_id
)
DELETE FROM consistency_pendingwrite
WHERE thread_id = %(thread)s AND ({doomed} OR checkpoint_id IN (SELECT * FROM checkpoints))
    AND NOT coalesce(fence <= (%(needed)s::jsonb ->> checkpoint_id)::bigint, false)
"""
OF_RUNS, ALL_BUT_HEADS = (
    [statement.format(doomed=doomed) for statement in (HIDE, HEIRS, DELETE_STEPS)]
    for doomed in ("run_id = ANY(%(run_ids)s::text[])", "NOT %(heads)s::jsonb ? checkpoint_id")
)
DELETE_UNUSED_BLOBS = """
WITH RECURSIVE used(digest) AS (
    SELECT unnest(refs) FROM consistency_checkpoint WHERE thread_id = %(thread)s
    UNION
    SELECT unnest(refs) FROM consistency_pendingwrite WHERE thread_id = %(thread)s
    UNION
    SELECT unnest(refs) FROM consistency_statemigration WHERE thread_id = %(thread)s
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
DELETE_ORIGINALS = """
DELETE FROM consistency_statemigration WHERE id = ANY(%(ids)s::bigint[]) RETURNING thread_id
"""
REWRITE = """
UPDATE consistency_checkpoint SET data = %(data)s
WHERE thread_id = %(thread)s AND ns = %(ns)s AND checkpoint_id = %(id)s
"""
IS_USED = "SELECT 1 FROM consistency_checkpoint WHERE thread_id = %(thread)s LIMIT 1"
# One statement, so that the three tables are copied as of one moment. The source's fences are
# renumbered to below the target's, so that the target's next steps sort after them.
COPY = """
WITH shift AS MATERIALIZED (
    SELECT greatest(0, max(fence) + 1 - %(fence)s) AS down FROM (
        SELECT fence FROM consistency_checkpoint WHERE thread_id = %(source)s
        UNION ALL SELECT fence FROM consistency_pendingwrite WHERE thread_id = %(source)s
    ) AS fences
), checkpoints AS (
    INSERT INTO consistency_checkpoint (thread_id, fence, {step}, {checkpoint})
    SELECT %(target)s, fence - down, {step}, {checkpoint}
    FROM consistency_checkpoint, shift WHERE thread_id = %(source)s
), writes AS (
    INSERT INTO consistency_pendingwrite (thread_id, fence, {step}, {write})
    SELECT %(target)s, fence - down, {step}, {write}
    FROM consistency_pendingwrite, shift WHERE thread_id = %(source)s
)
INSERT INTO consistency_blob (thread_id, digest, refs, data)
SELECT %(target)s, digest, refs, data FROM consistency_blob WHERE thread_id = %(source)s
""".format(
    step="ns, checkpoint_id, run_id, shape_id, refs, data",
    checkpoint="parent_id, source, is_hidden, created_at",
    write="task_id, task_path, idx, node, channel",
)


def check_strategy(strategy: str) -> None:
    if strategy not in ("keep_latest", "delete"):
        raise ValueError(f"A prune's strategy is 'keep_latest' or 'delete', not {strategy!r}.")


async def delete_all(fence: Fence) -> None:
    async with _fenced(fence):
        await tables.delete_rows(fence.thread)
        await postgres.fetch(DELETE_ALL_ORIGINALS, thread=fence.thread)


async def delete_runs(fence: Fence, run_ids: Sequence[str]) -> None:
    async with _fenced(fence):
        await _delete(fence.thread, OF_RUNS, run_ids=list(run_ids))
        await thread_updates.set_schema_from_head(fence.thread)


async def keep_latest(fence: Fence, *, is_at_rest: bool = False) -> None:
    """Keep each namespace's latest checkpoint. A thread at rest needs none of a task's subgraph."""
    async with _fenced(fence):
        heads = [
            head
            for ns in await queries.namespaces(fence.thread)
            if not (is_at_rest and ":" in ns)
            for head in await queries.newest(fence.thread, ns, 1)
        ]
        for head in heads:
            # Without this note, deleting the parent would open a gate after one of these nodes.
            if ran := await nodes_before(head):
                noted = replace(head.record, progress=head.record.progress | {RAN_BEFORE: ran})
                place = {"thread": fence.thread, "ns": head.ns, "id": noted.checkpoint_id}
                await postgres.fetch(REWRITE, data=noted.pack().data, **place)
        kept = json.dumps({head.record.checkpoint_id: None for head in heads})
        await _delete(fence.thread, ALL_BUT_HEADS, heads=kept)


async def delete_originals(migrations: list[int]) -> None:
    """Delete the copies that these state migrations kept. The caller holds the threads' fences."""
    for row in await postgres.fetch(DELETE_ORIGINALS, ids=migrations):
        await postgres.fetch(DELETE_UNUSED_BLOBS, thread=row.thread_id)


async def copy(source: int, target: Fence) -> None:
    async with _fenced(target):
        if await postgres.fetch(IS_USED, thread=target.thread):
            raise Conflict("A thread can be copied only into one that has no state yet.")
        await postgres.fetch(COPY, source=source, target=target.thread, fence=target.number)
        await thread_updates.set_schema_from_head(target.thread)


@asynccontextmanager
async def _fenced(fence: Fence) -> AsyncIterator[None]:
    async with postgres.transaction():
        if not await fence.lock():
            raise FencedOut
        fence.receipts.add(NO_TRACE)
        yield


async def _delete(thread: int, statements: list[str], **params: object) -> None:
    """A checkpoint that a remaining delta channel is replayed from is hidden, not deleted."""
    hide, heirs, delete_steps = statements
    params["thread"] = thread
    await postgres.fetch(hide, **params)
    needed: dict[str, int] = {}
    for row in await postgres.fetch(heirs, **params):
        (heir,) = await queries.lineage(thread, row.ns, row.checkpoint_id)
        async for step, _ in steps.replay_path(thread, heir, heir.record.deltas):
            checkpoint_id = step.record.checkpoint_id
            needed[checkpoint_id] = max(heir.fence, needed.get(checkpoint_id, heir.fence))
    await postgres.fetch(delete_steps, needed=json.dumps(needed), **params)
    await postgres.fetch(DELETE_UNUSED_BLOBS, thread=thread)
