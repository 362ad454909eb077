"""Real workers that are killed, frozen or told to stop while effects are under way."""

import pytest

from consistency.effects.finished_calls import TOOK_EFFECT
from consistency.engine.dangling_tool_calls import NO_RESULT
from tests.effects.threads import OnWorker, wish
from tests.faults.rig import Run, frozen
from tests.support.browser import text_of
from tests.support.waiting import wait_for

UNKNOWN = "OutcomeUnknown"
POINTS = [
    "before-intent",
    "after-intent",
    "after-the-provider-accepted",
    "after-result",
    "after-checkpoint",
]


@pytest.fixture(scope="module")
def killed(shared_rig):
    """Threads by graph, point and node. One SIGKILL has caught each at its point."""
    rig = shared_rig.with_workers(1)
    threads = {
        (graph, point, node): OnWorker(rig, graph, park=f"{point} {node}")
        for graph in ("booking", "booked_and_charged")
        for point in POINTS
        for node in ("book", "charge")
    }
    for (graph, *_), thread in threads.items():
        if graph == "booking":
            thread.run({"city": "Lisbon", "nights": 2, "guest": thread.id})
            (action,) = rig.operator.waiting(thread.id)
            rig.operator.post(action.path, verdict="approve").raise_for_status()
            thread.last = Run(rig, thread.id, rig.sdk.runs.list(thread.id)[0]["run_id"], None)
        else:
            thread.start()
    for thread in threads.values():
        thread.reaches("parked")
    rig.kill(rig.workers[0])
    rig.with_workers(1)
    return threads


@pytest.mark.parametrize("node", ["book", "charge"])
@pytest.mark.parametrize("point", POINTS)
def test_killed_booking_leaves_one_booking_and_one_charge(killed, sandbox, point, node):
    thread = killed["booking", point, node]

    assert (thread.ending(), thread.last.causes()) == ("success", ["crash"])

    (booking,) = [each for each in sandbox.get("/bookings").json() if each["guest"] == thread.id]
    (charge,) = [c for c in sandbox.get("/charges").json() if c["booking_id"] == booking["id"]]
    values = thread.values()
    assert (values["booking_id"], values["charge_id"]) == (booking["id"], charge["id"])
    key = {"book": booking, "charge": charge}[node]["idempotency_key"]
    sends = len(sandbox.get("/calls", params={"idempotency_key": key}).json())
    assert sends == (2 if point == "after-the-provider-accepted" else 1)


@pytest.mark.parametrize("node", ["book", "charge"])
@pytest.mark.parametrize("point", POINTS)
def test_kill_never_resends_to_a_provider_that_ignores_keys(killed, point, node):
    thread = killed["booked_and_charged", point, node]
    ending = thread.ending()
    assert thread.last.causes() == ["crash"]

    if point in ("after-intent", "after-the-provider-accepted"):
        assert ending.startswith(UNKNOWN)
        happened = node in thread.calls()
        assert happened == (point != "after-intent")
        ending = thread.settle(happened, {"log": [f"{node}-{len(thread.calls())}"]})

    assert ending == "success"
    assert (thread.calls(), thread.log()) == (["book", "charge"], ["book-1", "charge-2"])


def paying(rig, graph="agent", script="until stopped"):
    """A sync and an async tool, each on its own thread."""
    return [(OnWorker(rig, graph, script), wish(tool)) for tool in ("plain", "awaited")]


def in_flight(pairs):
    threads = [thread.start(input) for thread, input in pairs]
    wait_for(lambda: all(thread.calls() for thread in threads))
    return threads


def assert_next_turn_sees_the_result(threads):
    for thread in threads:
        assert thread.statuses() == ["done"]
        assert thread.run(wish(" ")) == "success"
        (call,) = thread.calls()
        assert thread.log() == [f"{call}-1"]


