"""Skipped checkpoints change nothing but the number of writes, wherever a worker is lost."""

import operator
from collections import Counter
from typing import Annotated

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import START
from langgraph.types import Send

from consistency import idempotency_key, idempotent_node, llm_node, pure_node
from consistency.engine import pure_steps
from consistency.queue import status
from consistency.records.runs.models import Attempt
from consistency.storage.checkpoints import commit, saver
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")


def extend(held, writes):
    return [*held, *(item for write in writes for item in write)]


State = state(
    log=Annotated[list, operator.add], deltas=Annotated[list, DeltaChannel(extend)], text=str
)


def step(name, mark, field="log"):
    async def node(_):
        return {field: [name], "text": name * 300}

    return mark(node)


def quiet(name, mark):
    return mark(lambda _: {"log": [name]})


def effect(name, keys):
    @idempotent_node(on_unknown="retry")
    async def node(_):
        keys.add((name, idempotency_key()))
        return {"log": [name]}

    return node


def chain(mark, keys):
    nodes = {f"p{n}": step(f"p{n}", mark) for n in range(8)}
    return graph_of(State, {"first": effect("first", keys), **nodes, "last": effect("last", keys)})


def branches(mark, keys):
    nodes = {name: quiet(name, mark) for name in ("a", "b", "c", "d", "e", "each", "sum")}
    nodes |= {"beside": effect("beside", keys), "last": effect("last", keys)}
    edges = [
        (START, "a"),
        ("a", "b"),
        ("a", "c"),
        ("b", "d"),
        ("c", "beside"),
        (["d", "beside"], "e"),
    ]
    fan_out = ("e", lambda _: [Send("each", {}), Send("each", {})])
    return graph_of(State, nodes, [*edges, fan_out, ("each", "sum"), ("sum", "last")])


def deltas(mark, keys):
    nodes = {name: step(name, mark, "deltas" if name in "cf" else "log") for name in "abcdef"}
    return graph_of(State, nodes | {"last": effect("last", keys)})


def subgraphs(mark, keys):
    inner = graph_of(State, {name: step(name, mark) for name in "xyz"} | {"in": effect("in", keys)})
    helper = graph_of(State, {"h": quiet("h", mark)})
    calls = mark(lambda _: {"log": helper.invoke({})["log"]})
    nodes = {"a": step("a", mark), "b": step("b", mark), "calls": calls, "inner": inner}
    return graph_of(State, nodes | {"c": step("c", mark)})


class Commits:
    """Counts commits. At one of them the run is taken from its worker, as after a crash."""

    def __init__(self, monkeypatch):
        self.real, self.count, self.crash_at = saver.commit, 0, None
        monkeypatch.setattr(saver, "commit", self.commit)

    async def commit(self, change):
        self.count += 1
        if self.count == self.crash_at:
            (thread,) = sql("SELECT * FROM consistency_thread WHERE id = %s", change.fence.thread)
            await status.requeue(change.fence, thread.head_run, Attempt.Cause.HANDOVER)
        await self.real(change)

    async def play(self, build, mark, crash_at=None):
        keys = set()
        thread = Thread(build(mark, keys))
        self.count, self.crash_at = 0, crash_at
        assert await thread.run({"log": []}) is None
        uses = thread.stored.rows("consistency_effectuse")
        positions = sorted(use.position.partition(",")[2] for use in uses)
        return await thread.values(), positions, Counter(name for name, _ in keys)


@pytest.mark.parametrize(
    "build",
    [chain, *(pytest.param(b, marks=pytest.mark.soak) for b in (branches, deltas, subgraphs))],
)
async def test_crash_at_every_commit_ends_as_without_skipping(build, monkeypatch):
    commits = Commits(monkeypatch)
    expected, unskipped = await commits.play(build, lambda node: node), commits.count
    assert set(expected[2].values()) == {1}
    assert await commits.play(build, pure_node) == expected
    assert commits.count <= (unskipped / 2 if build is chain else unskipped - 2)
    for crash_at in range(1, commits.count + 1):
        assert await commits.play(build, pure_node, crash_at) == expected


async def test_state_is_durable_at_an_error_even_if_the_node_changed_it_in_place():
    @pure_node
    def fails(state):
        state["log"].append("spoilt")
        raise ValueError

    thread = Thread(graph_of(State, {n: step(n, pure_node) for n in "abc"} | {"fails": fails}))
    assert "ValueError" in await thread.run({"log": []})
    snapshot = await thread.reading.current()
    assert (snapshot.values["log"], snapshot.values["text"]) == (["a", "b", "c"], "c" * 300)
    assert snapshot.next == ("fails",)


@pytest.mark.parametrize("gate", [{"interrupt_before": ["d"]}, {"interrupt_after": ["c"]}])
@pytest.mark.parametrize("is_clients", [False, True])
async def test_gate_between_pure_nodes_stays_shut(gate, is_clients, monkeypatch):
    commits = Commits(monkeypatch)
    nodes = {name: step(name, pure_node) for name in "abcde"}
    graph = graph_of(State, nodes, **({} if is_clients else gate))
    thread = Thread(graph)
    await thread.run({"log": []}, **(gate if is_clients else {}))
    assert [each.nodes for each in await thread.questions()] == [["d"]]
    assert (await thread.values())["log"] == ["a", "b", "c"]

    # A worker that is lost between its last commit and recording the pause.
    async def lose_worker(hold, run, outcome):
        monkeypatch.setattr(status, "finish", finish)
        await status.requeue(hold, run, Attempt.Cause.HANDOVER)

    finish, commits.count, thread = status.finish, 0, Thread(graph)
    monkeypatch.setattr(status, "finish", lose_worker)
    await thread.run({"log": []}, **(gate if is_clients else {}))
    assert (await thread.values())["log"] == ["a", "b", "c"]


def test_effect_or_model_call_cannot_be_declared_pure():
    with pytest.raises(TypeError, match="neither an effect"):
        pure_node(llm_node(lambda _: None))


async def test_large_writes_do_not_add_up_to_a_commit_over_the_limit(monkeypatch):
    monkeypatch.setattr(commit, "LARGEST_COMMIT", 100_000)
    monkeypatch.setattr(pure_steps, "MOST_HELD_BYTES", 12_000)
    nodes = {name: pure_node(lambda _, name=name: {"log": [name * 60_000]}) for name in "abc"}
    thread = Thread(graph_of(State, nodes))

    assert await thread.run({"log": []}) is None
    assert [each[0] for each in (await thread.values())["log"]] == ["a", "b", "c"]
