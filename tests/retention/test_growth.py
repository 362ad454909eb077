"""Sharing parts of a long list must never change what any checkpoint holds."""

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages

from tests.support.holds import StoredThread, noise, one_node_graph

pytestmark = pytest.mark.usefixtures("database")


def message(number, text=None):
    return HumanMessage(noise(text or number), id=str(number))


async def test_every_checkpoint_stays_exact_through_edits_removals_and_forks():
    graph, thread = one_node_graph(add_messages, lambda state: None), StoredThread()
    expected = {}

    async def change(changes, parent=None):
        place = {"checkpoint_id": parent} if parent else {}
        await graph.ainvoke({"items": changes}, thread.writing(**place), durability="sync")
        head = (await graph.aget_state(thread.reading())).config["configurable"]["checkpoint_id"]
        before = expected[parent or next(reversed(expected))] if expected else []
        expected[head] = add_messages(before, changes)
        return head

    # More than 64, so that the list's tree is three levels deep.
    whole = await change([message(number) for number in range(70)])
    await change([message(30, "edited")])
    shorter = await change([RemoveMessage("0"), RemoveMessage("63"), RemoveMessage("69")])
    await change([RemoveMessage(REMOVE_ALL_MESSAGES), message(5)])
    await change([RemoveMessage("30"), message(70)], parent=whole)
    await change([message(0), message(30)], parent=shorter)

    for checkpoint, items in expected.items():
        stored = await graph.aget_state(thread.reading(checkpoint_id=checkpoint))
        assert stored.values["items"] == items
    assert [len(items) for items in expected.values()] == [70, 70, 67, 1, 70, 68]
    stored = thread.stored_bytes()
    assert {stored.count(noise(number).encode()) for number in range(71)} == {1}
