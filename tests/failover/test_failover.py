"""Postgres fails over to a standby that lacks its last commits."""

import os
import signal
from types import SimpleNamespace

import pytest

from tests.effects.threads import OnWorker
from tests.failover.shop import EFFECTS, Shop
from tests.support.standby import Standby
from tests.support.waiting import wait_for

LATEST = """
SELECT max(thread_id) AS thread, (SELECT max(id) FROM consistency_pendingaction) AS action,
    max(id) AS run, max(fence) AS fence
FROM consistency_run
"""


def is_ready(rig):
    return not rig.problems()


@pytest.fixture(scope="module")
def after(rig):
    """One failover, which catches each of these threads at another point."""
    unharmed, in_flight = Shop(rig).start(), Shop(rig, "hold").begin().start()
    steps_lost, intent_lost = Shop(rig).start(), Shop(rig, "hold").start()
    for thread in (unharmed, steps_lost, intent_lost):
        thread.reaches("begun")
    wait_for(in_flight.calls)
    approval_lost = OnWorker(rig, "reviewed")
    approval_lost.run()

    with Standby(rig.servers.postgres) as standby:
        standby.fall_behind()
        thread_lost, other_request = Shop(rig).start(), Shop(rig)
        other_request.headers = {"Idempotency-Key": "first"}
        other_request.start()
        for thread in (steps_lost, thread_lost, other_request):
            thread.begin().reaches("waiting")
        wait_for(intent_lost.begin().calls)
        rig.operator.decide(approval_lost.id, "approve")
        # More than a sequence logs ahead.
        rig.sql("SELECT nextval('consistency_fence') FROM generate_series(1, 100)")
        (latest,) = rig.sql(LATEST)
        standby.take_over()
    wait_for(lambda: is_ready(rig), 60)
    return SimpleNamespace(**locals())


def test_run_that_lost_nothing_goes_on(after):
    after.unharmed.finish()

    assert (after.unharmed.times_begun(), after.unharmed.last.causes()) == (1, [])


def test_effect_in_flight_has_its_result_recorded(after):
    after.in_flight.finish()

    assert after.in_flight.calls() == EFFECTS


@pytest.mark.parametrize("name", ["steps_lost", "intent_lost"])
def test_run_that_lost_writes_goes_on_from_what_is_stored_under_the_same_keys(after, rig, name):
    thread = getattr(after, name)

    thread.finish()

    assert (thread.acted_on(), thread.last.causes()) == (EFFECTS, ["handover"])
    assert thread.calls().count("charge") == thread.times_begun() == 2
    assert len(rig.sdk.threads.get_history(thread.id, limit=100)) == 8
    assert 'kind="lost_writes"} 0' not in rig.http.get("/metrics").text


def test_lost_thread_that_is_sent_again_gets_the_same_keys(after, rig):
    thread = after.thread_lost
    assert rig.http.get(f"/threads/{thread.id}").status_code == 404

    thread.start().finish()

    assert (thread.calls(), thread.acted_on()) == (EFFECTS * 2, EFFECTS)


def test_other_request_with_the_same_input_gets_other_keys_but_for_key_fields(after):
    thread = after.other_request
    thread.headers = {"Idempotency-Key": "second"}

    thread.start().finish()

    assert thread.acted_on() == [*EFFECTS, "charge", "pay"]


def test_lost_approval_is_asked_for_again_and_pays_under_the_same_key(after, rig):
    thread = after.approval_lost
    assert thread.calls() == ["pay"]

    rig.operator.decide(thread.id, "approve")

    first, second = thread.calls("key")
    assert first == second


def test_no_lost_id_or_fence_is_given_out_again(after, rig):
    thread = OnWorker(rig, "reviewed")
    thread.run()

    run, (action,) = thread.last.row(), rig.operator.waiting(thread.id)
    new = (run.thread_id, action.id, run.id, run.fence)
    assert all(each > 1_000_000 > lost for each, lost in zip(new, after.latest, strict=True))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_restart_holds_nothing_and_runs_no_node_again(rig, stop):
    thread, postgres = Shop(rig).begin().start(), rig.servers.postgres
    thread.reaches("waiting")

    os.kill(postgres.pid, stop)
    postgres.start()

    wait_for(lambda: is_ready(rig), 60)
    thread.finish()
    assert (thread.calls(), thread.last.causes()) == (EFFECTS, [])


def is_accepted(rig):
    return rig.http.post("/threads", json={}).is_success


def test_connections_do_not_stay_on_a_standby(rig):
    with Standby(rig.servers.postgres) as standby:
        rig.proxy.point_at(standby.url)
        rig.proxy.cut()
        assert not is_accepted(rig)

        rig.proxy.point_at(rig.database_url)

        wait_for(lambda: is_accepted(rig) and is_ready(rig), 20)
        assert OnWorker(rig, "harmless").run() == "success"


def test_connection_that_says_read_only_is_dropped(rig):
    def make_read_only(value):
        name = rig.database_url.rpartition("/")[2]
        rig.sql(f"SET TRANSACTION READ WRITE; ALTER DATABASE {name} SET {setting} = {value}")

    setting = "default_transaction_read_only"
    make_read_only("on")
    rig.proxy.cut()
    wait_for(lambda: "read-only" in rig.log.read_text()[-3000:] and not is_accepted(rig))

    make_read_only("off")

    wait_for(lambda: is_accepted(rig) and is_ready(rig), 20)
    assert OnWorker(rig, "harmless").run() == "success"
