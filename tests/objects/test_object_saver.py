import contextlib
import contextvars
import itertools
import json
import os
import re
import subprocess
import sys
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from consistency import (
    AddField,
    ConvertField,
    CorruptObject,
    ParentSuperseded,
    RenameField,
    RenameNode,
    versioned,
)
from consistency.schemas.errors import MigrationFailed, StateTooNew
from consistency.storage.objects.errors import StoreUnavailable, UnsafeStore
from consistency.storage.objects.format import unframe
from tests.integration.test_saver_random_graphs import Story, views
from tests.objects.racer import THREAD, roll_call
from tests.objects.s3 import refusal
from tests.support.holds import config_for, extend, noise
from tests.support.manual import code_in
from tests.support.waiting import wait_for
from tests.versions.deploys import graph_of, state

NO_DJANGO = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}


def names(graph):
    return graph.get_state(THREAD).values["names"]


def is_head_write(request):
    return request.method == "PUT" and request.path.endswith("/head")


async def test_saver_passes_the_whole_conformance_suite(s3):
    @checkpointer_test(name="ObjectStoreSaver")
    async def saver():
        yield s3.saver(s3.new_url())

    results = (await validate(saver)).results.values()

    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 20))]
)
async def test_random_graph_behaves_as_in_memory(s3, url, seed):
    def story(saver):
        return Story(seed, *[lambda **place: config_for(saver, **place)] * 2)

    ours, theirs = story(s3.saver(url)), story(InMemorySaver())
    for _ in range(5):
        assert await ours.go_on() == await theirs.go_on()
    current, history = await views(theirs)

    afresh = s3.saver(url)
    assert await views(ours, config_for(afresh)) == (current, history)
    await afresh.aprune(["t"])
    assert await views(ours) == (current, history[:1])
    assert len(s3.objects(url)) == 2
    results = [await s.call("invoke", {"turn": 200}, s.writing()) for s in (ours, theirs)]
    assert results[0] == results[1]


