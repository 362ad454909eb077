"""Migrations under each way of writing a graph, and under rollbacks and operators' decisions."""

import asyncio
from dataclasses import replace
from typing import Annotated, TypedDict, get_type_hints

import pytest
from langchain.agents import AgentState, create_agent
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import interrupt
from pydantic import create_model

from consistency import (
    AddField,
    ConvertField,
    Policy,
    RenameNode,
    request_approval,
    versioned,
)
from consistency.approvals.actions import open_actions
from consistency.operations.decide import Operator, approve
from consistency.operations.runs.cancel import cancel_run
from consistency.records.runs.models import Stop
from portal.graphs.catalog import BUNDLED_CONFIG, load_catalog
from tests.graphs.effects import Payer
from tests.integration.test_booking import LISBON
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_migrating import LIST, TO_CENTS, one_node, paused, paying, to_cents

pytestmark = pytest.mark.usefixtures("database")

RENAME = RenameNode("review", "confirm")


async def approved(thread, **options):
    (action,) = await open_actions(thread.key)
    await approve(action.id, Operator(1, "ada"), revision=action.revision, **options)
    await thread.work()


@pytest.mark.parametrize("change", [TO_CENTS, [to_cents]])
async def test_create_agent(change):
    @tool
    def pay(amount: int):
        """Pay."""
        return interrupt("Pay?")

    def agent(field):
        class State(AgentState):
            __annotations__ = {field: int}

        return create_agent(Payer(), [pay], state_schema=State)

    thread = Thread(agent("amount"))
    assert await thread.run({"messages": [("user", "pay")], "amount": 5}) is None
    thread.deploy(versioned(agent("cents"), {1: change}))
    assert await thread.run(resume="paid") is None
    values = await thread.values()
    assert [each.content for each in values["messages"]] == ["pay", "", "paid", ""]
    assert values["cents"] == 500


async def test_functional_api_keeps_its_tasks_results_and_converts_what_it_saved():
    calls = []

    @task
    def quote():
        calls.append(1)
        return "quoted"

    def build():
        @entrypoint()
        def flow(order: dict, *, previous=None):
            total = (previous or 0) + 1
            return entrypoint.final(value=[quote().result(), interrupt("?"), total], save=total)

        return flow

    thread = Thread(build())
    await thread.run({"n": 1})
    await thread.run(resume="yes")
    await thread.run({"n": 1})
    thread.deploy(versioned(build(), {1: ConvertField("__previous__", lambda n: n * 100)}))
    assert await thread.run(resume="again") is None
    assert (await thread.values(), len(calls)) == (["quoted", "again", 101], 2)


async def test_pydantic_state():
    def build(field, **more):
        schema = create_model("Payment", **{field: (int, ...)}, paid=(LIST, []), **more)
        return graph_of(schema, {"review": lambda s: paying(field)(dict(s))})

    thread = await paused(build("amount"))
    thread.deploy(versioned(build("cents", currency=(str, ...)), {1: TO_CENTS}))
    assert 'AddField("currency"' in await thread.run(resume="yes")
    migrations = {1: TO_CENTS, 2: AddField("currency", "EUR")}
    thread.deploy(versioned(build("cents", currency=(str, ...)), migrations))
    assert await thread.run(resume="yes") is None
    assert await thread.values() == {"cents": 500, "currency": "EUR", "paid": [("yes", 500)]}


@pytest.mark.parametrize("change", [TO_CENTS, [to_cents]])
async def test_messages_keep_their_ids_with_a_siblings_message_waiting(change):
    def build(field):
        schema = state(**{field: int}, paid=LIST, messages=Annotated[list, add_messages])
        nodes = {"say": lambda _: {"messages": [("ai", "wait")]}, "review": paying(field)}
        return graph_of(schema, nodes, [(START, "say"), (START, "review")])

    thread = Thread(build("amount"))
    await thread.run({"amount": 5, "messages": [HumanMessage("hi", id="first")]})
    thread.deploy(versioned(build("cents"), {1: change}))
    assert await thread.run(resume="yes") is None
    messages = (await thread.values())["messages"]
    assert ([each.content for each in messages], messages[0].id) == (["hi", "wait"], "first")


