"""A test for each module of `langgraph_internals`. A failure here follows a LangGraph upgrade."""

import asyncio
import operator
import sqlite3
import sys
from contextlib import closing
from types import ModuleType
from typing import Annotated, TypedDict

import langgraph.types
import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.channels import LastValue
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.errors import InvalidUpdateError
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import NodeBuilder, Pregel
from langgraph.types import Command, Send, interrupt
from ormsgpack import Ext, packb
from pydantic import BaseModel, ValidationError

from consistency import Decision
from consistency.approvals import addressing
from consistency.base.langgraph_internals import names, namespaces
from consistency.base.langgraph_internals.compiled_graphs import (
    function_of,
    outline_of,
    runnable_of,
    triggers_of,
    without_validation,
)
from consistency.base.langgraph_internals.due_nodes import (
    commanded,
    is_field,
    is_from_node_or_command,
    is_update,
    nodes_due,
)
from consistency.base.langgraph_internals.error_texts import conflicting_field, is_from_task
from consistency.base.langgraph_internals.handled_errors import keep_handled_errors
from consistency.base.langgraph_internals.interrupts import stock_interrupt
from consistency.base.langgraph_internals.sqlite_saver import skip_setup
from consistency.base.langgraph_internals.strict_nodes import UnknownField, UnknownNode, make_strict
from consistency.base.langgraph_internals.task_ids import (
    Position,
    has_tasks,
    node_of_task,
    runs_a_node,
    waiting_tasks,
)
from consistency.base.langgraph_internals.unsaved_subgraphs import allow_unsaved_subgraphs
from consistency.base.values import classes
from consistency.base.values.codec import decode
from consistency.base.values.names import name_of
from consistency.engine.patches import patch_langgraph
from consistency.testing import LocalThread

CONFIG = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    items: Annotated[list, operator.add]
    plain: int


class NumberingSaver(InMemorySaver):
    """Its channel versions are integers, as those of Interlock's checkpointers are."""

    get_next_version = BaseCheckpointSaver.get_next_version


def add_one(state):
    return {"items": [1]}


def alone(node, name="node", state=State, **options):
    return StateGraph(state).add_node(name, node, **options).add_edge(START, name)


def branching():
    """Has edges, two `Send`s, a join that is half complete for one step, and a deferred node."""
    builder = alone(add_one, "left").add_edge(START, "right")
    for name in ("right", "sent", "joined"):
        builder.add_node(name, add_one)
    builder.add_node("deferred", add_one, defer=True).add_edge("left", "deferred")
    builder.add_conditional_edges("right", lambda _: [Send("sent", {}), Send("sent", {})])
    return builder.add_edge(["left", "sent"], "joined")


@pytest.mark.parametrize("is_subgraph", [False, True])
def test_recomputed_tasks_are_langgraphs_for_edges_joins_and_sends(is_subgraph):
    inner, saver = branching().compile(), NumberingSaver()
    graph = (alone(inner) if is_subgraph else branching()).compile(saver)
    graph.invoke({"items": []}, CONFIG)
    (ns,) = [each for each in saver.storage["t"] if bool(each) == is_subgraph]

    seen, config = [], {"configurable": {"thread_id": "t", "checkpoint_ns": ns}}
    for snapshot in graph.get_state_history(config):
        checkpoint = saver.get_tuple(snapshot.config).checkpoint
        at = Position(ns, checkpoint["id"], snapshot.metadata["step"])
        tasks = waiting_tasks(at, checkpoint, checkpoint["channel_values"], outline_of(inner))
        assert {(task.id, task.node, task.snapshot_path) for task in tasks} == {
            (task.id, task.name, task.path) for task in snapshot.tasks
        }
        seen += [task.node for task in tasks]
    assert sorted(seen) == [START, "deferred", "joined", "left", "right", "sent", "sent"]


