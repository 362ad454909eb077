import asyncio

import pytest

from consistency.base.connections import postgres

pytestmark = pytest.mark.usefixtures("database")


async def test_task_that_is_cancelled_as_it_returns_a_connection_does_not_lose_it():
    async with postgres._new_pool(1, wait=20, tuning=postgres.TUNING) as pool:
        connection = await pool.getconn()
        # The waiter holds a lock for a moment, which the return of a connection then waits for.
        waiting = asyncio.create_task(pool.getconn())
        returning = asyncio.create_task(pool.putconn(connection))
        await asyncio.sleep(0)

        returning.cancel()

        assert await waiting is connection
        await pool.putconn(connection)
