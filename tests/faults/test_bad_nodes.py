"""Nodes that kill, clog or block their worker. Each fault has its own worker, all at one time."""

import json

import pytest

from tests.faults.rig import ALL_STEPS, Rig, measured
from tests.support.cluster import GRAPHS
from tests.support.waiting import wait_for

QUEUES = {"poison": "steps", "wedge": "steps", "many": "sync_steps", "few": "sync_steps"}


@pytest.fixture(scope="module")
def ward(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ward")
    graphs, options = {}, {}
    for queue, graph in QUEUES.items():
        graphs[queue] = graphs[f"{queue}_hasty"] = f"{GRAPHS}/faults.py:{graph}"
        options |= {queue: {"queue": queue}, f"{queue}_hasty": {"queue": queue, "timeout": 3}}
    # The project has a database of its own, and Interlock finds its servers through up.json.
    config = {"graphs": graphs, "interlock": {"graphs": options}, "dependencies": [str(GRAPHS)]}
    config["env"] = {"DATABASE_URL": "postgresql://127.0.0.1:1/theirs"}
    (folder / "langgraph.json").write_text(json.dumps(config))
    rig = Rig(servers, folder, config=folder / "langgraph.json", workers=0)
    (folder / "up.json").write_text(json.dumps({"database_url": rig.env.pop("DATABASE_URL")}))
    rig.env["INTERLOCK_DATA_DIR"] = str(folder)

    with rig:
        rig.on = {queue: rig.start_worker("--queues", queue, wait=False) for queue in QUEUES}
        for worker in rig.workers:
            rig.wait_for_worker(worker)
        rig.first_ids = {queue: rig.worker_id(worker) for queue, worker in rig.on.items()}
        rig.innocent = rig.start("wedge", "hold")
        rig.innocent.entered()
        rig.stuck = {
            "wedge": [rig.start("wedge_hasty", "stick")],
            "few": [rig.start("few_hasty", "stick") for _ in range(3)],
            "many": [rig.start("many_hasty", "stick") for _ in range(200)],
        }
        yield rig


def assert_timed_out(run):
    assert run.join()["__error__"]["error"] == "RunTimeout"
    assert (run.status(), run.thread_status()) == ("timeout", "error")


def wait_for_restart(ward, queue, timeout=60):
    worker = ward.on[queue]
    wait_for(lambda: ward.worker_id(worker) not in (None, ward.first_ids[queue]), timeout)


def test_a_run_that_kills_its_worker_fails_alone_and_frees_its_thread(ward):
    innocents = [ward.start("poison", "hold") for _ in range(2)]
    for run in innocents:
        run.entered()
    poison = ward.start("poison", "exit")
    behind = poison.then("poison")

    assert ward.on["poison"].wait(30) == 1
    assert ward.start_worker("--queues", "poison", wait=False).wait(60) == 1
    survivor = ward.start_worker("--queues", "poison", wait=False)
    wait_for(lambda: poison.status() == "error", 120)

    error = poison.join()["__error__"]
    assert error["error"] == "WorkerCrashed"
    assert "Look for a node that exits" in error["message"]
    assert len(poison.entries()) <= 7  # One is that of the run behind it.
    assert behind.join()["log"] == ["first", *ALL_STEPS]
    for run in innocents:
        assert run.release().join()["log"] == ALL_STEPS
        assert run.causes()[0] == "crash"
    assert survivor.poll() is None
    row = poison.row()
    measured(
        f"failing a poison run, {row.attempt} attempts",
        (row.finished_at - row.created_at).total_seconds(),
    )


def test_a_sync_node_that_never_returns_times_out_and_leaves_its_thread_usable(ward):
    for run in ward.stuck["few"]:
        assert_timed_out(run)
        assert run.then("few").join()["log"] == ["first", *ALL_STEPS]
    run.release()  # Its node returns at last, to no effect.

    assert run.then("few", "block", seconds=0.3).join()["log"] == ["first", *ALL_STEPS * 2]
    assert run.nodes().count("last") == 2


def test_two_hundred_stuck_threads_make_their_worker_restart_itself(ward):
    for run in ward.stuck["many"][::20]:
        assert_timed_out(run)

    wait_for_restart(ward, "many")

    assert run.then("many").join()["log"][-3:] == ALL_STEPS
    assert "sync nodes are still running" in ward.log.read_text()


def test_an_async_node_that_blocks_the_loop_times_out_and_the_others_are_handed_over(ward):
    (run,), innocent = ward.stuck["wedge"], ward.innocent

    assert_timed_out(run)
    wait_for_restart(ward, "wedge")

    assert run.then("wedge").join()["log"] == ["first", *ALL_STEPS]
    assert innocent.release().join()["log"] == ALL_STEPS
    assert innocent.causes() == ["handover"]
    assert "blocking the event loop" in ward.log.read_text()


@pytest.mark.soak
def test_a_few_stuck_threads_restart_their_worker_only_once_it_is_idle(ward):
    busy = ward.start("few", "block", seconds=70)

    wait_for_restart(ward, "few", 100)

    busy.assert_ran_once()
