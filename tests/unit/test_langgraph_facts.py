"""What the checkpointer takes for granted about LangGraph. A failure here follows an upgrade."""

import contextlib
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import WRITES_IDX_MAP, get_checkpoint_metadata, writes_sort_key
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

from consistency.base.langgraph_internals.names import (
    CONFIG_KEY_NODE_FINISHED,
    DeltaSnapshot,
    TranscriptRef,
)
from consistency.storage.checkpoints.saver import finished_node
from consistency.storage.encoding.steps import Write
from tests.support.holds import config_for, extend, one_node_graph


class State(TypedDict):
    items: Annotated[list, operator.add]


class Spy(InMemorySaver):
    def __init__(self):
        super().__init__()
        self.puts, self.task_writes, self.listings = [], [], []

    def put(self, config, checkpoint, metadata, new_versions):
        self.puts.append((checkpoint, metadata))
        return super().put(config, checkpoint, metadata, new_versions)

    def put_writes(self, config, writes, task_id, task_path=""):
        self.task_writes.append((task_path, finished_node.get(), [name for name, _ in writes]))
        super().put_writes(config, writes, task_id, task_path)

    def list(self, config, **options):
        self.listings.append((config["configurable"].get("checkpoint_ns"), options.get("before")))
        return super().list(config, **options)


def add_one(state):
    return {"items": [1]}


def test_writes_are_ordered_by_path_task_and_index():
    assert (
        writes_sort_key("path", "task", 3) == Write("path", "task", 3, "", "", [], 1, "", None)[:3]
    )


def test_special_writes_and_no_others_have_negative_indexes():
    assert {"__error__", "__interrupt__", "__resume__"} <= WRITES_IDX_MAP.keys()
    assert max(WRITES_IDX_MAP.values()) < 0


def test_configurable_values_would_be_copied_into_metadata():
    assert get_checkpoint_metadata({"configurable": {"dsn": "secret"}}, {}) == {"dsn": "secret"}


@pytest.mark.parametrize(("method", "ran"), [("put", []), ("put_writes", ["first", "second"])])
async def test_failing_put_stops_a_run_but_failing_put_writes_does_not(method, ran):
    def refuse(*arguments):
        raise OSError

    saver, nodes = InMemorySaver(), []
    setattr(saver, method, refuse)
    steps = [(name, lambda state, name=name: nodes.append(name)) for name in ("first", "second")]
    graph = StateGraph(State).add_sequence(steps).add_edge(START, "first").compile()

    with contextlib.suppress(OSError):
        await graph.ainvoke({"items": []}, config_for(saver), durability="sync")

    assert nodes == ran


async def test_task_is_named_by_its_path_or_else_just_before_its_writes_are_saved():
    saver, builder = Spy(), StateGraph(State).add_node("pulled", add_one).add_node("sent", add_one)
    builder.add_edge(START, "pulled").add_conditional_edges("pulled", lambda _: [Send("sent", {})])
    config = config_for(saver, **{CONFIG_KEY_NODE_FINISHED: finished_node.set})

    await builder.compile().ainvoke({"items": []}, config, durability="sync")

    (pulled_path, _, _), (_, sent_name, _) = saver.task_writes[-2:]
    assert (pulled_path, sent_name) == ("~__pregel_pull, pulled", "sent")


def test_node_with_two_questions_saves_its_answers_twice_in_one_write():
    saver = Spy()
    graph = one_node_graph(operator.add, lambda state: {"items": [interrupt(1), interrupt(2)]})

    for graph_input in ({"items": []}, Command(resume="a"), Command(resume="b")):
        graph.invoke(graph_input, config_for(saver), durability="sync")

    assert saver.task_writes[-1][2].count("__resume__") == 2


def test_replayed_subgraph_lists_what_came_before_a_checkpoint_of_its_parent():
    saver = Spy()
    inner = StateGraph(State).add_node(add_one).add_edge(START, "add_one")
    graph = one_node_graph(operator.add, inner.compile(checkpointer=True))
    graph.invoke({"items": []}, config_for(saver))
    _, before_node, _ = graph.get_state_history(config_for(saver))
    replayed = before_node.config["configurable"]["checkpoint_id"]

    graph.invoke(None, config_for(saver, checkpoint_id=replayed))

    assert ("node", {"configurable": {"checkpoint_id": replayed}}) in saver.listings


def test_written_delta_channel_has_a_snapshot_or_is_counted_in_metadata():
    saver, graph = Spy(), one_node_graph(DeltaChannel(extend, snapshot_frequency=3), add_one)
    graph.invoke({"items": [0]}, config_for(saver))
    for values, as_node in [(None, END), (None, "__copy__"), *[({"items": [2]}, "node")] * 2]:
        graph.update_state(config_for(saver), values, as_node)

    kinds = {
        (
            type(checkpoint["channel_values"].get("items")),
            "items" in metadata.get("counters_since_delta_snapshot", {}),
        )
        for checkpoint, metadata in saver.puts
        if "items" in checkpoint["channel_versions"]
    }
    assert kinds == {(DeltaSnapshot, False), (type(None), True)}


def test_transcript_said_to_have_later_entries_goes_on_under_a_new_id():
    saver, graph = Spy(), one_node_graph(TranscriptChannel, lambda state: {})
    read = saver.get_transcript
    saver.get_transcript = lambda **place: read(**place)._replace(has_later_entries=True)

    written = []
    for text in "ab":
        graph.invoke({"items": [AIMessage(text)]}, config_for(saver))
        written.append(saver.puts[-1][0]["channel_values"]["items"])
    graph.update_state(config_for(saver), None, "__copy__")

    assert written[0].transcript_id != written[1].transcript_id
    assert type(saver.puts[-1][0]["channel_values"]["items"]) is TranscriptRef
