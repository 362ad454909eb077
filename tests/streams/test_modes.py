import json

import psycopg
import pytest
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command

from consistency.engine.stream_modes import STREAM_MODES
from tests.support.waiting import wait_for

BLOCKED = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
    AND wait_event_type = 'Lock' AND query LIKE '%consistency_pendingaction%'"""
QUESTION = {"messages": [{"role": "user", "content": "21"}]}


def stream(cluster, graph, graph_input, modes, thread=None, **options):
    thread = thread or cluster.new_thread()
    parts = cluster.sdk.runs.stream(thread, graph, input=graph_input, stream_mode=modes, **options)
    return [(part.event, part.data) for part in parts]


def named(events, name):
    return [data for event, data in events if event.partition("|")[0] == name]


def test_stock_agent_streams_a_token_before_the_model_has_sent_the_next(cluster, model):
    model.may_finish.clear()
    thread, heard = cluster.new_thread(), []
    for part in cluster.sdk.runs.stream(
        thread, "agent", input=QUESTION, stream_mode="messages-tuple"
    ):
        if part.event == "messages" and part.data[0]["content"]:
            heard.append((part.data[1]["langgraph_node"], part.data[0]["content"]))
            if heard[-1] == ("model", "It"):
                was_running = cluster.sdk.threads.get(thread)["status"] == "busy"
                model.may_finish.set()

    assert was_running
    assert heard == [("tools", "42"), ("model", "It"), ("model", " is "), ("model", "42")]


def test_tool_events_have_the_protocols_names(cluster):
    start, progress, end = named(stream(cluster, "agent", QUESTION, "tools"), "tools")

    call = {"name": "twice", "toolCallId": "call-1"}
    assert start == {"event": "on_tool_start", **call, "input": {"n": 21}}
    assert progress == {"event": "on_tool_event", **call, "data": "working"}
    assert end == {"event": "on_tool_end", **call, "output": end["output"] | {"content": "42"}}

    failing = stream(cluster, "agent", {"messages": "-1"}, "tools")
    assert named(failing, "tools")[-1] == {"event": "on_tool_error", **call, "error": "negative"}


def test_callback_events_come_beside_the_other_modes(cluster):
    events = stream(cluster, "agent", QUESTION, ["events", "values"])

    callbacks = named(events, "events")
    tokens = [each["data"]["chunk"] for each in callbacks if "model_stream" in each["event"]]
    assert "".join(token["content"] for token in tokens) == "It is 42"
    own = [each for each in callbacks if not each["parent_ids"]]
    assert [own[0]["event"], own[-1]["event"]] == ["on_chain_start", "on_chain_end"]
    assert [[*each["data"]["chunk"]] for each in own[1:-1]] == [["model"], ["tools"], ["model"]]
    assert named(events, "values")[-1]["messages"][-1]["content"] == "It is 42"


def test_streamed_checkpoints_are_those_of_the_history(cluster):
    thread = cluster.new_thread()
    events = stream(cluster, "doubler", {"n": 1}, ["checkpoints", "debug"], thread)

    history = cluster.sdk.threads.get_history(thread)[::-1]
    checkpoints = named(events, "checkpoints")
    assert [
        (each["config"]["configurable"]["checkpoint_id"], each["values"], each["next"])
        for each in checkpoints
    ] == [(each["checkpoint_id"], each["values"], each["next"]) for each in history]
    debug = named(events, "debug")
    assert [each["payload"] for each in debug if each["type"] == "checkpoint"] == checkpoints
    assert [each["type"] for each in debug[2:4]] == ["task", "task_result"]


@pytest.mark.parametrize(
    ("graph", "n", "ending"),
    [
        ("nested", 1, {"event": "completed"}),
        ("asker", 1, {"event": "interrupted"}),
        (
            "nested",
            -1,
            {"event": "failed", "error": {"error": "ValueError", "message": "negative"}},
        ),
    ],
)
def test_lifecycle_says_how_a_subgraph_ended_and_shows_no_more_of_it(cluster, graph, n, ending):
    events = stream(cluster, graph, {"n": n}, ["lifecycle", "updates"])

    inner = [(name, data) for name, data in events if "|inner:" in name]
    name = inner[0][0]
    place = {"namespace": [name.removeprefix("lifecycle|")]}
    assert inner == [(name, {"event": "started", **place}), (name, ending | place)]


def test_lifecycle_names_the_tool_call_that_started_a_subgraph(cluster):
    events = named(stream(cluster, "agent", QUESTION, ["lifecycle", "messages"]), "lifecycle")

    assert [(each["event"], each["tool_call_id"]) for each in events] == [
        ("started", "call-1"),
        ("completed", "call-1"),
    ]


@pytest.mark.parametrize(("graph", "graph_input"), [("agent", QUESTION), ("nested", {"n": 1})])
def test_no_event_holds_a_setting_or_a_value_that_is_never_stored(cluster, graph, graph_input):
    config = {"configurable": {"api_key": "hunter2", "dsn": "hunter2", "db": {"pw": "hunter2"}}}
    events = stream(
        cluster, graph, graph_input, [*STREAM_MODES], config=config, stream_subgraphs=True
    )

    assert named(events, "end")[0]["status"] == "success"
    assert all(named(events, mode) for mode in ("events", "checkpoints", "debug", "lifecycle"))
    assert not named(events, "gap")
    assert not [each for each in events if "hunter2" in json.dumps(each)]
    if graph == "nested":
        assert not [each for each in events if "|" not in each[0] and "scratch" in each[1]]
        assert "never stored" not in json.dumps(named(events, "checkpoints"))


@pytest.mark.parametrize("mode", ["tasks", "debug", "events"])
def test_question_is_stored_before_any_mode_tells_of_it(cluster, mode):
    thread = cluster.new_thread()
    with psycopg.connect(cluster.database_url) as connection:
        connection.execute("LOCK consistency_pendingaction IN SHARE MODE")
        run = cluster.sdk.runs.create(thread, "asker", input={"n": 1}, stream_mode=mode)
        key = f"interlock:events:{run['run_id']}"
        wait_for(lambda: cluster.sql(BLOCKED) and b"double" in published(cluster, key))
        assert b"How many more?" not in published(cluster, key)

    assert "How many more?" in str(list(cluster.sdk.runs.join_stream(thread, run["run_id"])))


def published(cluster, key):
    return b"".join(fields[b"events"] for _, fields in cluster.redis().xrange(key))


def test_remote_graph_invokes_streams_and_resumes(cluster):
    def remote(name):
        return RemoteGraph(name, url=cluster.url, api_key=cluster.api_key)

    def on_new_thread():
        return {"configurable": {"thread_id": cluster.new_thread()}}

    assert remote("doubler").invoke({"n": 2}, on_new_thread()) == {"n": 4}
    assert remote("doubler").invoke({"n": 3}) == {"n": 6}
    tokens = remote("agent").stream(QUESTION, on_new_thread(), stream_mode="messages")
    assert "".join(message["content"] for message, _ in tokens) == "42It is 42"

    asker, config = remote("asker"), on_new_thread()
    *steps, pause = asker.stream({"n": 1}, config, stream_mode="updates")
    assert steps == [{"double": {"n": 2}}]
    assert asker.get_state(config).next == ("inner",)
    (question,) = pause["__interrupt__"]
    assert asker.invoke(Command(resume={question["id"]: 5}), config) == {"n": 7}
