"""Whatever a thread holds, the API shows it. The API and the worker's code run in this process."""

import asyncio
import contextlib
import dataclasses
import enum
import itertools
import operator
import secrets
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import httpx
import pytest
from langchain_core.messages import HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt
from langgraph_sdk.client import LangGraphClient
from langgraph_sdk.errors import ConflictError
from pydantic import BaseModel, Field, SecretStr, create_model

from consistency.base.values.jsonform import to_plain
from consistency.base.values.trust import trust
from consistency.state.thread_state import StoredState
from portal.access.keys import digest_of
from portal.admin.threads.conversation import conversation_of
from portal.admin.threads.state import state_or_fault
from portal.api.handler import ApiHandler
from portal.deployment import deployments
from portal.masking import Mask
from portal.protocol.replies import state_json
from tests.support.holds import extend, sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")
trust(folders=[Path(__file__).parent])

NEW_KEY = """
INSERT INTO portal_apikey (client_id, name, prefix, digest, scopes)
VALUES (%s, '', %s, %s, '{read,run}')
"""
NEIGHBOUR = "INSERT INTO consistency_thread (client_id, thread_id, metadata) VALUES (%s, 'new', %s)"


class Bill(BaseModel):
    total: int
    paid: bool = False


@dataclasses.dataclass
class Positive:
    total: int = 1

    def __post_init__(self):
        if self.total <= 0:
            raise ValueError("total must be positive")


class Address(BaseModel):
    street: str
    pin: str = Field(default="", exclude=True)


@dataclasses.dataclass(frozen=True)
class Tag:
    name: str


class Access(enum.Flag):
    READ = 1


class Token(SecretStr):
    pass


class Declined(Exception):
    pass


def nothing(_):
    return {}


@pytest.fixture
def serve(monkeypatch):
    """Gives a thread's client an SDK. The thread's graph, as it now is, is the one deployed."""
    deployed = deployments()

    def sdk_for(thread, *, is_deployed=True):
        if is_deployed:
            monkeypatch.setitem(deployed, thread.name, thread.deployment)
        key = f"ilk_{secrets.token_urlsafe(32)}"
        sql(NEW_KEY, thread.row.client_id, key[:12], digest_of(key))
        transport, headers = httpx.ASGITransport(ApiHandler()), {"x-api-key": key}
        return LangGraphClient(
            httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers)
        )

    return sdk_for


async def left_by_langgraph(thread, graph_input):
    """With nothing checked or taken back, as release 0.1.0 left it."""
    sql("UPDATE consistency_thread SET graph_id = %s WHERE id = %s", thread.name, thread.key)
    with contextlib.suppress(Exception):
        await thread.graph.ainvoke(graph_input, thread.stored.writing(), durability="sync")


async def assert_shown(sdk, thread, values, next_nodes):
    """Every way of reading the thread works, and agrees. Returns its state."""
    sql(NEIGHBOUR + " ON CONFLICT DO NOTHING", thread.row.client_id, thread.row.metadata)
    now = await sdk.threads.get_state("thread", subgraphs=True)
    assert (now["values"], now["next"]) == (values, next_nodes)
    assert (await sdk.threads.get("thread"))["values"] == values
    assert [each["values"] for each in await sdk.threads.search()] == [None, values]
    found = await sdk.threads.search(select=["thread_id"], extract={"all": "values"})
    assert found[1]["extracted"] == {"all": values}
    history = await sdk.threads.get_history("thread")
    assert (history[0]["checkpoint"], history[-1]["next"]) == (now["checkpoint"], ["__start__"])
    for step in history:
        assert await sdk.threads.get_state("thread", checkpoint=step["checkpoint"]) == step

    row = SimpleNamespace(id=thread.key, graph_id=thread.name)
    page = await asyncio.to_thread(state_or_fault, row, Mask(["hidden"]))
    aside = await asyncio.to_thread(conversation_of, thread.key, Mask(["hidden"]))
    assert (page.conversation.fault, aside.fault) == ("", "")
    assert {each.name for each in page.fields if each.change != "removed"} == set(values)
    return now


