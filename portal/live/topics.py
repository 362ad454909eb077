"""The topics, and announcing that one has changed."""

import asyncio
from enum import StrEnum

from channels.layers import get_channel_layer
from redis.exceptions import RedisError

from consistency.base.connections import postgres, redis
from consistency.base.connections.loops import per_loop, spawn

# A process sends each topic at most this often, however busy it is.
INTERVAL = 0.2


class Topic(StrEnum):
    ACTIVITY = "activity"
    INBOX = "inbox"
    LOCKS = "locks"
    MIGRATIONS = "migrations"
    RUNS = "runs"


PERMISSIONS: dict[str, str] = {
    Topic.ACTIVITY: "consistency.view_run",
    Topic.INBOX: "consistency.view_pendingaction",
    Topic.LOCKS: "consistency.view_worker",
    Topic.MIGRATIONS: "consistency.view_statemigration",
    Topic.RUNS: "consistency.view_run",
}


def announce(topic: Topic) -> None:
    """Sends the topic after the open transaction commits. Needs an event loop, and never waits."""
    postgres.after_commit(lambda: _sender().add(topic))


class Sender:
    def __init__(self) -> None:
        self._due: set[Topic] = set()
        self._task: asyncio.Task[None] | None = None

    def add(self, topic: Topic) -> None:
        self._due.add(topic)
        if self._task is None or self._task.done():
            self._task = spawn(self._send())

    async def _send(self) -> None:
        while self._due:
            topics, self._due = self._due, set()
            try:
                for name in map(str, topics):
                    await get_channel_layer().group_send(name, {"type": "changed", "topic": name})
            except (RedisError, OSError) as error:
                redis.outage.report(error)
            await asyncio.sleep(INTERVAL)


_sender = per_loop(Sender)