def test_stored_path_names_the_node_of_an_edge_and_not_that_of_a_send():
    saver = InMemorySaver()
    branching().compile(saver).invoke({"items": []}, CONFIG)

    paths = {path for writes in saver.writes.values() for *_, path in writes.values()}

    assert sorted((node_of_task(path), runs_a_node(path)) for path in paths) == [
        *[("", True)] * 2,
        (START, False),
        *[(node, True) for node in ("deferred", "joined", "left", "right")],
    ]


def test_due_nodes_are_the_next_ones_and_those_that_wait_for_others():
    saver = InMemorySaver()
    graph = branching().compile(saver)
    graph.invoke({"items": []}, CONFIG)

    _, *history = reversed([*graph.get_state_history(CONFIG)])
    values = [saver.get(each.config)["channel_values"] for each in history]

    assert [sorted(nodes_due(each)) for each in values] == [
        ["left", "right"],
        ["deferred", "joined", "sent", "sent"],
        ["joined"],
        [],
    ]
    assert [has_tasks(each) for each in values] == [bool(each.next) for each in history]
    assert {channel for each in values for channel in each if is_field(channel)} == {"items"}


def test_command_is_told_apart_into_its_update_and_the_nodes_that_it_makes_due():
    writes = [*names.map_command(Command(update={"plain": 1}, goto=["left", Send("sent", {})]))]

    assert sorted(nodes_due(commanded(writes))) == ["left", "sent"]
    assert [channel for task, channel, _ in writes if is_update(task, channel)] == ["plain"]


def test_names_that_langgraph_does_not_export_are_still_the_ones_it_uses():
    one_value = alone(lambda state: [1], state=Annotated[list, operator.add]).compile()
    functional = entrypoint()(lambda given: given)

    assert {names.ROOT, f"{names.BRANCH}node"} <= one_value.channels.keys()
    assert f"{names.JOIN}left+sent:joined" in branching().compile().channels
    assert names.PREVIOUS in functional.channels
    assert (DeltaChannel.__name__, TranscriptChannel.__name__) == names.REPLAYED_CHANNELS


def test_namespaces_name_nodes_tasks_and_later_calls():
    leaf = alone(add_one).compile()
    twice = alone(lambda state: leaf.invoke(leaf.invoke(state)), "search").compile()
    graph = alone(twice, "plan").compile(InMemorySaver())

    events = [*graph.stream({"items": []}, CONFIG, stream_mode="tasks", subgraphs=True)]

    ids = {task["name"]: task["id"] for _, task in events}
    outer = namespaces.task_namespace("", "plan", ids["plan"])
    first = namespaces.task_namespace(outer, "search", ids["search"])
    *around, second = sorted(graph.checkpointer.storage["t"])
    assert around == ["", outer, first]
    assert namespaces.node_names(second) == ["plan", "search"]
    assert namespaces.is_within(second, outer) and not namespaces.is_within(outer, second)
    new_ids = {ids["plan"]: "a", ids["search"]: "b"}
    assert namespaces.with_task_ids(second, new_ids) == "plan:a|search:b|1"
    assert namespaces.renamed(second, ["x", "y"], {ids["search"]: "b"}) == f"x:{ids['plan']}|y:b|1"
    assert namespaces.parent_among(second, around) == outer
    assert namespaces.parent_among(second, [""]) == ""
    assert namespaces.is_live(second, [first]) and not namespaces.is_live(outer, [first])
    assert {namespaces.calling_task(ns) for ns, _ in events if len(ns) > 1} == {ids["search"]}


def test_subgraph_with_its_own_history_is_stored_without_task_ids():
    graph = alone(alone(add_one).compile(checkpointer=True), "plan").compile(InMemorySaver())

    graph.invoke({"items": []}, CONFIG)

    assert namespaces.without_task_ids("plan:id") in graph.checkpointer.storage["t"]
    assert namespaces.is_live("plan", [])


