"""Waiting for news of a run or a thread. All watchers in a process share one connection."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager

from consistency.base.connections import postgres, redis
from consistency.base.connections.loops import per_loop, spawn
from consistency.queue.events import ENDED, NOTICES

# Redis announces each run's end. In case a notice is lost, one statement checks all watched runs.
CHECK_EVERY = 1.0
# The worker publishes a run's last events just after it commits the end, so give it a moment.
IS_OVER = "finished_at <= now() - interval '0.5 s'"
LONG_ENDED = f"""
SELECT watched.run_id FROM json_array_elements_text(%(runs)s::json) AS watched(run_id)
WHERE NOT EXISTS (
    SELECT FROM consistency_run WHERE run_id = watched.run_id::uuid
        AND (finished_at IS NULL OR NOT {IS_OVER})
    OFFSET 0
)
"""
# The watched threads whose latest run is not the one given. The run is -1 if the thread is gone.
MOVED_ON = """
SELECT watched.key AS thread, latest.run FROM json_each_text(%(threads)s::json) AS watched,
LATERAL (
    SELECT coalesce(
        (SELECT coalesce(last_run, 0) FROM consistency_thread WHERE id = watched.key::bigint), -1
    ) AS run OFFSET 0
) AS latest
WHERE latest.run <> watched.value::bigint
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


class RunWatcher:
    """One Redis subscription for the process, fanned out in memory."""

    def __init__(self) -> None:
        self.runs: dict[str, set[Watch]] = {}
        self.threads: dict[str, set[Watch]] = {}
        self._latest_runs: dict[str, int] = {}
        spawn(redis.listen(NOTICES, self._on_notices, self._on_subscribed))
        spawn(self._check_for_lost_notices())

    def _notify(self, key: str, has_ended: bool) -> None:
        for watch in self.runs.get(key) or self.threads.get(key) or ():
            watch.notify(has_ended)

    def _on_notices(self, message: bytes) -> None:
        for notice in message.decode().split():
            self._notify(notice[1:], notice[0] == ENDED)

    def _on_subscribed(self) -> None:
        for run_id in self.runs:
            self._notify(run_id, has_ended=False)

    async def _check_for_lost_notices(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY)
            with contextlib.suppress(postgres.DatabaseDown):
                await self._check_runs()
                await self._check_threads()

    async def _check_runs(self) -> None:
        if self.runs:
            for row in await postgres.fetch(LONG_ENDED, runs=json.dumps([*self.runs])):
                self._notify(row.run_id, has_ended=True)

    async def _check_threads(self) -> None:
        self._latest_runs = {thread: self._latest_runs.get(thread, 0) for thread in self.threads}
        if self.threads:
            for row in await postgres.fetch(MOVED_ON, threads=json.dumps(self._latest_runs)):
                self._latest_runs[row.thread] = row.run
                self._notify(row.thread, has_ended=row.run == -1)


run_watcher = per_loop(RunWatcher)


def watching(run_id: uuid.UUID, *, wants_events: bool) -> AbstractContextManager[Watch]:
    return _registered(run_watcher().runs, str(run_id), Watch(wants_events))


def watching_thread(thread: int) -> AbstractContextManager[Watch]:
    """The watch has news when a run starts, and ends when the thread is deleted."""
    return _registered(run_watcher().threads, str(thread), Watch(wants_events=True))


@contextlib.contextmanager
def _registered(watches: dict[str, set[Watch]], key: str, watch: Watch) -> Iterator[Watch]:
    watches.setdefault(key, set()).add(watch)
    try:
        yield watch
    finally:
        watches[key].discard(watch)
        if not watches[key]:
            del watches[key]