def test_processes_that_race_lose_no_update(s3, url):
    def start(me):
        command = [
            sys.executable,
            "-m",
            "tests.objects.racer",
            json.dumps([url, s3.options, me, 3]),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return stack.enter_context(subprocess.Popen(command, env=NO_DJANGO, text=True, **pipes))

    with contextlib.ExitStack() as stack:
        racers = [start(me) for me in range(4)]
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 4
        for racer in racers:
            racer.stdin.close()
        conflicts = sum(int(racer.stdout.read()) for racer in racers)

    expected = [f"{me}.{turn}" for me in range(4) for turn in range(3)]
    assert sorted(names(roll_call(s3.saver(url)))) == expected
    assert conflicts > 0


def test_importing_the_library_loads_neither_the_saver_nor_boto3():
    code = "import sys, consistency; print({'boto3', 'consistency.object_saver'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], env=NO_DJANGO) == b"set()\n"


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_run_that_was_overtaken_raises(s3, url, durability):
    saver = s3.saver(url)
    other = roll_call(saver)

    def slow(state):
        if durability == "async":
            wait_for(lambda: contextvars.Context().run(other.get_state, THREAD).next == ("note",))
        # In a fresh context, or it would count as this node's subgraph.
        contextvars.Context().run(other.update_state, THREAD, {"names": ["quick"]}, "note")
        return {"names": ["slow"]}

    with pytest.raises(ParentSuperseded):
        roll_call(saver, slow).invoke({"name": ""}, THREAD, durability=durability)
    assert names(other) == ["quick"]


def test_deliberate_forks_work(s3, url):
    graph = roll_call(s3.saver(url))
    graph.invoke({"name": "a"}, THREAD)
    after_a = graph.get_state(THREAD).config
    graph.invoke({"name": "b"}, THREAD)

    assert graph.invoke({"name": "c"}, after_a)["names"] == ["a", "c"]
    graph.update_state(after_a, {"names": ["d"]})
    assert names(graph) == ["a", "d"]


async def test_parallel_writes_to_a_delta_channel_are_read_in_the_order_of_the_run(s3, url):
    builder = StateGraph(state(seen=Annotated[list, DeltaChannel(extend)]))
    for name in "abcdefgh":
        builder.add_node(name, lambda _, name=name: {"seen": [name]}).add_edge(START, name)
    graph = builder.compile(checkpointer=s3.saver(url))

    result = await graph.ainvoke({}, THREAD)

    assert (await graph.aget_state(THREAD)).values == result == {"seen": list("abcdefgh")}


def test_copy_of_a_checkpoint_keeps_its_transcript(s3, url):
    builder = StateGraph(state(said=Annotated[list, TranscriptChannel]))
    builder.add_node("reply", lambda _: {"said": [AIMessage("Hello")]}).add_edge(START, "reply")
    graph = builder.compile(checkpointer=s3.saver(url))
    result = graph.invoke({"said": [HumanMessage("Hi")]}, THREAD)

    copy = graph.update_state(THREAD, None, "__copy__")

    assert builder.compile(checkpointer=s3.saver(url)).get_state(copy).values == result


def test_second_result_for_a_delta_channel_is_refused(s3, url):
    schema = state(items=Annotated[list, DeltaChannel(extend)])
    graph = graph_of(schema, {"a": lambda _: {"items": [1]}}, interrupt_before=["a"])
    saver = graph.checkpointer = s3.saver(url)
    graph.invoke({"items": [0]}, THREAD)
    head = graph.get_state(THREAD).config

    for _ in range(2):
        saver.put_writes(head, [("items", [1])], "task")
    with pytest.raises(ParentSuperseded):
        saver.put_writes(head, [("items", [2])], "task")


@pytest.mark.parametrize(
    ("status", "code", "has_landed"),
    [
        (409, "ConditionalRequestConflict", False),
        (412, "PreconditionFailed", False),
        # What the client's repeat of a write gets, when the first reply was lost.
        (412, "PreconditionFailed", True),
    ],
)
def test_conflict_is_tried_again_and_leaves_nothing_behind(s3, url, status, code, has_landed):
    tries = itertools.count()

    def refuse_every_other(request, serve):
        if is_head_write(request) and next(tries) % 2 == 0:
            if has_landed:
                serve()
            return refusal(status, code)
        return None

    s3.meddler = refuse_every_other
    graph = roll_call(s3.saver(url))
    graph.invoke({"name": "a"}, THREAD)

    assert [each.metadata["step"] for each in graph.get_state_history(THREAD)] == [1, 0, -1]
    objects = s3.objects(url)
    listed = {f"t/{name}" for name, _ in unframe(objects.pop("t/head"), "")["segments"]}
    assert objects.keys() == listed


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_store_that_ignores_a_condition_is_refused(s3, url, header):
    def ignore(request, serve):
        request.environ.pop("HTTP_" + header.upper().replace("-", "_"), None)

    s3.meddler = ignore
    with pytest.raises(UnsafeStore, match=f"ignores {header}"):
        roll_call(s3.saver(url)).invoke({"name": "a"}, THREAD)
    assert s3.objects(url) == {}


def test_damaged_objects_are_named(s3, url):
    roll_call(s3.saver(url)).invoke({"name": "a"}, THREAD, durability="exit")

    for key, data in s3.objects(url).items():
        flipped = data[:-1] + bytes([data[-1] ^ 1])
        damages = {data[:-1]: "truncated", b"": "truncated", flipped: "checksum", b"{}": "not wri"}
        for damaged, why in damages.items():
            s3.overwrite(url, key, damaged)
            with pytest.raises(CorruptObject, match=f"{key}.*{why}"):
                s3.saver(url).get_tuple(THREAD)
        s3.overwrite(url, key, data)
    saver = s3.saver(url)
    saver.bucket.delete(min(s3.objects(url)))
    with pytest.raises(CorruptObject, match="missing"):
        saver.get_tuple(THREAD)


def test_listings_are_followed_to_their_last_page(s3, url):
    saver = s3.saver(url)
    ids = ["a/b", "a", "..", "ü ?", "7"]
    for thread_id in ids:
        roll_call(saver).update_state({"configurable": {"thread_id": thread_id}}, {"name": "a"})

    def short_pages(request, serve):
        if "list-type" in request.args:
            request.environ["QUERY_STRING"] += "&max-keys=1"

    s3.meddler = short_pages
    assert {each.config["configurable"]["thread_id"] for each in saver.list(None)} == set(ids)
    for thread_id in ids:
        saver.delete_thread(thread_id)
    s3.meddler = None
    assert s3.objects(url) == {}


def test_long_thread_keeps_few_objects_and_stores_each_value_once(s3, url):
    graph = roll_call(s3.saver(url))
    for turn in range(35):
        graph.invoke({"name": noise(turn, 4096)}, THREAD, durability="exit")

    objects = s3.objects(url)
    assert len(objects) == 1 + 2 + 3
    assert sum(map(len, objects.values())) < 35 * 4096 * 1.5
    assert names(roll_call(s3.saver(url))) == [noise(turn, 4096) for turn in range(35)]


def test_missing_bucket_is_an_error_and_not_an_empty_thread(s3):
    with pytest.raises(StoreUnavailable, match="NoSuchBucket"):
        s3.saver("s3://absent").get_tuple(THREAD)


def shop(saver, field, node, **fields):
    """It pauses inside a subgraph."""
    schema = state(**{field: int}, paid=str, **fields)
    inner = graph_of(schema, {"ask": lambda s: {"paid": f"{s[field]} {interrupt('Pay?')}"}})
    return graph_of(schema, {node: inner}, checkpointer=saver)


def newer_shop(saver, convert=lambda euros: euros * 100):
    changes = [RenameField("euros", "cents"), ConvertField("cents", convert)]
    changes += [RenameNode("pay", "settle"), AddField("currency", "EUR")]
    return versioned(shop(saver, "cents", "settle", currency=str), {1: changes})


@pytest.mark.parametrize("was_versioned", [False, True])
def test_paused_thread_is_migrated_with_its_first_write(s3, url, was_versioned):
    old = shop(s3.saver(url), "euros", "pay")
    old = versioned(old, {}) if was_versioned else old
    old.invoke({"euros": 3}, THREAD)
    stored = s3.objects(url)

    with pytest.raises(MigrationFailed):
        newer_shop(s3.saver(url), lambda euros: 1 / 0).invoke(Command(resume="yes"), THREAD)
    new = newer_shop(s3.saver(url))
    paused = new.get_state(THREAD, subgraphs=True)
    assert (paused.next, paused.tasks[0].state.values["cents"]) == (("settle",), 300)
    assert s3.objects(url) == stored

    result = new.invoke(Command(resume={paused.interrupts[0].id: "yes"}), THREAD)
    assert result == {"cents": 300, "currency": "EUR", "paid": "300 yes"}
    assert unframe(s3.objects(url)["t/head"], "")["schema"] == 2
    assert newer_shop(s3.saver(url)).get_state(THREAD).values == result
    with pytest.raises(StateTooNew):
        old.invoke({"euros": 1}, THREAD)


def test_fork_from_a_checkpoint_of_an_earlier_version_is_migrated(s3, url):
    def graph():
        return graph_of(
            state(n=int, m=int), {"a": lambda _: {}}, [(START, "a")], checkpointer=saver
        )

    saver = s3.saver(url)
    graph().invoke({"n": 1}, THREAD)
    first = graph().get_state(THREAD).config
    graph().invoke({"n": 2}, THREAD)
    new = versioned(graph(), {1: ConvertField("n", lambda n: n * 100)})

    assert new.invoke({"m": 0}, first) == {"n": 100, "m": 0}
    assert new.get_state(THREAD).values == {"n": 100, "m": 0}


def test_example_in_the_manual_stores_its_thread(s3):
    (example,) = code_in("docs/how-to/checkpoint-to-s3.md")
    example, count = re.subn('endpoint_url="[^"]+"', "**options", example)
    assert count == 1
    s3.client.create_bucket(Bucket="agents")
    builder = graph_of(state(order=int), {"take": lambda _: None}).builder

    exec(example, {"builder": builder, "options": s3.options})

    graph = builder.compile(checkpointer=s3.saver("s3://agents/threads"))
    assert graph.get_state({"configurable": {"thread_id": "order-7"}}).values == {"order": 7}