def test_compiled_node_gives_its_function_subgraph_and_triggers():
    async def later(state):
        return {}

    inner = alone(add_one).compile()
    nodes = branching().add_node(later).add_node("inner", inner).compile().nodes

    assert [function_of(nodes[name]) for name in ("left", "later")] == [add_one, later]
    assert (runnable_of(nodes["inner"]), function_of(nodes["inner"])) == (inner, None)
    assert triggers_of(nodes["joined"]) == ["branch:to:joined", "join:left+sent:joined"]


def test_input_to_a_delta_channel_is_told_from_the_writes_of_nodes_and_commands():
    saver, total = InMemorySaver(), DeltaChannel(lambda held, writes: held + sum(writes), int)
    graph = Pregel(
        nodes={"node": NodeBuilder().subscribe_only("go").do(lambda _: 2).write_to("total")},
        channels={"go": LastValue(int), "total": total},
        input_channels=["go", "total"],
        output_channels=["total"],
        checkpointer=saver,
    )
    graph.invoke({"go": 1}, CONFIG)
    graph.invoke({"go": 1, "total": 1}, CONFIG)
    graph.invoke(Command(update={"total": 3}), CONFIG)

    writes = [write for each in saver.writes.values() for write in each.values()]

    assert {
        saver.serde.loads_typed(value): is_from_node_or_command(task, path)
        for task, channel, value, path in writes
        if channel == "total"
    } == {1: False, 2: True, 3: True}


@pytest.mark.parametrize("has_task_path", [True, False])
def test_sqlite_saver_reads_a_read_only_file_without_its_setup(tmp_path, has_task_path):
    path = tmp_path / "threads.db"
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        alone(add_one).compile(SqliteSaver(connection)).invoke({"items": []}, CONFIG)
        if not has_task_path:
            connection.execute("ALTER TABLE writes DROP COLUMN task_path")
        connection.execute("PRAGMA journal_mode=DELETE")

    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
        saver = SqliteSaver(connection)
        skip_setup(saver)

        assert saver.get(CONFIG)["channel_values"]["items"] == [1]


def test_copy_without_validation_lists_tasks_of_a_state_that_the_graph_refuses():
    class Typed(BaseModel):
        amount: int

    graph = alone(lambda state: {}, state=Typed).compile(InMemorySaver())
    with pytest.raises(ValidationError):
        graph.invoke({"amount": "many"}, CONFIG)
    without_validation(graph).update_state(CONFIG, {"amount": "many"}, START)

    assert without_validation(graph).get_state(CONFIG).next == ("node",)
    with pytest.raises(ValidationError):
        graph.get_state(CONFIG)


def test_errors_say_whether_a_task_raised_them_and_which_field_had_two_writes():
    clashing = alone(lambda state: {"plain": 1}).add_node("other", lambda state: {"plain": 2})
    with pytest.raises(InvalidUpdateError) as conflict:
        clashing.add_edge(START, "other").compile().invoke({"items": []})
    with pytest.raises(ZeroDivisionError) as failure:
        alone(lambda state: 1 / 0).compile().invoke({"items": []})

    assert (is_from_task(conflict.value), conflicting_field(conflict.value)) == (False, "plain")
    assert (is_from_task(failure.value), conflicting_field(failure.value)) == (True, None)


@pytest.mark.parametrize(
    ("result", "target", "error"),
    [
        ({"typo": 1}, [], UnknownField),
        (Command(update={"typo": 1}), [], UnknownField),
        (Command(goto="typo"), [], UnknownNode),
        ({}, "typo", UnknownNode),
    ],
)
def test_strict_subgraph_raises_over_what_langgraph_drops(result, target, error):
    inner = alone(lambda state: result).add_conditional_edges("node", lambda state: target)
    graph = alone(inner.compile()).compile()
    assert graph.invoke({"items": []}) == {"items": []}

    make_strict(graph)

    with pytest.raises(error, match="typo"):
        graph.invoke({"items": []})


