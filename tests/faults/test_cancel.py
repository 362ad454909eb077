import random
import time

import pytest

from tests.faults.rig import ALL_STEPS, Run, frozen, in_parallel, measured
from tests.support.waiting import wait_for

KEPT = {"interrupt": [*ALL_STEPS, "first"], "rollback": ALL_STEPS}
both_actions = pytest.mark.parametrize("action", KEPT)


def held_second_turn(rig, graph="steps", how="hold"):
    earlier = rig.start(graph)
    earlier.join()
    run = earlier.then(graph, how)
    run.entered(2)
    return run


def assert_stopped(run, action):
    if action == "rollback":
        assert run.rig.http.get(run.path).status_code == 404
    else:
        assert run.status() == "interrupted"


@both_actions
@pytest.mark.parametrize("kind", [("steps", "hold"), ("sync_steps", "stick")])
def test_a_cancelled_run_stops_and_the_next_turn_works(rig, action, kind):
    run = held_second_turn(rig, *kind)

    assert run.cancel(action).is_success

    assert_stopped(run, action)
    assert (run.state()["values"]["log"], run.thread_status()) == (KEPT[action], "idle")
    assert run.then().join()["log"] == KEPT[action] + ALL_STEPS
    run.release()  # A sync node returns only now, after its successor has finished.
    assert run.then("steps", "sleep", seconds=0.2).join()["log"] == KEPT[action] + ALL_STEPS * 2
    assert run.nodes().count("last") == 3


@both_actions
def test_a_new_run_with_that_strategy_replaces_those_before_it(rig, action):
    running = held_second_turn(rig)
    queued = running.then()

    assert running.then(multitask_strategy=action).join()["log"] == KEPT[action] + ALL_STEPS

    assert_stopped(running, action)
    assert_stopped(queued, action)


@both_actions
def test_a_cancelled_pending_run_never_starts_and_disturbs_no_other(rig, action):
    running = rig.start("steps", "hold")
    cancelled, behind = running.then(input={"log": ["never"]}), running.then()

    assert cancelled.cancel(action).is_success

    running.release()
    assert behind.join()["log"] == ALL_STEPS * 2
    assert_stopped(cancelled, action)


def test_cancelling_a_finished_run_changes_nothing(rig):
    run = rig.start("steps")
    run.join()

    assert run.cancel().is_success
    assert run.cancel("rollback").status_code == 409

    run.assert_ran_once()


@both_actions
def test_bulk_cancel_takes_ids_or_a_status(rig, action):
    def cancel(**body):
        assert rig.http.post(f"/runs/cancel?action={action}", json=body).status_code == 204

    running = [rig.start("steps", "hold") for _ in range(2)]
    for run in running:
        run.entered()
    named, pending = running[0].then(), running[1].then()

    cancel(thread_id=named.thread, run_ids=[named.id])
    assert_stopped(named, action)
    assert pending.status() == "pending"
    cancel(status="pending")
    assert_stopped(pending, action)
    logged = "SELECT event, thread_id FROM consistency_auditentry WHERE subject = %s"
    assert rig.sql(logged, f"run {pending.id}") == [("run.cancelled", pending.thread)]
    assert [run.status() for run in running] == ["running"] * 2
    cancel(status="all")
    for run in running:
        wait_for(lambda run=run: run.thread_status() == "idle")
        assert_stopped(run, action)


def test_a_cancel_holds_when_the_worker_is_dead(rig):
    runs = {action: held_second_turn(rig) for action in KEPT}
    for worker in rig.workers:
        rig.kill(worker)

    for action, run in runs.items():
        assert run.cancel(action, wait=False).status_code == 202
    following = {action: run.release().then() for action, run in runs.items()}
    rig.with_workers(2)

    for action, run in runs.items():
        assert following[action].join()["log"] == KEPT[action] + ALL_STEPS
        assert_stopped(run, action)
        assert len(run.entries()) == 3


@pytest.mark.soak
def test_a_cancel_does_not_wait_for_a_frozen_workers_lease(rig):
    run = rig.start("steps", "hold")
    with frozen(run.entered().pid):
        asked_at = time.time()
        run.cancel()
        measured("cancel with a frozen worker", waited := time.time() - asked_at)
        assert run.then().join()["log"] == ["first", *ALL_STEPS]
    assert waited < rig.lease


def test_two_hundred_cancels_that_race_completion_each_leave_a_usable_thread(rig):
    def race(seed):
        draw = random.Random(seed)
        action = draw.choice(list(KEPT))
        run = rig.start("steps", "sleep", seconds=0.02)
        run.entered()
        time.sleep(draw.random() ** 3 / 4)  # The moment of the cancel is what varies.
        is_rolled_back = run.cancel(action, wait=False).is_success and action == "rollback"
        *kept, first, middle, last = run.then().join()["log"]
        assert [first, middle, last] == ALL_STEPS
        assert kept == ([] if is_rolled_back else ALL_STEPS[: len(kept)])
        status = "gone" if is_rolled_back else run.status()
        assert status != "success" or kept == ALL_STEPS
        return status

    assert set(in_parallel(race, range(200), width=8)) == {"success", "interrupted", "gone"}


def test_the_turn_after_a_cancel_works_with_one_tool_done_and_one_running(rig):
    run = rig.start("agent", input={"messages": ["use tools"]})
    run.entered(node="slow")
    wait_for(lambda: any(task["result"] for task in run.state()["tasks"]))

    run.cancel()

    messages = run.then("agent", input={"messages": ["hello"]}).join()["messages"]
    results = {each["name"]: each["status"] for each in messages if each["type"] == "tool"}
    assert results == {"quick": "success", "slow": "error"}
    assert [each["content"] for each in messages[-2:]] == ["hello", "paired"]
    assert sorted(run.nodes()) == ["quick", "slow"]


@pytest.mark.parametrize("route", ["stream", "wait"])
def test_hanging_up_cancels_only_a_run_that_asked_for_it(rig, route):
    def hang_up(**options):
        thread = rig.new_thread()
        body = {"assistant_id": "steps", "input": {"how": "hold"}, **options}
        with rig.http.stream("POST", f"/threads/{thread}/runs/{route}", json=body) as reply:
            run = Run(rig, thread, reply.headers["Content-Location"].rpartition("/")[2])
            run.entered()
        return run

    continued, cancelled = hang_up(), hang_up(on_disconnect="cancel")

    wait_for(lambda: cancelled.status() == "interrupted")
    continued.release().assert_ran_once()
