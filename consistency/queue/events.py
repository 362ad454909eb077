"""Publishing live events: a Redis stream for each run, and one channel that says which has news."""

import asyncio
import contextlib
import logging
import uuid
from collections import deque
from typing import Any, NamedTuple

import ormsgpack
from redis.exceptions import RedisError

from consistency.base.connections import redis
from consistency.base.connections.batching import Batcher, split_by_size
from consistency.base.connections.loops import per_loop, spawn
from consistency.base.connections.outages import Outage
from consistency.base.locks.thread_lock import HeldLock
from consistency.base.values.errors import UnstorableValue
from consistency.base.values.jsonform import to_json

outage = Outage(logging.getLogger(__name__), "Publishing live events")

NOTICES = "interlock:runs"
MOVED, ENDED = "+", "!"
# Seconds that an event waits to be sent together with others, which saves most round trips.
LINGER = 0.01
MOST_UNSENT_BYTES = 4 * 2**20
# A reader must take a whole stream entry, so a burst of events is split into several entries.
CHUNK_BYTES = 128 * 2**10
MOST_KEPT_BYTES = 32 * 2**20
KEEP_WHILE_RUNNING, KEEP_IF_RESUMABLE, KEEP_OTHERWISE = 3600, 120, 15

# A worker that has lost the lock adds nothing. XADD refuses an id twice, so resending is safe.
PUBLISH = """
local results, notices = {}, {}
for i, chunk in ipairs(cmsgpack.unpack(ARGV[2])) do
    local token, id, oldest, keep, notice = unpack(chunk)
    results[i] = redis.call('GET', KEYS[2 * i - 1]) == token and 1 or 0
    if results[i] == 1 then
        local added = redis.pcall('XADD', KEYS[2 * i], 'MINID', oldest, id, 'events', ARGV[2 + i])
        if added.err and not redis.pcall('XRANGE', KEYS[2 * i], id, id)[1] then
            results[i] = added.err
        end
        redis.call('EXPIRE', KEYS[2 * i], keep)
        table.insert(notices, notice)
    end
end
redis.call('PUBLISH', ARGV[1], table.concat(notices, ' '))
return results
"""


def stream_key(run_id: uuid.UUID) -> str:
    return f"interlock:events:{run_id}"


def worker_channel(worker: uuid.UUID) -> str:
    return f"interlock:worker:{worker}"


def announce_end(run_id: uuid.UUID) -> None:
    _publish_soon(NOTICES, f"{ENDED}{run_id}")


def nudge_worker(worker: uuid.UUID) -> None:
    """Have the worker look at its runs now, not at its next heartbeat."""
    _publish_soon(worker_channel(worker), "look")


def _publish_soon(channel: str, message: str) -> None:
    async def publish() -> None:
        with contextlib.suppress(RedisError):  # The listener also asks Postgres now and then.
            await redis.client().publish(channel, message)

    spawn(publish())


class Chunk(NamedTuple):
    keys: tuple[str, str]
    details: tuple[str, str, str, int, str]
    events: bytes


class EventWriter:
    """Numbers an attempt's events from 1, so that a reader can tell when some are missing."""

    def __init__(self, run_id: uuid.UUID, thread: int, fence: int, lock: HeldLock) -> None:
        self._run_id, self._fence, self._lock = run_id, fence, lock
        # Sent with the first events, for readers who follow the whole thread.
        self._thread_notice = f" {MOVED}{thread}"
        self._unsent: list[tuple[str, bytes]] = []
        self._unsent_bytes = 0
        self._count = 0
        self._kept: deque[tuple[str, int]] = deque()
        self._kept_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._sending = asyncio.Lock()

    async def emit(self, name: str, data: Any) -> None:
        try:
            encoded = to_json(data)
        except UnstorableValue as error:
            await self.emit_unsendable(name, error)
        else:
            await self.emit_json(name, encoded)

    async def emit_unsendable(self, name: str, error: UnstorableValue) -> None:
        await self.emit("gap", {"reason": "unsendable", "mode": name, "message": str(error)})

    async def emit_json(self, name: str, encoded: bytes) -> None:
        self._unsent.append((name, encoded))
        self._unsent_bytes += len(encoded)
        if self._unsent_bytes > MOST_UNSENT_BYTES:
            await self.flush()
        elif self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(LINGER, lambda: spawn(self.flush()))

    async def end(self, is_resumable: bool) -> None:
        if not await self.flush(ENDED, KEEP_IF_RESUMABLE if is_resumable else KEEP_OTHERWISE):
            announce_end(self._run_id)

    async def flush(self, notice: str = MOVED, keep: int = KEEP_WHILE_RUNNING) -> bool:
        """Events that Redis does not take are dropped: the run matters more than its stream."""
        async with self._sending:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if not self._unsent:
                return False
            *earlier, last = split_by_size(self._unsent, lambda event: len(event[1]), CHUNK_BYTES)
            self._unsent, self._unsent_bytes = [], 0
            chunks = [self._chunk_of(events, MOVED, keep) for events in earlier]
            chunks.append(self._chunk_of(last, notice, keep))
            try:
                # If Redis has been emptied, the lock is free, and this worker can take it again.
                if await _submit(chunks) or (await self._lock.renew() and await _submit(chunks)):
                    outage.end()
                    return True
            except RedisError as error:
                outage.report(error)
            return False

    def _chunk_of(self, named: list[tuple[str, bytes]], notice: str, keep: int) -> Chunk:
        events = ormsgpack.packb(named)
        self._count += len(named)
        entry_id = f"{self._fence}-{self._count}"
        self._kept.append((entry_id, len(events)))
        self._kept_bytes += len(events)
        oldest = "0"
        while self._kept_bytes > MOST_KEPT_BYTES and len(self._kept) > 1:
            self._kept_bytes -= self._kept.popleft()[1]
            oldest = self._kept[0][0]
        notices, self._thread_notice = f"{notice}{self._run_id}{self._thread_notice}", ""
        details = (self._lock.token, entry_id, oldest, keep, notices)
        return Chunk((self._lock.key, stream_key(self._run_id)), details, events)


async def _submit(chunks: list[Chunk]) -> bool:
    return all(await asyncio.gather(*map(_batcher().submit, chunks)))


async def _send(chunks: list[Chunk]) -> list[bool | Exception]:
    keys = [key for chunk in chunks for key in chunk.keys]
    details = ormsgpack.packb([chunk.details for chunk in chunks])
    events = [chunk.events for chunk in chunks]
    results = await redis.client().eval(PUBLISH, len(keys), *keys, NOTICES, details, *events)
    return [
        RedisError(each.decode()) if isinstance(each, bytes) else bool(each) for each in results
    ]


@per_loop
def _batcher() -> Batcher[Chunk, bool]:
    return Batcher(_send)
