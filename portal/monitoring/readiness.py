"""Whether a run could succeed right now, and if not, why."""

import asyncio
import contextlib
import functools
import time
from typing import Any

from django.db.migrations.loader import MigrationLoader
from psycopg.errors import DiskFull, Error, ReadOnlySqlTransaction, UndefinedTable

from consistency.base.connections import postgres, redis
from consistency.base.connections.loops import per_loop, spawn
from consistency.queue.workers import served_graphs
from consistency.records.installation import restores
from portal.deployment import deployments

APPLIED = "SELECT app, name FROM django_migrations"
# Creates a table, because on a full disk an existing table may still have room in its pages. The
# exception rolls the table back. The check is skipped for a role that may not create tables.
PROBE_WRITE = """
DO $$ BEGIN
    EXECUTE format(
        'CREATE TABLE interlock_probe_%%s WITH (fillfactor = 10) AS SELECT generate_series(1, 100)',
        pg_backend_pid());
    RAISE EXCEPTION 'There is room.';
EXCEPTION WHEN raise_exception OR insufficient_privilege THEN NULL;
END $$
"""
# `/ready` needs no key, so the result of one successful write is reused for this many seconds.
WRITE_EVERY = 1.0
# Each limit on connections that applies to us.
CONNECTIONS = """
WITH open AS (SELECT datname, usename FROM pg_stat_activity WHERE datid > 0 AND usesysid > 0)
SELECT 'max_connections' AS name, (SELECT count(*) FROM open) AS used,
    current_setting('max_connections')::int
        - current_setting('superuser_reserved_connections')::int
        - coalesce(current_setting('reserved_connections', true)::int, 0) AS most
UNION ALL
SELECT 'the database''s CONNECTION LIMIT',
    (SELECT count(*) FROM open WHERE datname = current_database()), datconnlimit
FROM pg_database WHERE datname = current_database() AND datconnlimit >= 0
UNION ALL
SELECT 'the role''s CONNECTION LIMIT',
    (SELECT count(*) FROM open WHERE usename = session_user), rolconnlimit
FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0
"""
FEW_CONNECTIONS = 5
TIMEOUT = 3.0
NO_DATABASE = {"database": "Postgres does not answer."}
FULL_DISK = {"database": "Postgres cannot store anything more: its disk is full."}
READ_ONLY = {"database": "Postgres is read-only."}
NO_REDIS = {"redis": "Redis does not answer, or refuses writes."}


async def problems() -> dict[str, str]:
    """A sentence for each part that is not ready."""
    # In a separate task, because psycopg is slow to return from a cancelled statement.
    checking = asyncio.shield(spawn(_database_problems()))
    is_redis_usable = spawn(redis.is_usable())
    try:
        found = await postgres.within(TIMEOUT, checking)
    except postgres.DatabaseDown:
        found = NO_DATABASE
    return found if await is_redis_usable else found | NO_REDIS


async def warnings() -> dict[str, str]:
    """What will soon stop runs. Listed in `problems`, it would take every web process offline."""
    try:
        limits = await postgres.within(TIMEOUT, asyncio.shield(spawn(_connection_limits())))
    except postgres.DatabaseDown:
        return {}
    for name, used, most in limits:
        if most - used <= max(FEW_CONNECTIONS, most // 10):
            return {
                "connections": f"Postgres is running out of connections: {used} are open, "
                f"and {name} allows {most}."
            }
    return {}


async def _connection_limits() -> list[Any]:
    with contextlib.suppress(postgres.DatabaseDown):
        return await postgres.fetch(CONNECTIONS)
    return []


async def _database_problems() -> dict[str, str]:
    try:
        if missing := await _unapplied_migrations():
            return {"migrations": f"Run `interlock migrate`. Not applied: {', '.join(missing)}."}
        if refused := await _write_probe().result():
            return refused
        if await restores.held_since():
            return {"restore": restores.HELD}
        if unserved := sorted(deployments().keys() - await served_graphs()):
            return {"workers": f"No worker is consuming runs of: {', '.join(unserved)}."}
    except postgres.DatabaseDown:
        return NO_DATABASE
    return {}


class WriteProbe:
    def __init__(self) -> None:
        self._latest: asyncio.Task[dict[str, str]] | None = None
        self._began_at = 0.0

    def result(self) -> asyncio.Task[dict[str, str]]:
        is_old = time.monotonic() - self._began_at > WRITE_EVERY
        if self._latest is None or (self._latest.done() and (is_old or self._latest.result())):
            self._latest, self._began_at = spawn(self._write()), time.monotonic()
        return self._latest

    async def _write(self) -> dict[str, str]:
        try:
            await postgres.fetch(PROBE_WRITE)
        except postgres.DatabaseDown as error:
            if isinstance(error.__cause__, DiskFull):
                return FULL_DISK
            return READ_ONLY if isinstance(error.__cause__, ReadOnlySqlTransaction) else NO_DATABASE
        except Error as error:
            return {"database": f"Postgres refuses to write: {type(error).__name__}."}
        return {}


_write_probe = per_loop(WriteProbe)


async def _unapplied_migrations() -> list[str]:
    try:
        applied = {tuple(row) for row in await postgres.fetch(APPLIED)}
    except UndefinedTable:
        applied = set()
    return [f"{app}.{name}" for app, name in sorted(_known_migrations() - applied)]


@functools.cache
def _known_migrations() -> set[tuple[str, str]]:
    return set(MigrationLoader(None).graph.nodes)
