"""Who holds each thread according to Postgres, compared with what Redis says."""

import asyncio
from dataclasses import dataclass
from typing import Any

from django.conf import settings
from redis.exceptions import RedisError

from consistency.base.connections import postgres, redis
from consistency.base.langgraph_internals.names import BRANCH
from consistency.base.locks.thread_lock import lock_key, lock_token
from consistency.base.values.errors import UnreadableValue
from consistency.storage.encoding.records import CheckpointRecord
from portal.monitoring.present import SILENT_AFTER

# A worker takes the Redis lock just after getting its fence, and releases the lock just after
# dropping the fence. For this many seconds after either, Postgres and Redis may disagree.
HANDOVER_SECONDS = 1.0
REDIS_TIMEOUT = 1.0

HELD = """
SELECT run.id AS run, run_id, run.thread_id AS thread, run.fence, run.graph_id, worker_id, host,
    pid, stop, extract(epoch FROM now() - run.updated_at)::float AS age,
    extract(epoch FROM now() - greatest(heartbeat_at, run.updated_at))::float AS silence
FROM consistency_run AS run LEFT JOIN consistency_worker AS worker ON worker.id = worker_id
WHERE status = 'running'
"""
THREADS_NOW = """
SELECT id, fence, extract(epoch FROM now() - updated_at)::float AS quiet_for
FROM consistency_thread WHERE id = ANY(%(threads)s::bigint[])
"""
DETAILS = """
SELECT thread.id, thread.thread_id, head.data, head.refs,
    (
        SELECT count(*) FROM consistency_run
        WHERE thread_id = thread.id AND finished_at IS NULL AND status = 'pending'
    ) AS waiters,
    ARRAY(
        SELECT name FROM consistency_effectuse AS use
        JOIN consistency_effect AS effect ON effect.id = effect_id
        WHERE use.thread_id = thread.id AND is_open AND status = 'started'
    ) AS effects
FROM consistency_thread AS thread LEFT JOIN LATERAL (
    SELECT data, refs FROM consistency_checkpoint WHERE thread_id = thread.id AND ns = ''
    ORDER BY fence DESC, checkpoint_id DESC LIMIT 1
) AS head ON true
WHERE thread.id = ANY(%(threads)s::bigint[])
"""
WORKERS = """
SELECT worker.id, host, pid, is_spare, is_consuming, started_at,
    left(md5(shapes::text), 7) AS code_digest,
    greatest(0, extract(epoch FROM now() - heartbeat_at)::float) AS silence, (
        SELECT json_agg(json_build_array(key, version, left(to_hex(shape.id), 7)) ORDER BY key)
        FROM jsonb_each_text(shapes)
        LEFT JOIN consistency_graphshape AS shape ON shape.id = value::bigint
    ) AS code
FROM consistency_worker AS worker ORDER BY host, pid
"""


@dataclass
class Lock:
    thread: int
    # A row of `HELD`, or None if only Redis knows of the lock.
    holder: Any
    token: str | None = None
    ttl: float | None = None
    disagreement: str = ""
    # A row of `DETAILS`, once `describe` has been called, unless the thread has been deleted.
    details: Any = None

    @property
    def is_silent(self) -> bool:
        return bool(self.holder and self.holder.silence > SILENT_AFTER)

    @property
    def lease_left(self) -> float:
        return float(max(0, settings.INTERLOCK_LEASE_SECONDS - self.holder.silence))

    @property
    def nodes(self) -> list[str]:
        """The nodes that run next, according to the latest checkpoint."""
        if not (self.details and self.details.data):
            return []
        refs = b"".join(ref.bytes for ref in self.details.refs)
        try:
            channels = CheckpointRecord.unpack("", self.details.data, refs).values
        except UnreadableValue:
            return []
        return sorted(name.removeprefix(BRANCH) for name in channels if name.startswith(BRANCH))


async def held_locks() -> tuple[list[Lock], bool]:
    """The locks, with those in trouble first and then the oldest, and whether Redis answered."""
    locks, has_redis = await _read_locks()
    suspects = [lock for lock in locks.values() if has_redis and _disagreement(lock)]
    threads = await postgres.fetch(THREADS_NOW, threads=[lock.thread for lock in suspects])
    now = {thread.id: thread for thread in threads}
    for lock in suspects:
        if not _is_changing_hands(lock, now.get(lock.thread)):
            lock.disagreement = _disagreement(lock)
    held = [lock for lock in locks.values() if lock.holder or lock.disagreement]
    return sorted(held, key=_urgency, reverse=True), has_redis


async def describe(locks: list[Lock]) -> None:
    rows = await postgres.fetch(DETAILS, threads=[lock.thread for lock in locks])
    details = {row.id: row for row in rows}
    for lock in locks:
        lock.details = details.get(lock.thread)


async def workers() -> list[Any]:
    return await postgres.fetch(WORKERS)


async def _read_locks() -> tuple[dict[int, Lock], bool]:
    locks = {row.thread: Lock(row.thread, row) for row in await postgres.fetch(HELD)}
    try:
        async with asyncio.timeout(REDIS_TIMEOUT):
            in_redis = await _redis_locks()
    except (RedisError, TimeoutError):
        return locks, False
    for thread, token, ttl_ms in in_redis:
        lock = locks.setdefault(thread, Lock(thread, None))
        lock.token, lock.ttl = token, ttl_ms / 1000 if ttl_ms >= 0 else None
    return locks, True


async def _redis_locks() -> list[tuple[int, str, int]]:
    client, prefix = redis.client(), lock_key("")
    # Graphs can take locks with names of their own. Only a numeric name is a thread's lock.
    found = client.scan_iter(f"{prefix}*", count=10_000)
    names = [key[len(prefix) :] async for key in found]
    threads = [int(name) for name in names if name.isdigit() and len(name) < 19]
    pipeline = client.pipeline(transaction=False)
    for thread in threads:
        pipeline.get(lock_key(thread))
        pipeline.pttl(lock_key(thread))
    replies = await pipeline.execute()
    return [
        (thread, token.decode(errors="replace"), ttl_ms)
        for thread, token, ttl_ms in zip(threads, replies[::2], replies[1::2], strict=True)
        if token
    ]


def _is_changing_hands(lock: Lock, thread: Any) -> bool:
    """Whether the lock is just being taken or released. `thread` is a row read after Redis."""
    if thread is None:
        return False
    if lock.holder:
        return bool(lock.holder.age < HANDOVER_SECONDS or thread.fence != lock.holder.fence)
    return bool(thread.fence or thread.quiet_for < HANDOVER_SECONDS)


def _disagreement(lock: Lock) -> str:
    expected = lock.holder and lock_token(lock.holder.worker_id, lock.holder.fence)
    found = lock.token
    if expected == found:
        return ""
    if expected is None:
        return "Redis has a lock, but Postgres knows of no run that holds the thread."
    if found is None:
        return "Postgres says that the thread is held, but Redis has no lock for it."
    return "The lock in Redis belongs to another holder than the one that Postgres names."


def _urgency(lock: Lock) -> tuple[bool, bool, float]:
    return lock.is_silent, bool(lock.disagreement), lock.holder.age if lock.holder else 0
