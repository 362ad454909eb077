"""Random graphs and random uses of them, on our checkpointer and on LangGraph's own.

A failure names its seed. `STORAGE_SEEDS=500 pytest` tries more of them.
"""

import asyncio
import operator
import os
import random
from collections import Counter
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.channels import EphemeralValue, Topic
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.types import Command, Overwrite, Send, StateSnapshot, interrupt

from consistency.base.locks.fence import Fence
from consistency.storage.checkpoints.saver import FencedSaver
from tests.support.holds import StoredThread, config_for, extend, take

SEEDS = range(int(os.environ.get("STORAGE_SEEDS", 12)))
USES = ["input"] * 4 + ["continue"] * 3 + ["edit", "edit_old", "copy", "replay", "fork", "skip"]


def latest(old, new):
    return new


class State(TypedDict, total=False):
    turn: Annotated[int, latest]
    laps: Annotated[int, operator.add]
    log: Annotated[list, operator.add]
    notes: Annotated[dict, operator.or_]
    messages: Annotated[list, add_messages]
    transcript: Annotated[list, TranscriptChannel]
    often: Annotated[list, DeltaChannel(extend, snapshot_frequency=2)]
    seldom: Annotated[list, DeltaChannel(extend, snapshot_frequency=7)]
    topic: Annotated[list, Topic(str, accumulate=True)]
    flash: Annotated[str, EphemeralValue(str, guard=False)]


class Brief(TypedDict, total=False):
    turn: Annotated[int, latest]
    notes: Annotated[dict, operator.or_]


class NodeFailure(Exception):
    pass


def text(rng):
    return rng.randbytes(rng.choice([2, 40, 100, 400])).hex()


def some_update(rng, state, is_alone):
    """Parallel tasks only add, since two that remove or overwrite would clash."""
    update = {}
    for field in rng.sample(sorted(State.__annotations__.keys() - {"turn", "laps"}), 4):
        old, dice = state.get(field), rng.random() if is_alone else 1
        if field in ("messages", "transcript"):
            new = [
                AIMessage(text(rng), id=rng.randbytes(6).hex()) for _ in range(rng.randint(1, 4))
            ]
            if old and dice < 0.2:
                new.append(AIMessage(text(rng), id=rng.choice(old).id))
            elif old and dice < 0.4:
                new = [RemoveMessage(rng.choice([*(m.id for m in old), REMOVE_ALL_MESSAGES]))]
        elif field == "notes":
            new = {rng.choice("abcdef"): [text(rng)]}
        elif field in ("topic", "flash"):
            new = text(rng)
        else:
            new = [text(rng) for _ in range(rng.randint(1, 5))]
            new = Overwrite(new) if dice < 0.15 else new
        update[field] = new
    return update


def make_node(name, is_alone, failed):
    """It acts on its state alone, so that both checkpointers are given the same work."""

    def node(state):
        moment = f"{name} {state.get('turn')} {state.get('laps')} {state.get('part')}"
        rng = random.Random(moment)
        if is_alone and rng.random() < 0.1 and moment not in failed:
            failed.add(moment)
            raise NodeFailure(moment)
        answers = [interrupt(text(rng)) for _ in range(rng.choice([0] * 12 + [1, 2]))]
        update = some_update(rng, state, is_alone)
        if is_alone and state.get("notes") and rng.random() < 0.3:
            # A new outer dict, so that only values whose step is stored are changed in place.
            changed = update["notes"] = dict(state["notes"])
            next(iter(changed.values())).append(text(rng))
        if answers:
            update["log"] = answers
        return update

    return node


def random_graph(rng, failed, name, depth=0):
    schemas = {"input_schema": Brief, "output_schema": Brief} if depth else {}
    builder = StateGraph(State, **schemas)
    before = [START]

    def add(node, action):
        builder.add_node(node, action)
        builder.add_edge(before if len(before) > 1 else before[0], node)
        return node

    for stage in range(rng.randint(1, 2 if depth else 3)):
        kind = rng.choice(["one", "parallel", "send", *["subgraph"] * (2 - depth)])
        node = f"{name}_{stage}"
        if kind == "parallel":
            before = [add(node + side, make_node(node + side, False, failed)) for side in "ab"]
        elif kind == "subgraph":
            inner = random_graph(rng, failed, node, depth + 1)
            before = [add(node, inner.compile(checkpointer=rng.choice([None, True])))]
        else:
            before = [add(node, make_node(node, True, failed))]
        if kind == "send":
            part = f"{node}_part"
            builder.add_node(part, make_node(part, False, failed))
            builder.add_conditional_edges(
                node,
                lambda state, part=part: [
                    Send(part, {"turn": state["turn"], "part": f"{n}" * 300}) for n in range(2)
                ],
            )
            before = [part]
    again = rng.choice([END, END, f"{name}_last"])
    before = [add(f"{name}_last", make_node(name, True, failed))]
    add("count", lambda state: {"laps": 1})
    builder.add_conditional_edges("count", lambda state: again if state["laps"] % 2 else END)
    return builder


