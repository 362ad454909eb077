"""Reading a run's events, in order and complete, or with a `gap` where some are missing."""

import functools
import uuid
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import ormsgpack
from redis.exceptions import RedisError

from consistency.base.connections import postgres, redis
from consistency.base.connections.batching import Batcher
from consistency.base.connections.loops import per_loop
from consistency.queue.events import stream_key
from consistency.queue.watch import watching
from consistency.records.runs.rows import RunRow, run_by_key

KEEP_ALIVE_EVERY = 5.0
# A reader takes about this many bytes at a time. That bounds the memory of a slow reader, and keeps
# a reader that is far behind from delaying the others in its round trip.
PAGE_BYTES = 256 * 2**10
# For each stream: whether the page is full, then the id and the events of each entry.
READ = f"""
local pages = {{}}
for i, key in ipairs(KEYS) do
    local page, after, size = {{0}}, ARGV[i], 0
    while page[1] == 0 do
        local entry = redis.call('XRANGE', key, '(' .. after, '+', 'COUNT', 1)[1]
        if not entry then break end
        after, size = entry[1], size + #entry[2][2]
        table.insert(page, after)
        table.insert(page, entry[2][2])
        if size >= {PAGE_BYTES} then page[1] = 1 end
    end
    pages[i] = page
end
return pages
"""
TAIL = f"""
local tail, before, size = {{}}, '+', 0
while size < {PAGE_BYTES} and #tail < 2 * tonumber(ARGV[1]) do
    local entry = redis.call('XREVRANGE', KEYS[1], before, '-', 'COUNT', 1)[1]
    if not entry then break end
    before, size = '(' .. entry[1], size + #entry[2][2]
    table.insert(tail, 1, entry[2][2])
    table.insert(tail, 1, entry[1])
end
return tail
"""

# An attempt's fence, and an event's number within the attempt.
Position = tuple[int, int]
START: Position = (0, 0)


class Event(NamedTuple):
    name: str
    data: bytes
    position: Position | None = None


class Page(NamedTuple):
    events: list[Event]
    is_full: bool


GAP = Event("gap", b'{"reason":"expired"}')


async def follow(
    run_id: uuid.UUID, after: Position = START, *, is_over: bool = False
) -> AsyncIterator[list[Event]]:
    """Yield events as they come, and an empty list now and then while none do.

    It stops when the run has ended, with or without an `end` event: Redis may have lost that.
    """
    with watching(run_id, wants_events=True) as watch:
        while True:
            has_ended = is_over or watch.has_ended
            try:
                page = await _reader().submit((stream_key(run_id), after))
            except RedisError:
                page = Page([], is_full=False)
            events = []
            for event in page.events:
                assert event.position
                if event.position <= after:
                    continue
                fence, number = event.position
                if number != (after[1] + 1 if fence == after[0] else 1):
                    events.append(GAP)
                events.append(event)
                after = event.position
            if events:
                yield events
            if events and events[-1].name == "end":
                return
            if page.is_full:
                continue
            if has_ended:
                return
            if not await watch.wait(KEEP_ALIVE_EVERY):
                yield []


async def latest_events(run_id: uuid.UUID, most: int = 500) -> list[Event]:
    """The tail of what Redis still holds, without waiting for more."""
    entries: Any = await redis.client().eval(TAIL, 1, stream_key(run_id), most)
    return _page(0, *entries).events[-most:]


async def until_ended(run: RunRow) -> AsyncIterator[RunRow | None]:
    """Yield None now and then while the run goes on, and lastly its finished row.

    Raises `NotFound` if its thread is deleted meanwhile.
    """
    read = functools.partial(run_by_key, run.id)
    with watching(run.run_id, wants_events=False) as watch:
        # Read once more, since the run may have ended before the watch began.
        while not (run := await postgres.until_it_answers(read)).finished_at:
            while not await watch.wait(KEEP_ALIVE_EVERY):
                yield None
    yield run


async def _read(requests: list[tuple[str, Position]]) -> list[Page]:
    """Read many streams in one round trip. Readers at the same position share the result."""
    distinct = list(dict.fromkeys(requests))
    keys = [key for key, _ in distinct]
    positions = [f"{fence}-{number}" for _, (fence, number) in distinct]
    replies = await redis.client().eval(READ, len(keys), *keys, *positions)
    pages = {request: _page(*reply) for request, reply in zip(distinct, replies, strict=True)}
    return [pages[request] for request in requests]


def _page(is_full: int, *entries: bytes) -> Page:
    events = []
    for entry_id, packed in zip(entries[::2], entries[1::2], strict=True):
        fence, last = map(int, entry_id.split(b"-"))
        chunk = ormsgpack.unpackb(packed)
        numbered = enumerate(chunk, last - len(chunk) + 1)
        events += [Event(name, data, (fence, number)) for number, (name, data) in numbered]
    return Page(events, bool(is_full))


@per_loop
def _reader() -> Batcher[tuple[str, Position], Page]:
    return Batcher(_read)