@pytest.mark.parametrize("sources", ["fast", ["fast", "review"]])
async def test_deferred_node_runs_once_and_last_under_its_new_name(sources):
    def build(field, last):
        builder = StateGraph(state(**{field: int}, paid=LIST))
        builder.add_node("fast", lambda _: None).add_node("slow", lambda _: None)
        builder.add_node("review", paying(field))
        builder.add_node(last, lambda s: {"paid": [(interrupt("Last?"), s[field])]}, defer=True)
        builder.add_edge(START, "fast").add_edge(START, "slow").add_edge("slow", "review")
        return builder.add_edge(sources, last).compile()

    thread = await paused(build("amount", "a"))
    steps = {1: [*TO_CENTS, RenameNode("a", "b")]}
    thread.deploy(versioned(build("cents", "b"), steps))
    assert await thread.run(resume=1) is None
    (question,) = await thread.questions()
    thread.deploy(versioned(build("cents", "c"), steps | {2: RenameNode("b", "c")}))
    assert await thread.run(resume={question.interrupt_id: 2}) is None
    assert (await thread.values())["paid"] == [(1, 500), (2, 500)]


@pytest.mark.parametrize("is_paused", [False, True])
async def test_subgraph_that_keeps_its_own_state_between_calls(is_paused):
    def build(field, node):
        def count(s):
            interrupt("Go on?")
            return {"seen": [s[field]]}

        inner = graph_of(state(**{field: int}, seen=LIST), {"count": count}, checkpointer=True)
        outer = {node: lambda s: {"out": inner.invoke({field: s[field]})["seen"]}}
        return graph_of(state(**{field: int}, out=list), outer)

    thread = await paused(build("amount", "review"))
    await thread.run(resume=1)
    if is_paused:
        await thread.run({"amount": 6})
    thread.deploy(versioned(build("cents", "confirm"), {1: [*TO_CENTS, RENAME]}))
    if not is_paused:
        assert await thread.run({"cents": 600}) is None
    assert await thread.run(resume=1) is None
    assert (await thread.values())["out"] == [5, 600]


async def test_run_that_is_rolled_back_leaves_its_migration_and_the_question():
    has_begun = asyncio.Event()

    async def hang(state):
        if not has_begun.is_set():
            has_begun.set()
            await cancel_run(run, Stop.ROLLBACK)

    thread = await paused(one_node("amount"))
    (question,) = await thread.questions()
    graph = graph_of(state(cents=int, paid=LIST), {"confirm": paying("cents"), "hang": hang})
    thread.deploy(versioned(graph, {1: [*TO_CENTS, RENAME]}))
    run = await thread.send(resume="first")
    await thread.work()
    assert await thread.values() == {"cents": 500, "paid": []}
    assert await thread.run(resume={question.interrupt_id: "second"}) is None
    assert await thread.values() == {"cents": 500, "paid": [("second", 500)]}
    assert thread.count("statemigration") == 1


async def test_approval_that_drift_refuses_is_asked_again_and_so_are_changed_arguments():
    def build(field):
        def review(state):
            decision = request_approval("pay", {field: state[field]}, policy=Policy())
            return {"paid": [decision.args]}

        return graph_of(state(**{field: int}, paid=LIST), {"review": review})

    thread = await paused(build("amount"))
    thread.deploy(build("cents"))
    await approved(thread)
    assert (thread.count("quarantine"), (await thread.values())["amount"]) == (1, 5)

    thread.deploy(versioned(build("cents"), {1: TO_CENTS}))
    await approved(thread, fits_again=True)
    (question,) = await thread.questions()
    assert (question.value["args"], (await thread.values())["paid"]) == ({"cents": 500}, [])
    await approved(thread)
    assert (await thread.values())["paid"] == [{"cents": 500}]


async def test_booking_paused_at_version_1_is_approved_at_4_and_charges_once(sandbox):
    latest = load_catalog(BUNDLED_CONFIG).graphs["booking"].source
    added = {"budget": None, "preferred_currency": None, "loyalty_tier": "none"}
    nodes = {name: spec.runnable for name, spec in latest.builder.nodes.items()}

    def without_added(schema):
        hints = get_type_hints(schema, include_extras=True)
        return TypedDict("Old", {k: v for k, v in hints.items() if k not in added}, total=False)

    def route(state):
        command = nodes["route"].invoke(state)
        return replace(command, update={k: v for k, v in command.update.items() if k not in added})

    booking = without_added(latest.builder.state_schema)
    request = without_added(latest.builder.input_schema)
    first = StateGraph(booking, input_schema=request)
    for name, node in (nodes | {"route": route}).items():
        first.add_node(name, node, input_schema=request if name == "route" else booking)
    thread = Thread(first.add_edge(START, "route").add_edge("book", "charge"))
    assert await thread.run(LISBON) is None
    assert not added.keys() & (await thread.values()).keys()

    thread.deploy(latest)
    await approved(thread)
    values = await thread.values()
    assert thread.deployment.schema.version == 4
    assert values.items() >= (added | {"status": "confirmed"}).items()
    assert sandbox.outcomes() == [("/bookings", "acted"), ("/charges", "acted")]
    assert thread.count("statemigration") == 1
