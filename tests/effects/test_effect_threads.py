"""Effects among a thread's other runs and edits, and among other threads."""

import uuid

import pytest

from tests.effects.threads import OnWorker
from tests.support.waiting import wait_for

UNKNOWN = "OutcomeUnknown"


def sharing_an_order(rig, *script):
    first = OnWorker(rig, "everywhere", *script)
    others = [OnWorker(rig, "everywhere", *script, journal=first.journal) for _ in range(3)]
    return [first, *others], {"order": str(uuid.uuid4())}


def start_behind_the_first(threads, order):
    threads[0].start(order)
    wait_for(threads[0].calls)
    for thread in threads[1:]:
        thread.start(order)
        wait_for(lambda thread=thread: thread.last.state()["next"] == ["book"])
    threads[0].release()


def test_global_key_acts_once_in_a_clients_threads_and_never_crosses_clients(rig):
    threads, order = sharing_an_order(rig, "hold")
    start_behind_the_first(threads, order)
    assert [(each.ending(), each.log()) for each in threads] == [("success", ["book-1"])] * 4

    headers = {"x-api-key": rig.new_key("stranger")}
    stranger = OnWorker(rig, "everywhere", headers=headers, journal=threads[0].journal)

    assert (stranger.run(order), stranger.log()) == ("success", ["book-2"])
    assert len(set(stranger.calls("key"))) == 2


@pytest.mark.parametrize(("happened", "log"), [(True, ["found"]), (False, ["book-2"])])
def test_unknown_outcome_holds_up_every_thread_that_needs_it_and_then_frees_all(rig, happened, log):
    threads, order = sharing_an_order(rig, "hold, then lose")
    start_behind_the_first(threads, order)
    assert all(each.ending().startswith(UNKNOWN) for each in threads)
    reply = rig.http.post(f"/threads/{threads[-1].id}/runs", json={"assistant_id": "everywhere"})
    assert reply.status_code == 409

    threads[0].settle(happened, {"log": ["found"]})

    assert [(each.ending(), each.log()) for each in threads] == [("success", log)] * 4
    assert len(threads[0].calls()) == 2 - happened


def test_settling_waits_for_a_run_that_is_about_to_fail_on_the_same_effect(rig):
    first, order = OnWorker(rig, "everywhere", "lose"), {"order": str(uuid.uuid4())}
    first.run(order)
    second = OnWorker(rig, "everywhere", park="after-link book").start(order)
    second.reaches("parked")

    assert "is still ending" in first.settle(False)

    second.last.cancel()
    assert (first.settle(False), first.log()) == ("success", ["book-2"])


@pytest.mark.parametrize("graph", ["paused", "paused_inside"])
def test_effect_before_a_question_is_not_repeated_after_state_edits(rig, graph):
    thread = OnWorker(rig, graph)
    thread.run()

    for note in ("one", "two"):
        rig.sdk.threads.update_state(thread.id, {"note": note})
    if graph == "paused_inside":
        thread.run(None)  # After an edit a subgraph waits to be started afresh.

    assert thread.resume() == "success"
    assert (thread.calls(), thread.log()) == (["pay"], ["pay-1", "yes"])
    assert thread.values()["note"] == "two"


def test_reused_thread_id_and_copy_and_equal_turn_each_get_a_key_of_their_own(rig):
    thread = OnWorker(rig, "failing")
    thread.release()
    for _ in range(2):
        thread.run()
    copy = rig.sdk.threads.copy(thread.id)["thread_id"]
    rig.sdk.threads.delete(thread.id)

    thread.run()
    thread.id = copy
    thread.run()

    assert thread.calls().count("ship") == 3
    assert len({*thread.calls("key")}) == len(thread.calls()) == 11