@pytest.mark.parametrize(
    ("schema", "sent"), [(Bill, {"total": "x"}), (Bill, {}), (Positive, {"total": -1})]
)
async def test_input_that_the_state_refuses(serve, schema, sent):
    thread = Thread(graph_of(schema, {"pay": nothing}))
    await left_by_langgraph(thread, sent)

    now = await assert_shown(serve(thread), thread, sent, ["pay"])

    assert [task["name"] for task in now["tasks"]] == ["pay"]


async def test_value_that_one_nodes_input_schema_refuses(serve):
    builder = StateGraph(state(total=Any)).add_node("guess", lambda _: {"total": "x"})
    builder.add_node("pay", nothing, input_schema=Bill).add_edge(START, "guess")
    thread = Thread(builder.add_edge("guess", "pay").compile())
    assert "ValidationError" in await thread.run({"total": 1})

    await assert_shown(serve(thread), thread, {"total": "x"}, ["pay"])


async def test_answer_that_spoils_a_subgraph_beside_a_finished_branch(serve):
    inner = graph_of(Bill, {"ask": lambda _: {"total": interrupt("How much?")}, "pay": nothing})
    nodes = {"inner": inner, "note": lambda _: {"note": "done"}}
    thread = Thread(graph_of(state(total=int, note=str), nodes, [(START, each) for each in nodes]))
    await thread.run({"total": 1})
    assert "ValidationError" in await thread.run(resume="x")
    sdk = serve(thread)

    now = await assert_shown(sdk, thread, {"total": 1, "note": "done"}, ["inner"])

    inside = now["tasks"][0]["state"]
    assert (inside["values"]["total"], inside["next"]) == ("x", ["pay"])
    steps = await sdk.threads.get_history("thread", checkpoint=inside["checkpoint"])
    place = {"checkpoint_ns": inside["checkpoint"]["checkpoint_ns"]}
    assert steps == [inside] == [await sdk.threads.get_state("thread", checkpoint=place)]


async def test_reducer_or_router_that_raises(serve):
    schema = state(log=Annotated[list, operator.add], n=int)
    edges = [(START, "one"), ("one", lambda values: ["two"][values["n"]])]
    thread = Thread(graph_of(schema, {"one": nothing, "two": nothing}, edges))
    await left_by_langgraph(thread, {"log": ["a"], "n": 5})
    await assert_shown(serve(thread), thread, {"log": ["a"], "n": 5}, ["one"])

    await left_by_langgraph(thread, {"log": 7})
    now = await assert_shown(serve(thread), thread, {"log": ["a"], "n": 5}, ["__start__"])
    assert now["tasks"][0]["result"] == {"log": 7}


async def test_deltas_that_a_new_reducer_refuses_are_shown_as_writes(serve):
    def broken(held, writes):
        return [*held, *(item.upper() for item in itertools.chain(*writes))]

    def graph_with(reducer):
        return graph_of(state(log=Annotated[list, DeltaChannel(reducer)]), {"one": nothing})

    thread = Thread(graph_with(extend))
    for number in (1, 2):
        await thread.run({"log": [number]})
    thread.deploy(graph_with(broken))

    await assert_shown(serve(thread), thread, {"log": {"$writes": [[1], [2]]}}, [])


@pytest.mark.parametrize("is_declared", [True, False])
async def test_stored_model_that_gains_a_required_field(serve, monkeypatch, is_declared):
    def graph():
        nodes = {"find": lambda _: {"to": Address(street="Elm", pin="1234")}}
        nodes["ask"] = lambda values: interrupt(values["to"])
        return graph_of(state(to=Address if is_declared else Any), nodes)

    thread = Thread(graph())
    await thread.run({})
    stricter = create_model("Address", __base__=Address, __module__=__name__, zip=(str, ...))
    monkeypatch.setattr(sys.modules[__name__], "Address", stricter)
    thread.deploy(graph())
    sdk = serve(thread)

    now = await assert_shown(sdk, thread, {"to": {"street": "Elm"}}, ["ask"])

    assert now["interrupts"][0]["value"] == {"street": "Elm"}
    result = await sdk.runs.join("thread", str(thread.last.run_id))
    assert result == {**now["values"], "__interrupt__": now["interrupts"]}


