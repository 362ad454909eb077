import statistics
import time
from dataclasses import dataclass

import psutil
import pytest

from tests.faults.rig import ALL_STEPS, Rig, in_parallel, measured
from tests.support.pgbouncer import PROGRAM, pgbouncer
from tests.support.waiting import wait_for

INPUT = {"input": {"log": ["in"]}}
GO_ON = {"input": None}


def answer(value, **more):
    return {"command": {"resume": value, **more}}


# Each turn: what is sent, the nodes that have then started, and what the thread then waits for.
ASKS = [
    (INPUT, {"first", "ask"}, "one?"),
    (answer("A"), {"first", "ask"}, "two?"),
    (answer("B"), None, None),
]
GATES = [(INPUT, {"first"}, "gate"), (GO_ON, {"first", "middle"}, "gate"), (GO_ON, None, None)]
STEERED = [ASKS[0], (answer("A", update={"log": ["update"]}), *ASKS[1][1:]), ASKS[2]]
GOTO = {"command": {"update": {"log": ["update"]}, "goto": "last"}}
TWO_TURNS = [(INPUT, None, None)] * 2
STORIES = [
    ("steps", TWO_TURNS, ["in", *ALL_STEPS] * 2),
    ("steps", [(INPUT, None, None), (GOTO, None, None)], ["in", *ALL_STEPS, "update", "last"]),
    ("nested", TWO_TURNS[:1], ["in", *ALL_STEPS, "after"]),
    ("functional", TWO_TURNS, ["in", *ALL_STEPS] * 2),
    ("asks", STEERED, ["in", "first", "update", "A", "B", "last"]),
    ("nested_asks", ASKS, ["in", "first", "A", "B", "last", "after"]),
    ("functional_asks", ASKS, ["in", "first", "A", "B", "last"]),
    ("gates", GATES, ["in", *ALL_STEPS]),
    ("nested_gates", GATES, ["in", *ALL_STEPS, "after"]),
]


@dataclass
class Play:
    """A story on a thread of its own, in which one turn stands still after so many writes."""

    rig: Rig
    story: tuple
    turn: int
    writes: int

    def begin(self):
        graph, turns, _ = self.story
        self.thread = self.rig.new_thread()
        for sent, *_ in turns[: self.turn]:
            self.rig.start(graph, thread=self.thread, **sent).join()
        query = "SELECT id FROM consistency_thread WHERE thread_id = %s"
        ((self.key,),) = self.rig.sql(query, self.thread)
        self.plan = self.rig.folder / f"{self.key}.park"
        self.plan.write_text(str(self.writes))
        self.run = self.rig.start(graph, thread=self.thread, **turns[self.turn][0])
        return self

    def noted(self):
        return [entry.node for entry in self.rig.journal(self.key)]

    def finish(self):
        """Return what went wrong, if anything."""
        graph, turns, log = self.story
        run = self.run
        for number, (sent, started, waits_for) in enumerate(turns[self.turn :]):
            run = run.then(graph, **sent) if number else run
            result = run.join()
            asked = [each["value"] for each in result.get("__interrupt__", [])]
            found = (asked or ["gate"]) if run.thread_status() == "interrupted" else [None]
            if found != [waits_for] or (started and set(run.nodes()) - started):
                return graph, self.turn, self.writes, f"waits for {found}", run.nodes(), result
        return None if result.get("log") == log else (graph, self.turn, self.writes, result)


def kill_at_every_write(rig, stories):
    def rehearse(play):
        play.begin().run.join()
        play.plan.unlink()
        assert play.finish() is None
        return play

    turns = [Play(rig, story, turn, 999) for story in stories for turn in range(len(story[1]))]
    plays = [
        (Play(rig, calm.story, calm.turn, writes), len(calm.run.nodes()))
        for calm in in_parallel(rehearse, turns)
        for writes in range(len(calm.noted()) + 1)
    ]
    in_parallel(Play.begin, [play for play, _ in plays])
    wait_for(lambda: all("parked" in play.noted() for play, _ in plays), 60, "all stand still")

    for worker in rig.workers:
        rig.kill(worker)
    for play, _ in plays:
        play.plan.unlink()
    rig.with_workers(2)

    assert list(filter(None, in_parallel(Play.finish, [play for play, _ in plays]))) == []
    # Only the node whose result was not yet stored may start again.
    assert [play for play, calm in plays if len(play.run.nodes()) > calm + 1] == []
    attempts = "SELECT DISTINCT attempt FROM consistency_run WHERE run_id = ANY(%s::uuid[])"
    assert rig.sql(attempts, [play.run.id for play, _ in plays]) == [(2,)]
    print(f"measured: {len(plays)} crash points")


def take_over(rig):
    """Return the seconds from the kill until another worker starts the node."""
    run = rig.start("steps", "hold", stream_resumable=True)
    victim = rig.worker_with(run.entered().pid)

    killed_at = time.time()
    rig.kill(victim)

    again = run.entered(2)
    assert again.pid != victim.pid
    assert run.release().join()["log"] == ALL_STEPS
    assert run.nodes() == ["first", "middle", "middle", "last"]
    assert ("gap", {"reason": "restarted"}) in run.events()
    assert run.causes() == ["crash"]
    measured("takeover after a kill", again.at - killed_at)
    return again.at - killed_at


def test_a_killed_workers_node_starts_elsewhere_without_waiting_for_the_lease(rig):
    assert take_over(rig) < rig.lease / 2


@pytest.mark.soak
def test_takeover_after_a_kill_takes_two_seconds_at_the_median_and_never_five(rig):
    seconds = [take_over(rig.with_workers(2)) for _ in range(11)]

    assert statistics.median(seconds) <= 2, seconds
    assert max(seconds) < 5


@pytest.mark.soak
def test_a_run_that_has_seen_two_crashes_moves_to_a_spare_which_drains_like_any_worker(rig):
    run = rig.start("steps", "hold")
    rig.kill(rig.worker_with(run.entered().pid))
    second = rig.worker_with(run.entered(2).pid)
    (parent,) = [each for each in rig.with_workers(2).workers if each is not second]

    killed_at = time.time()
    rig.kill(second)
    spare = run.entered(3)
    measured("takeover after a second kill at one step", spare.at - killed_at)
    assert psutil.Process(spare.pid).ppid() == parent.pid
    rig.stop(parent)
    rig.with_workers(1)

    assert run.release().join()["log"] == ALL_STEPS
    assert run.causes() == ["crash", "crash", "handover"]


def test_input_updates_answers_and_gates_hold_at_every_crash_point(rig):
    kill_at_every_write(rig, STORIES)


@pytest.mark.skipif(not PROGRAM, reason="PgBouncer is not installed")
def test_crashes_and_concurrent_writers_give_the_same_results_through_pgbouncer(servers, tmp_path):
    rig = Rig(servers, tmp_path, workers=2)
    with pgbouncer(rig.database_url) as rig.env["DATABASE_URL"], rig:
        thread = rig.new_thread()
        runs = in_parallel(
            lambda n: rig.start("appender", thread=thread, input={"item": n}), range(50)
        )
        limited = [rig.start("limited") for _ in range(6)]

        kill_at_every_write(rig, [story for story in STORIES if story[0] == "asks"])

        assert sorted(max((run.join()["items"] for run in runs), key=len)) == list(range(50))
        assert {run.join()["log"][-1] for run in limited} == {"last"}
        assert "Traceback" not in rig.log.read_text()
