"""Each function runs in a transaction that holds the threads, and has found these rows due."""

from consistency.base.connections import postgres
from consistency.base.locks.fence import Fence
from consistency.operations.threads.erasing import erase_mentions, erase_thread
from consistency.storage.checkpoints import deleting

ACTOR = "retention"

CHOSEN = "ANY(%(ids)s::bigint[])"
# `updated_at` stays, or pruning would put off the thread's erasure.
NOTE_PRUNED = f"UPDATE consistency_thread SET pruned_at = now() WHERE id = {CHOSEN} RETURNING *"
COPIES = f"DELETE FROM consistency_statemigration WHERE id = {CHOSEN} RETURNING thread_id"
EFFECTS = f"""
WITH uses AS (DELETE FROM consistency_effectuse WHERE effect_id = {CHOSEN}),
    events AS (DELETE FROM consistency_effectevent WHERE effect_id = {CHOSEN})
DELETE FROM consistency_effect WHERE id = {CHOSEN} RETURNING 'effect ' || id AS subject
"""
# A key outlives its run, so that a request that is sent again does not do its work again.
RUNS = f"""
WITH attempts AS (DELETE FROM consistency_attempt WHERE run_id = {CHOSEN}), keys AS (
    UPDATE consistency_requestkey SET thread_id = NULL, run_id = NULL WHERE run_id = {CHOSEN}
)
DELETE FROM consistency_run WHERE id = {CHOSEN} RETURNING 'run ' || run_id AS subject
"""
REQUEST_KEYS = f"DELETE FROM consistency_requestkey WHERE id = {CHOSEN}"


async def erase_threads(ids: list[int]) -> None:
    for thread in ids:
        await erase_thread(thread, ACTOR)


async def prune_threads(ids: list[int]) -> None:
    for thread in await postgres.fetch(NOTE_PRUNED, ids=ids):
        await deleting.keep_latest(Fence(thread.id, thread.fence), is_at_rest=True)


async def delete_copies(ids: list[int]) -> None:
    for row in await postgres.fetch(COPIES, ids=ids):
        await postgres.fetch(deleting.DELETE_UNUSED_BLOBS, thread=row.thread_id)


async def delete_effects(ids: list[int]) -> None:
    await erase_mentions([row.subject for row in await postgres.fetch(EFFECTS, ids=ids)])


async def delete_runs(ids: list[int]) -> None:
    await erase_mentions([row.subject for row in await postgres.fetch(RUNS, ids=ids)])


async def delete_request_keys(ids: list[int]) -> None:
    await postgres.fetch(REQUEST_KEYS, ids=ids)
