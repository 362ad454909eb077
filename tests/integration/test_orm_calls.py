"""The ORM from async code: few connections, and the same outages as the async pool."""

import asyncio

import pytest
from django.db import connection

from consistency.base.connections import orm
from consistency.base.connections.postgres import DatabaseDown
from tests.support.holds import sql

pytestmark = pytest.mark.usefixtures("database")


def ask(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0]


async def sessions():
    """The server processes behind many calls at once."""
    calls = (orm.call(ask, "SELECT pg_backend_pid(), pg_sleep(0.01)") for _ in range(20))
    return set(await asyncio.gather(*calls))


async def test_calls_share_a_few_connections_and_replace_those_that_were_cut():
    before = await sessions()
    assert len(before) <= orm.THREADS
    for pid in before:
        sql("SELECT pg_terminate_backend(%s, 5000)", pid)
    assert not before & await sessions()


async def test_connection_lost_in_a_transaction_is_an_outage():
    with pytest.raises(DatabaseDown):
        await orm.atomic(ask)("SELECT pg_terminate_backend(pg_backend_pid())")
    assert await sessions()


async def test_connection_to_a_demoted_server_is_an_outage_and_is_dropped():
    def write_to_standby():
        ask("SELECT set_config('default_transaction_read_only', 'on', false)")
        ask("DELETE FROM portal_cron WHERE false")

    with pytest.raises(DatabaseDown):
        await orm.call(write_to_standby)
    modes = (orm.call(ask, "SHOW transaction_read_only") for _ in range(20))
    assert set(await asyncio.gather(*modes)) == {"off"}


async def test_silent_server_is_an_outage_and_keeps_no_thread(settings):
    settings.INTERLOCK_STATEMENT_SECONDS = 0.5
    calls = (orm.call(ask, "SELECT pg_sleep(20)") for _ in range(orm.THREADS))
    failures = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(each) for each in failures} == {DatabaseDown}
    settings.INTERLOCK_STATEMENT_SECONDS = 10
    assert await sessions()


async def test_frozen_process_cannot_keep_a_row_locked():
    assert await orm.atomic(ask)("SHOW idle_in_transaction_session_timeout") == "5s"
