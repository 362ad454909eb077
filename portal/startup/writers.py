"""Which key each process writes with, so that `reencrypt` can tell that it has the last word."""

import os
import socket
import time
import uuid
from typing import Any

from django.db import connection, transaction

from consistency.base.connections import postgres
from consistency.base.encryption_keys import SETTING, keyring
from consistency.base.errors import Conflict
from consistency.records.encryption_keys import NOTE_IN_USE, forget_other_keys

BEAT_EVERY = 2.0
# A process that misses this many beats counts as gone.
SILENT_BEATS = 3

# It marks its key as in use each time. So if a process was taken for gone and wakes up after
# `reencrypt`, no other starts without that key.
BEAT = f"""
WITH in_use AS ({NOTE_IN_USE})
INSERT INTO portal_writer (id, command, host, pid, key, seen_at)
VALUES (%(id)s, %(command)s, %(host)s, %(pid)s, %(key)s::text, now())
ON CONFLICT (id) DO UPDATE SET seen_at = now()
"""
FORGET_OLD = """
DELETE FROM portal_writer WHERE id IN (
    SELECT id FROM portal_writer WHERE seen_at < now() - interval '1 day' FOR UPDATE SKIP LOCKED
)
"""
# Release 0.1.0 records no key. Its workers have a heartbeat of their own.
SIGNS_OF_OTHERS = """
SELECT format('%%s on %%s (pid %%s) writes %%s', command, host, pid,
    CASE key WHEN '' THEN 'in the clear' ELSE 'with key ' || key END), seen_at
FROM portal_writer WHERE key <> %(key)s
UNION ALL
SELECT format('worker on %%s (pid %%s) does not say which key it writes with', host, pid),
    heartbeat_at
FROM consistency_worker AS worker
WHERE NOT EXISTS (SELECT FROM portal_writer WHERE (host, pid) = (worker.host, worker.pid))
"""
# Its web processes show only by their connections, which unlike ours have no name.
NAMELESS = """
SELECT format('a nameless connection from %s (Postgres pid %s) uses these tables, as release '
    '0.1.0 does', coalesce(host(client_addr), 'this machine'), pid)
FROM pg_stat_activity
WHERE datname = current_database() AND usename = session_user AND application_name = ''
    AND query ~ '\\m(consistency_|portal_|django_migrations)' AND pid <> pg_backend_pid()
"""
# A beat then comes either before the last check, or after the other keys are forgotten.
HOLD_BEATS = "LOCK TABLE portal_writer IN EXCLUSIVE MODE"
FORGET_OTHERS = "DELETE FROM portal_writer WHERE key <> %(key)s"


class WriterRow:
    """This process's row."""

    def __init__(self, command: str) -> None:
        self._row: dict[str, Any] = {
            "id": uuid.uuid4(),
            "command": command,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "key": _own_key(),
        }

    def add(self) -> None:
        with connection.cursor() as cursor:
            cursor.execute(BEAT, self._row)
            cursor.execute(FORGET_OLD)

    async def beat(self) -> None:
        await postgres.fetch(BEAT, **self._row)


class OtherWriters:
    """Those with another key. Any sign of life that one gives after this is made is a refusal."""

    def __init__(self) -> None:
        self._earlier = set(_rows(SIGNS_OF_OTHERS, {"key": _own_key()}))

    def wait_until_silent(self) -> None:
        until = time.monotonic() + (SILENT_BEATS * BEAT_EVERY if self._earlier else 0)
        self.refuse_if_alive()
        while time.monotonic() < until:
            time.sleep(0.2)
            self.refuse_if_alive()

    def refuse_if_alive(self) -> None:
        signs = set(_rows(SIGNS_OF_OTHERS, {"key": _own_key()})) - self._earlier
        if others := sorted({row[0] for row in [*signs, *_rows(NAMELESS)]}):
            raise Conflict(
                "Keep all the keys. Not every process is known to write as this command does:\n"
                + "".join(f"  {each}\n" for each in others)
                + f"Stop them, or start them anew from this release with this {SETTING}. "
                "`docker compose up --detach` does that, and `restart` does not. "
                "Then run this again."
            )

    def forget_with_their_keys(self) -> None:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(HOLD_BEATS)
            self.refuse_if_alive()
            cursor.execute(FORGET_OTHERS, {"key": _own_key()})
            forget_other_keys()


def _own_key() -> str:
    key = keyring().writing
    return key.id.hex() if key else ""


def _rows(statement: str, params: dict[str, Any] | None = None) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return list(cursor.fetchall())
