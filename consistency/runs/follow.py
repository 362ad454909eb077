"""Reading a run's events, in order and complete, or with a `gap` where some are missing."""

import functools
import uuid
from collections.abc import AsyncIterator
from typing import NamedTuple

import ormsgpack
from redis.exceptions import RedisError

from consistency.connections import postgres, redis
from consistency.connections.batching import Batcher
from consistency.connections.loops import per_loop
from consistency.runs.events import stream_key
from consistency.runs.rows import RunRow, run_by_key
from consistency.runs.watch import watching

KEEP_ALIVE_EVERY = 5.0
PAGE = 32

# An attempt's fence, and an event's number within the attempt.
Position = tuple[int, int]
START: Position = (0, 0)


class Event(NamedTuple):
    name: str
    data: bytes
    position: Position | None = None


GAP = Event("gap", b'{"reason":"expired"}')


async def follow(run_id: uuid.UUID, after: Position = START) -> AsyncIterator[list[Event]]:
    """Yield events as they come, and an empty list now and then while none do.

    It stops when the run has ended, with or without an `end` event: Redis may have lost that.
    """
    with watching(run_id, wants_events=True) as watch:
        while True:
            has_ended = watch.has_ended
            try:
                chunks = await _reader().submit((stream_key(run_id), after))
            except RedisError:
                chunks = []
            events = []
            for event in (event for chunk in chunks for event in chunk):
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
            if len(chunks) == PAGE:
                continue
            if has_ended:
                return
            if not await watch.wait(KEEP_ALIVE_EVERY):
                yield []


async def until_ended(run: RunRow) -> AsyncIterator[RunRow | None]:
    """Yield None now and then while the run goes on, and lastly its finished row."""
    read = functools.partial(run_by_key, run.id)
    with watching(run.run_id, wants_events=False) as watch:
        # Read once more, since the run may have ended before the watch began.
        while not (run := await postgres.until_it_answers(read)).finished_at:
            while not await watch.wait(KEEP_ALIVE_EVERY):
                yield None
    yield run


async def _read(requests: list[tuple[str, Position]]) -> list[list[list[Event]]]:
    """Read many streams in one round trip. Readers at the same position share the result."""
    distinct = list(dict.fromkeys(requests))
    async with redis.client().pipeline(transaction=False) as pipeline:
        for key, (fence, number) in distinct:
            pipeline.xrange(key, f"({fence}-{number}", count=PAGE)
        replies = dict(zip(distinct, await pipeline.execute(), strict=True))
    return [[_events_in(*entry) for entry in replies[request]] for request in requests]


def _events_in(entry_id: bytes, fields: dict[bytes, bytes]) -> list[Event]:
    fence, last = map(int, entry_id.split(b"-"))
    events = ormsgpack.unpackb(fields[b"events"])
    numbered = enumerate(events, last - len(events) + 1)
    return [Event(name, data, (fence, number)) for number, (name, data) in numbered]


@per_loop
def _reader() -> Batcher[tuple[str, Position], list[list[Event]]]:
    return Batcher(_read)