async def test_handled_errors_live_as_long_as_langgraph_remembers_their_ids(monkeypatch):
    keep_handled_errors()
    runners, commit = set(), names.PregelRunner.commit

    def noting_runner(runner, task, error):
        runners.add(runner)
        commit(runner, task, error)

    monkeypatch.setattr(names.PregelRunner, "commit", noting_runner)
    graph = alone(lambda state: 1 / 0, error_handler=add_one).compile()

    assert await graph.ainvoke({"items": []}) == {"items": [1]}
    (runner,) = runners
    (kept,) = runner._kept_errors
    assert runner._handled_exception_ids == {id(kept)}


async def test_subgraph_without_a_checkpointer_runs_under_sync_durability():
    allow_unsaved_subgraphs()
    graph = alone(alone(add_one).compile(checkpointer=False)).compile(InMemorySaver())
    other = {"configurable": {"thread_id": "other"}}

    assert graph.invoke({"items": []}, CONFIG, durability="sync") == {"items": [1]}
    assert await graph.ainvoke({"items": []}, other, durability="sync") == {"items": [1]}


def test_module_that_imported_interrupt_before_the_patch_gets_the_patched_one(monkeypatch):
    earlier = ModuleType("earlier")
    earlier.interrupt = stock_interrupt
    monkeypatch.setitem(sys.modules, "earlier", earlier)

    patch_langgraph()

    assert earlier.interrupt is langgraph.types.interrupt is addressing.interrupt


def test_local_thread_gives_each_answer_to_the_tool_call_that_asked():
    """The calls reach `interrupt()` in one order when they ask, and in the other when resumed."""
    first, has_gone_first, got = ["small"], {}, {}

    @tool
    async def refund(size: str) -> str:
        """Refund, if an operator agrees."""
        turn = has_gone_first.setdefault(first[0], asyncio.Event())
        if size != first[0]:
            await turn.wait()
        turn.set()
        got[size] = interrupt(size)
        return "done"

    calls = [{"name": "refund", "args": {"size": size}, "id": size} for size in ("small", "large")]
    thread = LocalThread(alone(ToolNode([refund]), state=MessagesState))
    (asked,) = thread.run({"messages": [AIMessage("", tool_calls=calls)]})["__interrupt__"]
    assert asked.value == "small"
    first[0] = "large"

    (asked,) = thread.resume("yes to small")["__interrupt__"]

    assert (asked.value, got) == ("large", {"small": "yes to small"})
    thread.resume("no to large")
    assert got == {"small": "yes to small", "large": "no to large"}


# The exception classes of release 0.1.0, in the modules that have moved since.
MOVED_ERRORS = {
    "checkpoints.reader": "CheckpointDeleted",
    "checkpoints.records": "UnstorableField",
    "checkpoints.steps": "MissingRows",
    "connections.postgres": "DatabaseDown",
    "locks.errors": "FencedOut",
    "locks.thread_lock": "LockTimeoutError LockLostError",
    "objects.errors": "CorruptObject ParentSuperseded StoreUnavailable UnsafeStore",
    "refusals": "Refused Forbidden NotFound Conflict Stale Unavailable Invalid",
    "values.errors": "UnstorableValue UnreadableValue",
    "versions.errors": "StateMismatch SchemaDrift MigrationFailed StateTooOld StateTooNew",
    "versions.strict": "UnknownField UnknownNode",
}


@pytest.mark.parametrize("module", MOVED_ERRORS)
def test_exception_that_the_first_release_stored_is_decoded(module):
    for name in MOVED_ERRORS[module].split():
        stored = Ext(classes.EXCEPTION, packb([f"consistency.{module}:{name}", ["why"], {}]))

        error = decode(packb(stored))

        assert (type(error).__name__, error.args) == (name, ("why",))
        assert name_of(type(error)) == f"consistency.{module}:{name}"


def test_decision_that_the_first_release_stored_is_decoded():
    fields = {"approved": True, "args": {"amount": 5}, "by": "operator", "comment": ""}
    stored = Ext(classes.RECORD, packb(["consistency.approvals.request:Decision", fields, {}]))

    assert decode(packb(stored)) == Decision(**fields)
