"""The async connection pool for the statements on a run's path. Other code uses the ORM."""

import asyncio
import logging
import select
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import psycopg
from django.conf import settings
from django.db import connections
from psycopg.rows import namedtuple_row
from psycopg_pool import AsyncConnectionPool

from consistency.base.connections.deadline import Deadline
from consistency.base.connections.loops import per_loop, spawn
from consistency.base.connections.outages import Outage

outage = Outage(logging.getLogger(__name__), "Postgres")

T = TypeVar("T")
Connection = psycopg.AsyncConnection[Any]

POOL_SIZE = 5
SEARCH_POOL_SIZE = 3
WAIT_FOR_CONNECTION = 3.0
# Lost connection, read-only standby, idle timeout, deadlock, lack of resources, shutdown.
TRANSIENT_ERRORS = ("08", "25006", "25P03", "40", "53", "57")
# A process that freezes inside a transaction must not keep a thread's row locked.
IDLE_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = '5s'"
BEGIN = f"BEGIN; {IDLE_LIMIT}"
# A plan that was prepared while a table was tiny stays in use when it has grown, so force index
# scans. Plain index scans also clear the dead entries that a queue leaves behind. JIT and parallel
# workers are off, since these settings make an unavoidable table scan look costly enough for both.
TUNING = """
SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
SET max_parallel_workers_per_gather = 0; SET plan_cache_mode = force_generic_plan;
-- Where the server has it: the default takes four times as long to compress text.
SELECT set_config(name, 'lz4', false) FROM pg_settings
WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)
"""
SEARCH_TUNING = "SET jit = off; SET plan_cache_mode = force_custom_plan"

_open_transaction: ContextVar[Connection | None] = ContextVar("transaction", default=None)
# Connections opened since the last read-only error. Older ones may lead to a demoted primary.
_trusted: weakref.WeakSet[psycopg.BaseConnection[Any]] = weakref.WeakSet()
_after_commit: ContextVar[list[Callable[[], object]]] = ContextVar("after_commit")


class DatabaseDown(Exception):
    """Postgres did not answer. A write that was in flight may or may not have been committed."""


class Pool(AsyncConnectionPool[Connection]):
    """Hands out the most recently used connection, whose server process has warm CPU caches.

    That saves about 13% of a run's latency. psycopg-pool has no option for it, hence `_pool`.
    """

    async def getconn(self, timeout: float | None = None) -> Connection:
        self._pool.rotate(1)
        return await super().getconn(timeout)

    async def putconn(self, conn: Connection) -> None:
        # Cancelled midway, the pool would lose the connection for good, and a caller who waits.
        await asyncio.shield(spawn(super().putconn(conn)))


async def fetch(statement: str, /, **params: Any) -> list[Any]:
    """Run one statement, in the open transaction if there is one, and return named tuples."""
    if connection := _open_transaction.get():
        return await _fetch(connection, statement, params)
    async with _borrow(_pool()) as connection:
        return await _fetch(connection, statement, params)


async def fetch_as(row_type: Callable[..., T], statement: str, /, **params: Any) -> list[T]:
    """As `fetch`, for a statement whose columns are the fields of `row_type`, in their order."""
    return [row_type(*row) for row in await fetch(statement, **params)]


async def search(statement: str, /, **params: Any) -> list[Any]:
    """Run a read whose best plan depends on its parameters, outside any transaction.

    Searches have their own pool, so that slow ones delay no run or API key check.
    """
    async with _borrow(_search_pool()) as connection:
        return await _fetch(connection, statement, params)


async def fetch_one(statement: str, /, **params: Any) -> Any:
    rows = await fetch(statement, **params)
    return rows[0] if rows else None


@asynccontextmanager
async def transaction() -> AsyncIterator[None]:
    if _open_transaction.get():
        yield
        return
    async with _borrow(_pool()) as connection:
        token = _open_transaction.set(connection)
        _after_commit.set([])
        try:
            await connection.execute(BEGIN, prepare=False)
            yield
            await connection.commit()
        except Exception:
            if not connection.broken:
                await connection.rollback()
            raise
        finally:
            _open_transaction.reset(token)
    for callback in _after_commit.get():
        callback()


def is_in_transaction() -> bool:
    return _open_transaction.get() is not None


