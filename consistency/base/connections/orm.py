"""Using the ORM from async code, away from a run's path.

Django's own async methods count on its request cycle to replace a broken connection, and neither
the API nor a worker has that cycle. Calls made here share a few threads, each with one
connection. As in the async pool, a call has a deadline, and an outage raises `DatabaseDown`.
"""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import psycopg
from django import db
from django.conf import settings
from django.db import connection, transaction

from consistency.base.connections import postgres
from consistency.base.connections.deadline import hang_up

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 2

_threads = ThreadPoolExecutor(THREADS, "orm")
_search_thread = ThreadPoolExecutor(1, "orm-search")


async def call(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """For example, `await orm.call(crons.first)`. It never joins a `postgres.transaction()`."""
    return await _on(_threads, lambda: work(*args, **kwargs))


async def search(work: Callable[[], T]) -> T:
    """As `call`, on a thread of its own, so that a slow search keeps no change waiting."""
    return await _on(_search_thread, work)


def atomic(work: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Turn a function that uses the ORM into an async function that runs in one transaction."""

    @transaction.atomic
    def in_transaction(*args: P.args, **kwargs: P.kwargs) -> T:
        with connection.cursor() as cursor:
            cursor.execute(postgres.IDLE_LIMIT)
        return work(*args, **kwargs)

    @functools.wraps(work)
    async def in_thread(*args: P.args, **kwargs: P.kwargs) -> T:
        return await call(in_transaction, *args, **kwargs)

    return in_thread


async def _on(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    result = asyncio.wrap_future(threads.submit(_run, work))
    return await postgres.within(settings.INTERLOCK_STATEMENT_SECONDS, result)


def _run(work: Callable[[], T]) -> T:
    try:
        current = _connect()
        # Without it, a server that has gone silent would keep this thread for ever.
        deadline = threading.Timer(settings.INTERLOCK_STATEMENT_SECONDS, hang_up, [current])
        deadline.start()
        try:
            return work()
        finally:
            deadline.cancel()
    except db.Error as error:
        # After a failover, a new connection finds the new primary.
        connection.close()
        if isinstance(error.__cause__, psycopg.Error):
            postgres.raise_if_outage(error.__cause__)
        raise


def _connect() -> Any:
    """This thread's psycopg connection, replaced first if the server has closed it."""
    current = connection.connection
    if current is None or current.closed or not postgres.is_reusable(current):
        connection.close()
        connection.ensure_connection()
        postgres.trust(connection.connection)
    return connection.connection
