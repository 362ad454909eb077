"""What a run does when its fence is there, and its writes or its lock are not as it left them."""

import operator
from typing import Annotated

import pytest

from consistency.base.connections import redis
from consistency.base.locks.thread_lock import lock_key
from consistency.engine import attempt
from consistency.queue import status
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

LOG = state(log=Annotated[list, operator.add])
LOSE_LAST_STEP = """
WITH last AS (
    DELETE FROM consistency_checkpoint WHERE thread_id = %s AND checkpoint_id = (
        SELECT max(checkpoint_id) FROM consistency_checkpoint WHERE thread_id = %s
    ) RETURNING thread_id, parent_id
)
DELETE FROM consistency_pendingwrite WHERE (thread_id, checkpoint_id) IN (SELECT * FROM last)
"""


@pytest.mark.parametrize("is_lost", [False, True])
async def test_run_is_no_success_if_its_last_step_was_lost_just_before(monkeypatch, is_lost):
    thread, finish = Thread(graph_of(LOG, {"note": lambda _: {"log": ["noted"]}})), status.finish

    async def after_failover(*arguments):
        sql("DELETE FROM consistency_era")
        if is_lost:
            sql(LOSE_LAST_STEP, thread.key, thread.key)
        return await finish(*arguments)

    monkeypatch.setattr(status, "finish", after_failover)

    await thread.send({"log": []})
    await thread.work()

    (run,) = thread.stored.rows("consistency_run")
    assert run.status == ("running" if is_lost else "success")
    sql("UPDATE consistency_run SET status = 'error', finished_at = now() WHERE id = %s", run.id)


async def test_lock_of_a_holder_that_never_hears_of_its_takeover_is_broken(monkeypatch):
    monkeypatch.setattr(attempt, "LOCK_TTL", 0.2)
    thread = Thread(graph_of(LOG, {"note": lambda _: {"log": ["noted"]}}))
    await redis.client().set(lock_key(thread.key), "renewed for ever")

    assert await thread.run({"log": []}) is None
