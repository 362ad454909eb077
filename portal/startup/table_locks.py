"""Locking every table for a database migration, while other processes are using the tables."""

import itertools
import time

from django.db import OperationalError, connection, transaction
from psycopg.errors import DeadlockDetected, LockNotAvailable

from consistency.base.errors import Unavailable

TIMEOUT = 20
# Most waits are far below `deadlock_timeout`. Autovacuum yields only to a wait that is above it.
WAITS = ["50ms"] * 10 + ["1500ms"]
# Cancels sessions that hold this table and wait for one that we locked. They retry or answer 503.
CANCEL_DEADLOCKED = """
SELECT pg_cancel_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE relation = %s::regclass AND granted AND usename = session_user
    AND wait_event_type = 'Lock' AND pg_backend_pid() = ANY(pg_blocking_pids(pid))
"""


def lock_tables() -> None:
    """Call it in the migration's transaction. Locking tables only as needed would deadlock."""
    give_up_at = time.monotonic() + TIMEOUT
    with connection.cursor() as cursor:
        for table in sorted(connection.introspection.django_table_names(only_existing=True)):
            waits = itertools.cycle(WAITS)
            while not _try_lock(table, next(waits)):
                if time.monotonic() > give_up_at:
                    raise Unavailable(
                        "Nothing was changed: a long transaction, such as a backup, is using "
                        f"{table}. Try again when it has ended."
                    )
                cursor.execute("SELECT pg_stat_clear_snapshot()")
                cursor.execute(CANCEL_DEADLOCKED, [table])
        cursor.execute("SET LOCAL lock_timeout TO DEFAULT")


def _try_lock(table: str, wait: str) -> bool:
    try:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SELECT set_config('lock_timeout', %s, true)", [wait])
            cursor.execute(f"LOCK TABLE {connection.ops.quote_name(table)}")
    except OperationalError as error:
        if not isinstance(error.__cause__, LockNotAvailable | DeadlockDetected):
            raise
        return False
    return True
