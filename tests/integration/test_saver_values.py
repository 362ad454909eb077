"""What reaches the tables, and what comes back."""

import asyncio
import operator
import sys
import types

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages

from consistency.base import payloads
from consistency.base.values import trust
from consistency.base.values.errors import UnreadableValue
from consistency.storage.checkpoints import reader
from consistency.storage.encoding.records import UnstorableField
from tests.support.holds import HEAD, StoredThread, extend, head_values, noise, one_node_graph, put

pytestmark = pytest.mark.usefixtures("database")


@pytest.mark.parametrize(
    "channel",
    [
        add_messages,
        DeltaChannel(lambda old, new: add_messages(old, extend([], new)), snapshot_frequency=5),
        TranscriptChannel,
    ],
    ids=["add_messages", "delta", "transcript"],
)
async def test_each_message_is_stored_once_through_edits_and_forks(channel):
    async def reply(state):
        return {"items": [AIMessage(noise(f"re {state['items'][-1].content}"))]}

    graph, thread = one_node_graph(channel, reply), StoredThread()
    texts = set()

    async def say(message, **place):
        result = await graph.ainvoke(
            {"items": [message]}, thread.writing(**place), durability="sync"
        )
        texts.update(each.content for each in result["items"])

    for turn in range(10):
        await say({"role": "user", "content": noise(turn), "id": str(turn)})
    tenth = (await graph.aget_state(thread.reading())).config["configurable"]["checkpoint_id"]
    await say({"role": "user", "content": noise("edited"), "id": "2"})
    await say({"role": "user", "content": noise("forked")}, checkpoint_id=tenth)

    stored = thread.stored_bytes()
    assert [stored.count(text.encode()) for text in texts] == [1] * 24


async def test_secret_in_configurable_is_not_stored():
    graph, thread = one_node_graph(add_messages, lambda state: {}), StoredThread()
    config = thread.writing(dsn="hunter2") | {"metadata": {"purpose": "rebooking"}}

    await graph.ainvoke({"items": []}, config, durability="sync")

    assert b"rebooking" in thread.stored_bytes()
    assert b"hunter2" not in thread.stored_bytes()


async def test_unstorable_value_names_its_node_and_field_and_leaves_the_state():
    graph, thread = (
        one_node_graph(operator.add, lambda state: {"items": [object()]}),
        StoredThread(),
    )

    with pytest.raises(UnstorableField, match="Node 'node', field 'items'"):
        await graph.ainvoke({"items": [1]}, thread.writing(), durability="sync")

    assert (await graph.aget_state(thread.reading())).values == {"items": [1]}


@pytest.mark.parametrize("fate", ["moved", "blocked"])
async def test_class_that_cannot_be_rebuilt_is_an_error_wherever_it_is(monkeypatch, fate):
    name = f"orders_{fate}"
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec("import dataclasses\n@dataclasses.dataclass\nclass Order: note: str", vars(module))
    with monkeypatch.context() as allowed:
        allowed.setattr(trust, "_names", {*trust._names, name})
        in_state, in_write, order = StoredThread(), StoredThread(), module.Order(noise(1))
        await put(in_state.saver(), order=[order])
        saver = in_write.saver()
        await saver.aput_writes(await put(saver), [("order", order)], "task")
        if fate == "moved":
            del module.Order
        else:
            allowed.undo()

        for thread in (in_state, in_write):
            with pytest.raises(UnreadableValue, match=rf"field 'order'.*{name}\.Order"):
                await head_values(thread)
            with pytest.raises(UnreadableValue, match=rf"field 'order'.*{name}\.Order"):
                await anext(thread.reader().alist(HEAD))


async def test_history_is_whole_across_pages(monkeypatch):
    monkeypatch.setattr(reader, "PAGE", 3)
    saver, configs = StoredThread().saver(), [None]
    for n in range(9):
        configs.append(await put(saver, configs[-1], n=n))

    async def listed(**options):
        return [
            each.checkpoint["channel_values"]["n"] async for each in saver.alist(HEAD, **options)
        ]

    assert await listed() == [8, 7, 6, 5, 4, 3, 2, 1, 0]
    assert await listed(before=configs[8], limit=5, filter={"source": "loop"}) == [6, 5, 4, 3, 2]
    assert await listed(filter={"source": "input"}) == await listed(limit=0) == []


@pytest.mark.parametrize("payload", [b"", b"\x01", b"\x7f\x00"])
def test_damaged_or_newer_payload_is_an_error(payload):
    with pytest.raises(UnreadableValue):
        payloads.load(payload)


@pytest.mark.parametrize("is_sync", [False, True])
async def test_writes_are_stored_with_the_task_path_that_orders_them(is_sync):
    thread = StoredThread()
    graph = StateGraph(dict).add_node("work", lambda state: state).add_edge(START, "work").compile()

    if is_sync:
        await asyncio.to_thread(graph.invoke, {"a": 1}, thread.writing(), durability="sync")
    else:
        await graph.ainvoke({"a": 1}, thread.writing(), durability="sync")

    assert "~__pregel_pull, work" in {
        row.task_path for row in thread.rows("consistency_pendingwrite")
    }
