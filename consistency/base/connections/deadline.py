"""Giving up on a Postgres connection that has gone silent.

TCP's own timeouts miss a proxy that acknowledges packets and passes none on. Cancelling the task
is no help either: psycopg then waits, on the same socket, for the server to confirm.
"""

import asyncio
import contextlib
import os
import socket
from typing import Any

import psycopg

# If the timer fires this late, the event loop was blocked and the reply may be waiting unread.
LATE = 0.5


class Deadline:
    """Shuts the socket after `seconds`, so that whatever waits on it sees a lost connection."""

    def __init__(self, connection: psycopg.AsyncConnection[Any], seconds: float) -> None:
        self._connection, self._seconds = connection, seconds
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> None:
        self._start()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _start(self) -> None:
        self._timer: asyncio.TimerHandle = self._loop.call_later(self._seconds, self._expire)

    def _expire(self) -> None:
        if self._loop.time() - self._timer.when() > LATE:
            self._start()
            return
        hang_up(self._connection)


def hang_up(connection: psycopg.BaseConnection[Any]) -> None:
    with (
        contextlib.suppress(OSError, psycopg.OperationalError),  # It is closed already.
        socket.socket(fileno=os.dup(connection.fileno())) as same,
    ):
        same.shutdown(socket.SHUT_RDWR)