def comparable(value):
    """Without the ids and times, which differ between two runs of anything."""
    if isinstance(value, StateSnapshot):
        tasks = [
            (task.name, task.result, task.error, sorted(i.value for i in task.interrupts))
            for task in value.tasks
        ]
        inner = [comparable(t.state) for t in value.tasks if isinstance(t.state, StateSnapshot)]
        metadata = {key: (value.metadata or {}).get(key) for key in ("source", "step")}
        return value.values, value.next, repr(tasks), inner, metadata
    if isinstance(value, dict) and "__interrupt__" in value:
        return value | {"__interrupt__": sorted(each.value for each in value["__interrupt__"])}
    return value


def checkpoint_of(snapshot):
    return snapshot.config["configurable"]["checkpoint_id"]


class Story:
    """One seed's graph and its uses. `writing` and `reading` each make a config."""

    def __init__(self, seed, writing, reading):
        self.rng, self.writing, self.reading = random.Random(seed), writing, reading
        self.name = f"n{seed}"
        self.graph = random_graph(self.rng, set(), self.name).compile()
        self.turn = 0

    async def state(self, config=None):
        return await self.graph.aget_state(config or self.reading(), subgraphs=True)

    async def history(self, config=None):
        return [each async for each in self.graph.aget_state_history(config or self.reading())]

    async def go_on(self):
        rng, self.turn = self.rng, self.turn + 1
        history = await self.history()
        use = rng.choice(USES) if history else "input"
        old = {"checkpoint_id": checkpoint_of(rng.choice(history))} if history else {}
        update = some_update(rng, {}, True) | {"turn": self.turn}
        if use in ("input", "fork"):
            return await self.call("invoke", update, self.writing(**old if use == "fork" else {}))
        if use == "replay":
            return await self.call("invoke", None, self.writing(**old))
        if use == "continue":
            answers = {each.id: each.value[::-1] for each in (await self.state()).interrupts}
            command = Command(resume=answers) if answers else None
            return await self.call("invoke", command, self.writing())
        change = {"copy": (None, "__copy__"), "skip": (None, END)}.get(use)
        config = self.writing(**old if use in ("edit_old", "copy") else {})
        await self.call("update_state", config, *change or (update, f"{self.name}_last"))
        return use

    async def call(self, method, *arguments):
        options = {"durability": "sync"} if method == "invoke" else {}
        try:
            if self.rng.random() < 0.3:
                call = getattr(self.graph, method)
                return comparable(await asyncio.to_thread(call, *arguments, **options))
            return comparable(await getattr(self.graph, f"a{method}")(*arguments, **options))
        except NodeFailure as failure:
            return str(failure)


async def views(story, config=None):
    history = await story.history(config)
    return comparable(await story.state(config)), [comparable(each) for each in history]


@pytest.mark.parametrize("seed", SEEDS)
async def test_random_graph_behaves_as_in_memory_and_survives_upkeep(database, seed):
    thread, memory = StoredThread(), InMemorySaver()

    def in_memory(**place):
        return config_for(memory, **place)

    ours, theirs = Story(seed, thread.writing, thread.reading), Story(seed, in_memory, in_memory)

    async def go_on():
        assert await ours.go_on() == await theirs.go_on()
        assert comparable(await ours.state()) == comparable(await theirs.state())

    for _ in range(6):
        await go_on()
    state, history = await views(theirs)
    assert await views(ours) == (state, history)
    assert shape_of(thread.reader()) == shape_of(memory)

    # A copy reads the same, and then loses a run from anywhere in its past.
    copy = StoredThread()
    await FencedSaver({"from": Fence(thread.key), "to": take(copy.key)}).acopy_thread("from", "to")
    assert await views(ours, copy.reading()) == (state, history)
    before = {checkpoint_of(each): each.values for each in await ours.history(copy.reading())}
    run = random.Random(seed).choice(thread.runs)
    doomed = {row.checkpoint_id for row in copy.rows("consistency_checkpoint") if row.run_id == run}
    await copy.saver().adelete_for_runs([run])
    after = {checkpoint_of(each): each.values for each in await ours.history(copy.reading())}
    assert after == {key: values for key, values in before.items() if key not in doomed}
    assert not copy.stray_blobs()

    # Rolling back the newest run restores everything.
    spare = Story(seed, thread.writing, thread.reading)
    spare.turn = 100
    await spare.go_on()
    await thread.saver().adelete_for_runs(thread.runs[-2:])
    assert await views(ours) == (state, history)
    assert not thread.stray_blobs()

    await thread.saver().aprune(["t"])
    assert await views(ours) == (state, history[:1])
    assert not thread.stray_blobs()
    results = [await s.call("invoke", {"turn": 200}, s.writing()) for s in (ours, theirs)]
    assert results[0] == results[1]
    assert comparable(await ours.state()) == comparable(await theirs.state())


def shape_of(checkpointer):
    """How many checkpoints of each kind there are, subgraphs included."""
    return Counter(
        (each.config["configurable"]["checkpoint_ns"].count(":"), each.metadata["step"])
        for each in checkpointer.list({"configurable": {"thread_id": "t"}})
    )
