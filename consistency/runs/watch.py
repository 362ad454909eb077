"""Hearing that a run has moved or ended. A watcher holds no connection of its own."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Iterator

from consistency.connections import postgres, redis
from consistency.connections.loops import per_loop, spawn
from consistency.runs.events import ENDED, NOTICES

# Ends are pushed. This is the net under a lost notice: one statement for all watched runs.
CHECK_EVERY = 1.0
# The worker publishes a run's last events just after it commits the end, so give it a moment.
LONG_ENDED = """
SELECT watched.run_id FROM json_array_elements_text(%(runs)s::json) AS watched(run_id)
WHERE NOT EXISTS (
    SELECT FROM consistency_run WHERE run_id = watched.run_id::uuid
        AND (finished_at IS NULL OR finished_at > now() - interval '0.5 s')
    OFFSET 0
)
"""


class Watch:
    def __init__(self, wants_events: bool) -> None:
        self.has_ended = False
        self._wants_events = wants_events
        self._news = asyncio.Event()

    def notify(self, has_ended: bool) -> None:
        self.has_ended |= has_ended
        if has_ended or self._wants_events:
            self._news.set()

    async def wait(self, timeout: float) -> bool:
        """Return whether there has been news since the last wait."""
        try:
            async with asyncio.timeout(timeout):
                await self._news.wait()
        except TimeoutError:
            return False
        self._news.clear()
        return True


class Switchboard:
    """One Redis subscription for the process, fanned out in memory."""

    def __init__(self) -> None:
        self.watches: dict[str, set[Watch]] = {}
        spawn(redis.listen(NOTICES, self._on_notices, self._on_subscribed))
        spawn(self._check_for_lost_notices())

    def _notify(self, run_id: str, has_ended: bool) -> None:
        for watch in self.watches.get(run_id, ()):
            watch.notify(has_ended)

    def _on_notices(self, message: bytes) -> None:
        for notice in message.decode().split():
            self._notify(notice[1:], notice[0] == ENDED)

    def _on_subscribed(self) -> None:
        for run_id in self.watches:
            self._notify(run_id, has_ended=False)

    async def _check_for_lost_notices(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY)
            if self.watches:
                with contextlib.suppress(postgres.DatabaseDown):
                    for row in await postgres.fetch(LONG_ENDED, runs=json.dumps([*self.watches])):
                        self._notify(row.run_id, has_ended=True)


switchboard = per_loop(Switchboard)


@contextlib.contextmanager
def watching(run_id: uuid.UUID, *, wants_events: bool) -> Iterator[Watch]:
    watches, key, watch = switchboard().watches, str(run_id), Watch(wants_events)
    watches.setdefault(key, set()).add(watch)
    try:
        yield watch
    finally:
        watches[key].discard(watch)
        if not watches[key]:
            del watches[key]
