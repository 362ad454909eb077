"""The locks page and its forms, over plain HTTP."""

import html
import re

from consistency.base.locks.thread_lock import lock_key
from tests.faults.rig import frozen
from tests.monitoring.watching import HeldRun, scrape
from tests.support.browser import Operator, text_of
from tests.support.waiting import wait_for


def test_a_held_lock_shows_its_holder_node_and_waiters(cluster, operator, tmp_path):
    assert "No thread is locked" in operator.read("/admin/locks/")
    with HeldRun(cluster, "slow", tmp_path) as run:
        waiter = cluster.sdk.runs.create(run.thread, "slow", input={}, multitask_strategy="enqueue")

        page = operator.read(f"/admin/locks/?q=+{run.thread[:8].upper()}")

        assert re.search(rf"Node fetch_prices Holder \S+:{run.pid} Age .* Fence \d+", page)
        assert re.search(r"Time to live [\d.]+ m?s Waiters 1", page)
        assert "Load 1 run " in page and "slow version 1, shape" in page
        assert "Redis" not in page
        assert "No thread with that id" in operator.read("/admin/locks/?q=%00%25")
        assert scrape(cluster)["lock_waiters slow"] == 1
        cluster.sdk.runs.cancel(run.thread, waiter["run_id"])


def test_locks_on_which_redis_and_postgres_disagree_are_flagged(cluster, operator, tmp_path):
    with HeldRun(cluster, "slow", tmp_path) as run, cluster.redis() as redis:
        keys = [lock_key(name) for name in (run.key, 987654321, "a graph's own")]
        redis.mset(dict.fromkeys(keys, "stranger"))
        wait_for(lambda: "belongs to another holder" in operator.read("/admin/locks/"))
        page = operator.read("/admin/locks/")
        redis.delete(*keys)

    assert "2 held" in page and "Postgres knows of no run" in page


def test_taking_over_needs_permission_a_reason_and_the_same_holder(cluster, operator, tmp_path):
    viewer = Operator.in_groups(cluster, "vera", "Viewer")
    before = scrape(cluster)["lock_incidents_total takeover"]
    with HeldRun(cluster, "slow", tmp_path) as run:
        page = viewer.read("/admin/locks/")
        assert run.thread in page and "Take over" not in page
        assert viewer.post(run.take_over_path, reason="Curious").status_code == 403
        assert "Give a reason" in text_of(operator.post(run.take_over_path, reason=" \n"))
        assert len(run.callers()) == 1

        assert "Taken over" in text_of(operator.post(run.take_over_path, reason="Stuck"))
        wait_for(lambda: len(run.callers()) == 2, what="the run is carried on")
        again = operator.post(run.take_over_path, reason="Stuck")

    assert "no longer holds the thread. Nothing was changed" in text_of(again)
    assert (run.ending(), len(run.callers())) == ("success", 2)
    assert scrape(cluster)["lock_incidents_total takeover"] == before + 1


def test_an_effect_in_flight_is_warned_of_and_not_repeated(cluster, operator, tmp_path):
    with HeldRun(cluster, "charging", tmp_path) as run:
        unwarned = operator.post(run.take_over_path, reason="Stuck")
        assert "An effect has started since" in text_of(unwarned)
        assert "Its outcome will be unknown" in text_of(unwarned)

        (effect,) = re.findall(r'name="effect" value="(\d+)"', html.unescape(unwarned.text))
        operator.post(run.take_over_path, reason="Stuck", effect=effect).raise_for_status()

        assert (run.ending(), len(run.callers())) == ("error", 1)
        assert "1 Unknown outcomes" in operator.read("/admin/")


def test_a_write_that_the_fence_refuses_is_counted(cluster, operator, tmp_path):
    def refused():
        return scrape(cluster)["lock_incidents_total stale_write"]

    before = refused()
    with HeldRun(cluster, "slow", tmp_path) as run:
        # Behind the worker's back, so that it cannot hear of it before it writes.
        cluster.sql("UPDATE consistency_thread SET fence = -fence WHERE id = %s", run.key)
        run.release()
        wait_for(lambda: refused() > before)
        cluster.sql("UPDATE consistency_thread SET fence = -fence WHERE id = %s", run.key)

    assert re.search(r"Stale writes refused [1-9]", operator.read("/admin/locks/"))


def test_the_page_and_taking_over_work_without_redis(cluster, operator, tmp_path):
    redis_pid = cluster.redis().info()["process_id"]
    with HeldRun(cluster, "slow", tmp_path) as run, frozen(redis_pid):
        page = operator.read("/admin/locks/")
        reply = operator.post(run.take_over_path, reason="Stuck")

    assert "Redis does not answer" in page and run.thread in page
    assert "Time to live unknown" in page and "Redis has no lock" not in page
    assert "Taken over" in text_of(reply)
    assert run.ending() == "success"
    for worker in cluster.workers:
        cluster.wait_for_worker(worker)