def after_commit(callback: Callable[[], object]) -> None:
    if _open_transaction.get():
        _after_commit.get().append(callback)
    else:
        callback()


async def until_it_answers(work: Callable[[], Awaitable[T]]) -> T:
    """Repeat `work` through an outage. It must be safe to do twice."""
    while True:
        try:
            return await work()
        except DatabaseDown:
            await asyncio.sleep(0.25)


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Put a time limit on a read, since a frozen server keeps its connections open."""
    try:
        async with asyncio.timeout(seconds):
            return await work
    except TimeoutError:
        raise DatabaseDown(f"no answer within {seconds:g} s") from None


async def _fetch(connection: Connection, statement: str, params: dict[str, Any]) -> list[Any]:
    cursor = await connection.execute(statement, params, binary=True)
    return await cursor.fetchall() if cursor.rownumber is not None else []


@asynccontextmanager
async def _borrow(connections: Pool) -> AsyncIterator[Connection]:
    try:
        if connections.closed:
            await connections.open()
        connection = await connections.getconn()
        while not is_reusable(connection):
            await connection.close()
            await connections.putconn(connection)
            connection = await connections.getconn()
        try:
            with Deadline(connection, settings.INTERLOCK_STATEMENT_SECONDS):
                yield connection
        except psycopg.errors.ReadOnlySqlTransaction:
            # The server has been demoted to a standby. New connections find the new primary.
            _trusted.clear()
            raise
        finally:
            await connections.putconn(connection)
    except psycopg.Error as error:
        raise_if_outage(error)
        raise
    outage.end()


def raise_if_outage(error: psycopg.Error) -> None:
    if error.sqlstate is None and "cannot allocate memory" in str(error):
        # libpq reports it like a lost connection, but trying again would never end.
        raise MemoryError(str(error)) from error
    is_lost = error.sqlstate is None and isinstance(error, psycopg.OperationalError)
    if is_lost or (error.sqlstate or "").startswith(TRANSIENT_ERRORS):
        outage.report(error)
        raise DatabaseDown(str(error).partition("\n")[0]) from error


def trust(new: psycopg.BaseConnection[Any]) -> None:
    _trusted.add(new)


def is_reusable(connection: psycopg.BaseConnection[Any]) -> bool:
    """An idle connection has nothing to read, unless the server has closed it."""
    if connection not in _trusted:
        return False
    watch = select.poll()
    watch.register(connection.fileno(), select.POLLIN)
    return not watch.poll(0)


async def _configure(tuning: str, connection: Connection) -> None:
    with Deadline(connection, settings.INTERLOCK_STATEMENT_SECONDS):
        cursor = await connection.execute("SELECT pg_backend_pid() AS pid", prepare=False)
        row: Any = await cursor.fetchone()
        # A pooler such as PgBouncer announces a made-up process id, and keeps no session state.
        if row.pid == connection.info.backend_pid:
            await connection.execute(tuning, prepare=False)
            connection.prepare_threshold = 1
        # After a failover this starts a new era, so that no lost id is given out again. Behind a
        # pooler, the first claim of a run starts it.
        with suppress(psycopg.errors.UndefinedFunction):  # Not migrated yet.
            await connection.execute("SELECT consistency_era()", prepare=False)
    trust(connection)


@per_loop
def _pool() -> Pool:
    return _new_pool(POOL_SIZE, WAIT_FOR_CONNECTION, TUNING)


@per_loop
def _search_pool() -> Pool:
    # Waiting behind slow searches is no sign of an outage.
    return _new_pool(SEARCH_POOL_SIZE, settings.INTERLOCK_STATEMENT_SECONDS, SEARCH_TUNING)


def _new_pool(size: int, wait: float, tuning: str) -> Pool:
    params = connections["default"].get_connection_params()
    del params["cursor_factory"], params["context"]
    return Pool(
        kwargs={
            **params,
            "autocommit": True,
            "prepare_threshold": None,
            "row_factory": namedtuple_row,
        },
        configure=partial(_configure, tuning),
        min_size=1,
        max_size=size,
        timeout=wait,
        # Give up early and reconnect on demand, since the pool's back-off grows to minutes.
        reconnect_timeout=1,
        open=False,
    )
