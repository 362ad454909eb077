"""Running a test's own SQL. Connecting costs far more than a statement, and tests poll."""

import contextlib
import select
import threading

import psycopg
from psycopg.rows import namedtuple_row


class Session:
    """Keeps one connection between statements. Any thread may use it, also across restarts."""

    def __init__(self):
        self._lock = threading.Lock()
        self._url = self._idle = None

    def execute(self, url, statement, params):
        if kept := self._take(url):
            # It may have been told to end a moment ago, and then runs nothing more.
            with contextlib.suppress(psycopg.errors.AdminShutdown):
                return self._execute(url, kept, statement, params)
        return self._execute(url, _connect(url), statement, params)

    def close(self):
        self._keep(None, None)

    def _execute(self, url, connection, statement, params):
        try:
            cursor = connection.execute(statement, params)
            rows = cursor.fetchall() if cursor.description else None
        except BaseException:
            connection.close()
            raise
        self._keep(url, connection)
        return rows

    def _take(self, url):
        with self._lock:
            if self._idle and self._url == url and not _was_hung_up_on(self._idle):
                connection, self._idle = self._idle, None
                return connection
        return None

    def _keep(self, url, connection):
        with self._lock:
            if self._idle:
                self._idle.close()
            self._url, self._idle = url, connection


def _connect(url):
    return psycopg.connect(
        url,
        application_name="tests",  # `reencrypt` takes a nameless one for release 0.1.0's.
        autocommit=True,
        prepare_threshold=None,
        row_factory=namedtuple_row,
    )


def _was_hung_up_on(connection):
    """An idle connection has nothing to read, unless the server has said goodbye."""
    watch = select.poll()
    watch.register(connection.fileno(), select.POLLIN)
    return bool(watch.poll(0))
