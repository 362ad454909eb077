"""Erasing all of a thread's content. The keys that keep work from being repeated stay."""

import contextlib
from collections.abc import Iterator
from typing import Any

from django.db import models
from redis.exceptions import RedisError

from consistency.approvals import guards
from consistency.approvals.actions import open_actions, supersede
from consistency.base.connections import postgres, redis
from consistency.base.connections.loops import spawn
from consistency.base.errors import Conflict, Forbidden
from consistency.base.signal import Signal
from consistency.effects import updates as effect_updates
from consistency.queue import events
from consistency.records.audit import log
from consistency.records.threads import request_keys
from consistency.records.threads.models import Thread
from consistency.storage.archives import store
from consistency.unfinished.listed import HAS_UNFINISHED

# Sent with the names by which other records refer to the erased rows, such as "action 12".
subjects_erased: Signal[[list[str]], None] = Signal()

# This lock waits for a run's writes and effects, which each lock the row to check their fence.
LOCK = "SELECT thread_id FROM consistency_thread WHERE id = %(thread)s FOR UPDATE"
# A condition on `thread`.
HAS_VERDICTS = """EXISTS (
    SELECT FROM consistency_pendingaction AS action
    JOIN consistency_decision ON action_id = action.id
    WHERE action.thread_id = thread.id AND verdict IN ('approved', 'rejected')
)"""
OBSTACLES = f"""
SELECT {HAS_UNFINISHED} AS has_unfinished, {HAS_VERDICTS} AS has_verdicts, (
    SELECT name FROM consistency_effectuse AS use
    JOIN consistency_effect AS effect ON effect.id = effect_id
    WHERE use.thread_id = thread.id AND is_open LIMIT 1
) AS open_effect FROM consistency_thread AS thread WHERE id = %(thread)s
"""
SUBJECTS = """
SELECT 'action ' || id AS subject FROM consistency_pendingaction WHERE thread_id = %(thread)s
UNION ALL SELECT 'run ' || run_id FROM consistency_run WHERE thread_id = %(thread)s
UNION ALL SELECT 'effect ' || id FROM consistency_effect WHERE thread_id = %(thread)s
UNION ALL SELECT 'state ' || id FROM consistency_thread WHERE id = %(thread)s
"""
LIVE_RUNS = """
SELECT run_id, worker_id, finished_at FROM consistency_run
WHERE thread_id = %(thread)s AND coalesce(finished_at > now() - interval '1 hour', true)
"""


async def erase_thread(thread: int, by: str | None, *, may_erase_verdicts: bool = True) -> bool:
    """Return False if the thread was gone already. With no `by`, the audit log gets no entry.

    This does not wait for a running run. Deleting the row deletes its fence, which ends the run.
    """
    async with postgres.transaction():
        if not (row := await postgres.fetch_one(LOCK, thread=thread)):
            return False
        obstacles = await postgres.fetch_one(OBSTACLES, thread=thread)
        if effect := obstacles.open_effect:
            raise Conflict(
                f"Thread {row.thread_id} cannot be deleted while {effect} has no outcome. "
                "Wait for it, or have an operator settle it in the effect ledger."
            )
        if obstacles.has_unfinished:
            raise Conflict(
                f"Thread {row.thread_id} cannot be deleted while an approved action has not been "
                "carried out. Retry its run, or have an operator dismiss it under Unfinished."
            )
        guards.refuse_while_governed(await open_actions(thread))
        if not may_erase_verdicts and obstacles.has_verdicts:
            raise Forbidden(
                f"Deleting thread {row.thread_id} erases what operators saw when they decided, "
                "which needs a key with the `steer` scope."
            )
        await supersede(thread, by or "the server")
        subjects = [each.subject for each in await postgres.fetch(SUBJECTS, thread=thread)]
        await erase_mentions(subjects)
        await store.erase(thread)
        if by:
            await log.record(by, "thread.erased", f"thread {thread}", thread=thread)
        await effect_updates.erase_effects_of(thread)
        await request_keys.detach_from_thread(thread)
        runs = await postgres.fetch(LIVE_RUNS, thread=thread)
        for statement in _deletions(Thread, "id = %(thread)s"):
            await postgres.fetch(statement, thread=thread)
        postgres.after_commit(lambda: spawn(_end_streams(runs)))
    return True


async def erase_mentions(subjects: list[str]) -> None:
    """Call this in the transaction that deletes the subjects, while their names are known."""
    await log.erase_details(subjects)
    await subjects_erased.send(subjects)


def _deletions(model: type[models.Model], chosen: str) -> Iterator[str]:
    """The models' cascades as statements, so that a new table is erased without being listed."""
    table = model._meta.db_table
    for relation in model._meta.get_fields(include_hidden=True):
        if isinstance(relation, models.ForeignObjectRel) and relation.on_delete is models.CASCADE:
            key: Any = relation.field
            keys = f"ARRAY(SELECT {key.target_field.column} FROM {table} WHERE {chosen})"
            yield from _deletions(key.model, f"{key.column} = ANY({keys})")
    yield f"DELETE FROM {table} WHERE {chosen}"


async def _end_streams(runs: list[Any]) -> None:
    for run in runs:
        if not run.finished_at:
            events.announce_end(run.run_id)
        if run.worker_id and not run.finished_at:
            events.nudge_worker(run.worker_id)
    with contextlib.suppress(RedisError):  # They expire in any case.
        if runs:
            await redis.client().delete(*(events.stream_key(run.run_id) for run in runs))