def test_cancel_hang_up_and_timeout_let_an_effect_finish(rig):
    timed_out = in_flight(paying(rig, "hasty_agent"))
    cancelled = in_flight(paying(rig) + paying(rig, "tool_node"))
    for thread in cancelled:
        thread.last.cancel(wait=False)
    for thread, input in paying(rig):
        body = {"assistant_id": "agent", "input": input, "config": thread.config}
        body |= {"on_disconnect": "cancel", "if_not_exists": "create"}
        with rig.http.stream("POST", f"/threads/{thread.id}/runs/stream", json=body):
            wait_for(thread.calls)
        cancelled.append(thread)

    assert [thread.ending() for thread in cancelled] == ["interrupted"] * 6
    assert all(thread.ending().startswith("RunTimeout") for thread in timed_out)
    assert_next_turn_sees_the_result(cancelled + timed_out)


def test_next_turn_hears_of_the_calls_that_finished_in_a_tool_node_that_was_cut_short(rig):
    thread = OnWorker(rig, "tool_node").start(wish("plain endless awaited plain commanding"))
    wait_for(lambda: thread.statuses() == ["done"] * 4)
    thread.last.cancel()

    assert thread.run(wish(" ")) == "success"

    first, endless, awaited, second, commanding = thread.log()
    results = {f"{call}-{number}" for number, call in enumerate(thread.calls(), 1)}
    assert {first, awaited, second} < results and first != second
    assert awaited.startswith("awaited")
    assert (endless, commanding) == (NO_RESULT, TOOK_EFFECT)


def test_effect_that_outlasts_its_grace_is_unknown_and_its_run_stays_cancelled(rig):
    threads = in_flight(paying(rig, script="hold"))
    for thread in threads:
        thread.last.cancel(wait=False)

    for thread in threads:
        assert thread.ending().startswith(UNKNOWN)
        (effect,) = thread.effects()
        assert "was cancelled, so it will not continue" in rig.operator.read(effect.path)
        reply = rig.operator.post(effect.path, verdict="not_done")
        assert "The run was cancelled, so it will not continue." in text_of(reply)
        assert len(rig.sdk.runs.list(thread.id)) == len(thread.calls()) == 1
        assert thread.run(wish(" ")) == "success"
        thread.release()


def test_sigterm_lets_an_effect_finish_and_the_run_goes_on_elsewhere(rig):
    threads = in_flight(paying(rig))

    rig.workers[0].terminate()
    rig.start_worker()

    assert rig.workers[0].wait(40) == 0
    assert [(each.ending(), each.last.causes()) for each in threads] == [
        ("success", ["handover"])
    ] * 2
    assert_next_turn_sees_the_result(threads)


def test_frozen_workers_late_result_is_evidence_that_an_operator_can_adopt(rig):
    threads = in_flight(paying(rig, script="hold"))
    (resent,) = in_flight([(OnWorker(rig, "resent", "hold"), {})])

    with frozen(rig.workers[0].pid):
        rig.start_worker()
        assert all(thread.ending().startswith(UNKNOWN) for thread in threads)
        assert resent.ending() == "success"
        for thread in (*threads, resent):
            thread.release()

    for thread in threads:
        (effect,) = thread.effects()
        wait_for(lambda effect=effect: "Use the late result" in rig.operator.read(effect.path))
        assert (thread.statuses(), thread.log()) == (["unknown"], [])
        assert rig.operator.post(effect.path, verdict="not_done").status_code == 409
        rig.operator.post(effect.path, verdict="late").raise_for_status()
        (call,) = thread.calls()
        assert (thread.ending(), thread.log()) == ("success", [f"{call}-1"])
    wait_for(lambda: "returned late" in rig.operator.read(resent.effects()[0].path))
    assert (resent.log(), len(set(resent.calls("key")))) == (["charge-2"], 1)


def test_next_turn_hears_of_an_effect_that_a_tool_made_under_another_name(rig):
    thread = OnWorker(rig, "tool_node").start(wish("delegating endless"))
    wait_for(lambda: thread.statuses() == ["done"])
    thread.last.cancel()

    assert thread.run(wish(" ")) == "success"

    assert "may have taken effect: its step has done pay" in thread.log()[0]