@pytest.mark.parametrize("channel", [None, DeltaChannel(extend)])
async def test_classes_that_are_gone(serve, monkeypatch, channel):
    held = [{Tag("a")}, Access.READ, Token("hush-hush"), Declined("no")]
    schema = state(held=Annotated[list, channel] if channel else list)
    thread = Thread(graph_of(schema, {"one": lambda _: {"held": held}}))
    await thread.run({})
    for name in ("Tag", "Access", "Token", "Declined"):
        monkeypatch.delattr(sys.modules[__name__], name)
    sdk = serve(thread)

    values = await sdk.runs.join("thread", str(thread.last.run_id))

    tags, *others = values["held"]
    assert tags == [{"name": "a"}]
    assert all("the class has moved or was removed" in each for each in others)
    assert "hush" not in str(values)
    await assert_shown(sdk, thread, values, [])
    assert "UnreadableValue" in await thread.run({"held": []}), "No node may see what is left."


async def test_value_with_no_json_form(serve):
    def locking(held, writes):
        return [*held, {"count": len(writes), "lock": threading.Lock()}]

    schema = state(n=int, log=Annotated[list, DeltaChannel(locking)])
    thread = Thread(graph_of(schema, {"one": nothing}))
    await thread.run({"n": 1, "log": [1]})
    sdk, note = serve(thread), "<A value of type _thread.lock, which has no JSON form.>"
    values = {"n": 1, "log": [{"count": 1, "lock": note}]}

    await assert_shown(sdk, thread, values, [])

    assert await sdk.runs.join("thread", str(thread.last.run_id)) == values


@pytest.mark.parametrize("fate", ["removed", "its factory raises"])
async def test_graph_that_cannot_be_made(serve, fate):
    def factory(config):
        if config["configurable"].get("model"):
            raise ValueError("no such model")
        return graph_of(state(n=int), {"ask": lambda _: interrupt("Sure?")})

    thread = Thread(factory)
    await thread.run({"n": 1})
    first = str(thread.last.run_id)
    assert "no such model" in await thread.run(resume="yes", config={"configurable": {"model": 1}})
    sdk = serve(thread, is_deployed=fate != "removed")

    await assert_shown(sdk, thread, {"n": 1}, ["ask"])

    assert (await sdk.runs.join("thread", first))["__interrupt__"][0]["value"] == "Sure?"


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE consistency_checkpoint SET data = '\\x7f' WHERE thread_id = %s",
        "UPDATE consistency_thread SET metadata = '\\x7f' WHERE id = %s",
    ],
)
async def test_damaged_bytes_are_an_error_that_spares_the_list(serve, damage):
    thread = Thread(graph_of(Bill, {"pay": nothing}))
    await thread.run({"total": 1})
    sdk = serve(thread)
    await sdk.threads.create(thread_id="new")
    sql(damage, thread.key)

    assert [each["thread_id"] for each in await sdk.threads.search()] == ["new", "thread"]
    with pytest.raises(ConflictError, match="newer release"):
        await sdk.threads.get("thread")


def varied(checkpointer):
    schema = state(log=Annotated[list, operator.add], said=Annotated[list, TranscriptChannel])
    nodes = {"say": lambda _: {"said": [HumanMessage("hi", id="1")]}}
    inner = graph_of(schema, nodes | {"ask": lambda _: interrupt("?")}, checkpointer=checkpointer)
    builder = StateGraph(schema).add_node("inner", inner).add_node("last", nothing, defer=True)
    builder.add_node("each", lambda n: {"log": [n]}).add_edge(["inner", "each"], "last")
    builder.add_conditional_edges(START, lambda _: ["inner", Send("each", 1), Send("each", 2)])
    return builder.compile()


@pytest.mark.parametrize(
    "graph",
    [varied(None), varied(True), entrypoint()(lambda _: [interrupt("?")])],
    ids=["subgraph", "subgraph with a memory", "functional"],
)
async def test_sound_thread_reads_as_stored_just_as_langgraph_reads_it(graph):
    async def read(reading):
        found = [await reading.current(subgraphs=True)]
        found += await reading.history("", None, 20, None, None)
        return to_plain([state_json(snapshot) for snapshot in found])

    thread = Thread(graph)
    for order in ({"input": {"log": [0]}}, {"resume": {}}):
        assert await thread.run(**order) is None
        by_langgraph = thread.reading
        stored = StoredState(thread.graph, thread.key, "thread")
        assert await read(stored) == await read(by_langgraph)
        assert by_langgraph.fault is None
