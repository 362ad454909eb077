"""Deleting and copying, also under a reader's feet. Random graphs cover the ordinary cases."""

import itertools
import operator
from functools import partial

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel

from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.base.locks.fence import Fence
from consistency.base.values.errors import UnreadableValue
from consistency.state.thread_state import ThreadState
from consistency.storage.checkpoints.reader import CheckpointDeleted
from consistency.storage.checkpoints.saver import FencedSaver
from tests.support.holds import (
    HEAD,
    StoredThread,
    extend,
    head_values,
    noise,
    one_node_graph,
    put,
    sql,
    take,
)

pytestmark = pytest.mark.usefixtures("database")

CHANNELS = {
    "plain": operator.add,
    "delta": DeltaChannel(extend),
    "transcript": TranscriptChannel,
}


async def chat(channel, turns):
    """Returns the graph, its thread, and the items after each turn."""

    async def reply(state):
        return {"items": [AIMessage(noise(len(state["items"])), id=str(len(state["items"])))]}

    graph, thread = one_node_graph(channel, reply), StoredThread()
    results = [await graph.ainvoke({}, thread.writing(), durability="sync") for _ in range(turns)]
    return graph, thread, [result["items"] for result in results]


async def roll_back(thread):
    last = thread.runs[-1]
    await thread.saver().adelete_for_runs([last])


async def raced(monkeypatch, read, moment, deletion):
    """What `read` gives if `deletion` lands after that many statements, or None if it has fewer."""
    fetch, sent = postgres.fetch, itertools.count()

    async def interfering(statement, **params):
        if next(sent) == moment:
            monkeypatch.undo()
            await deletion()
        return await fetch(statement, **params)

    monkeypatch.setattr(postgres, "fetch", interfering)
    result = await read()
    monkeypatch.undo()
    return result if next(sent) > moment else None


@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.parametrize("upkeep", ["rollback", "new turn and prune"])
async def test_reader_that_races_a_deletion_sees_a_whole_state(monkeypatch, kind, upkeep):
    for moment in itertools.count(1):
        graph, thread, turns = await chat(CHANNELS[kind], 2)

        async def delete(graph=graph, thread=thread, turns=turns):
            if upkeep == "rollback":
                return await roll_back(thread)
            turns[0] = (await graph.ainvoke({}, thread.writing(), durability="sync"))["items"]
            return await thread.saver().aprune(["t"])

        read = ThreadState(graph, thread.key, "t").current
        state = await raced(monkeypatch, read, moment, delete)
        if state is None:
            break
        assert state.values["items"] in turns
    assert moment > 1


@pytest.mark.parametrize("kind", CHANNELS)
async def test_history_that_races_a_rollback_is_whole_or_asks_to_try_again(monkeypatch, kind):
    for moment in range(1, 6):
        graph, thread, _ = await chat(CHANNELS[kind], 2)

        async def read(graph=graph, thread=thread):
            try:
                return [each.values async for each in graph.aget_state_history(thread.reading())]
            except CheckpointDeleted:
                return "try again"

        before = await read()
        history = await raced(monkeypatch, read, moment, partial(roll_back, thread))
        assert history in (None, before, before[3:], "try again" if kind == "delta" else None)


async def test_checkpoint_is_not_read_without_the_writes_that_a_rollback_took(monkeypatch):
    for moment in itertools.count(1):
        graph, thread = one_node_graph(CHANNELS["delta"], lambda state: {}), StoredThread()
        await graph.ainvoke({"items": [1]}, thread.writing(), durability="sync")
        edited = await graph.aupdate_state(thread.writing(), {"items": [2]})

        async def read(graph=graph, thread=thread, edited=edited):
            try:
                return (await graph.aget_state(thread.reading(**edited["configurable"]))).values
            except CheckpointDeleted:
                return "try again"

        values = await raced(monkeypatch, read, moment, partial(roll_back, thread))
        if values is None:
            break
        assert values in ({"items": [1, 2]}, "try again")
    assert moment > 2


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM consistency_blob WHERE thread_id = %s",
        "DELETE FROM consistency_checkpoint WHERE thread_id = %s AND source = 'input'",
    ],
)
async def test_missing_rows_are_an_error_and_not_a_shorter_list(damage):
    graph, thread, _ = await chat(CHANNELS["delta"], 2)
    sql(damage, thread.key)

    with pytest.raises(UnreadableValue, match="missing from the database"):
        await graph.aget_state(thread.reading())


async def test_prune_keeps_no_more_than_the_last_snapshot_needs():
    graph, thread, turns = await chat(DeltaChannel(extend, snapshot_frequency=3), 7)

    await thread.saver().aprune(["t"])

    assert 1 < len(thread.rows("consistency_checkpoint")) <= 4
    history = [each.values async for each in graph.aget_state_history(thread.reading())]
    assert history == [{"items": turns[-1]}]

    await thread.saver().adelete_for_runs(thread.runs[6:7])
    assert thread.stored_bytes() == b""


async def test_forks_that_append_alike_keep_their_own_transcripts():
    graph, thread, _ = await chat(TranscriptChannel, 1)
    root = (await graph.aget_state(thread.reading())).config["configurable"]
    for text in "ab":
        await graph.aupdate_state(thread.writing(**root), {"items": [AIMessage(text)]})

    forks = graph.aget_state_history(thread.reading(), limit=2)

    assert [fork.values["items"][-1].content async for fork in forks] == ["b", "a"]


async def test_copy_goes_on_under_a_fence_older_than_its_sources():
    source, target = StoredThread(), StoredThread()
    early_hold = take(target.key)
    copied = await put(source.saver(), n=1)
    saver = FencedSaver({"source": Fence(source.key), "t": early_hold})

    await saver.acopy_thread("source", "t")
    await put(saver, copied, n=2)

    assert await head_values(target) == {"n": 2}
    assert await head_values(source) == {"n": 1}
    with pytest.raises(Conflict, match="no state yet"):
        await saver.acopy_thread("source", "t")


async def test_value_is_stored_again_after_the_same_saver_deleted_it():
    thread = StoredThread()
    saver = thread.saver()
    await put(saver, text=noise(1))

    saver.delete_thread("t")
    assert await saver.aget_tuple(HEAD) is None
    await put(saver, text=noise(1))

    assert await head_values(thread) == {"text": noise(1)}
