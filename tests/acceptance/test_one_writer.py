import asyncio
import itertools

import pytest
from langgraph_sdk.errors import ConflictError

from tests.support.waiting import wait_for


async def test_fifty_concurrent_appends_leave_fifty_items_in_one_chain(basics):
    thread, clients = basics.new_thread(), [basics.async_sdk(0), basics.async_sdk(1)]

    results = await asyncio.gather(
        *(clients[n % 2].runs.wait(thread, "appender", input={"item": n}) for n in range(50))
    )

    items = basics.sdk.threads.get_state(thread)["values"]["items"]
    assert sorted(items) == list(range(50))
    assert [result["items"] for result in results] == [
        items[: items.index(n) + 1] for n in range(50)
    ]
    history = basics.sdk.threads.get_history(thread, limit=1000)
    assert len(history) == 150
    assert all(a["parent_checkpoint"] == b["checkpoint"] for a, b in itertools.pairwise(history))
    workers = basics.sql(
        """SELECT DISTINCT worker_id FROM consistency_run WHERE thread_id =
        (SELECT id FROM consistency_thread WHERE thread_id = %s)""",
        thread,
    )
    assert len(workers) == 2


def test_queued_runs_go_first_in_first_out(basics):
    thread = basics.new_thread()

    runs = [basics.sdk.runs.create(thread, "appender", input={"item": n}) for n in range(20)]

    assert basics.sdk.runs.join(thread, runs[-1]["run_id"])["items"] == list(range(20))


def test_running_run_holds_the_threads_lock_in_redis(basics, tmp_path):
    thread, release = basics.new_thread(), tmp_path / "go"
    run = basics.sdk.runs.create(thread, "held", input={"release": str(release)})
    ((key,),) = basics.sql("SELECT id FROM consistency_thread WHERE thread_id = %s", thread)

    wait_for(lambda: basics.redis().exists(f"interlock:lock:{key}"))
    release.touch()
    basics.sdk.runs.join(thread, run["run_id"])

    wait_for(lambda: not basics.redis().exists(f"interlock:lock:{key}"), timeout=3)


async def test_of_many_rejecting_runs_one_is_accepted(basics, tmp_path):
    thread, release = basics.new_thread(), tmp_path / "go"
    clients = [basics.async_sdk(0), basics.async_sdk(1)]
    options = {"input": {"release": str(release)}, "multitask_strategy": "reject"}

    replies = await asyncio.gather(
        *(clients[n % 2].runs.create(thread, "held", **options) for n in range(20)),
        return_exceptions=True,
    )

    (accepted,) = [reply for reply in replies if not isinstance(reply, ConflictError)]
    with pytest.raises(ConflictError):
        list(basics.sdk.runs.stream(thread, "held", **options))
    release.touch()
    basics.sdk.runs.join(thread, accepted["run_id"])
    assert len(basics.sdk.runs.wait(thread, "held", **options)["done"]) == 2
