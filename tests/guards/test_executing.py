"""What a run keeps, repeats and asks again when its graph does not simply go through."""

import asyncio
import contextlib
import itertools

import pytest
from langgraph.graph import END, START
from langgraph.types import interrupt

from consistency import OutcomeUnknown, idempotent_call, idempotent_node, llm_node
from consistency.base.langgraph_internals.interrupts import stock_interrupt
from consistency.operations import decide
from consistency.operations.runs.takeover import effects_in_flight, take_over
from tests.guards.test_claiming import INPUT, LOG, tidy_database  # noqa: F401
from tests.guards.test_refused_requests import ANN, EDIT, action_of, after_a_run
from tests.versions.deploys import Thread, graph_of

pytestmark = pytest.mark.usefixtures("tidy_database")


def noting(name):
    return lambda _: {"log": [name]}


@pytest.mark.parametrize("source", [START, "first"])
async def test_retry_goes_on_after_a_router_that_failed_once(source):
    errors = [ConnectionError()]

    def route(_):
        if errors:
            raise errors.pop()
        return "second"

    edges = [(source, route), (START, "first")] if source == "first" else [(START, route)]
    thread = Thread(graph_of(LOG, {name: noting(name) for name in ("first", "second")}, edges))
    assert await thread.run({"log": ["input"]})
    assert thread.count("checkpoint")

    assert await thread.retry() is None

    log = (await thread.values())["log"]
    assert (log[0], log[-1], len(log)) == ("input", "second", len({*log}))


async def test_retry_applies_a_commands_update_once():
    errors = [ConnectionError()]

    def fail_once(_):
        if errors:
            raise errors.pop()

    thread = Thread(graph_of(LOG, {"ask": lambda _: {"log": [interrupt("?")]}, "then": fail_once}))
    await thread.run(INPUT)
    assert await thread.run(resume="yes", update={"log": ["updated"]})

    assert await thread.retry() is None

    assert await thread.values() == {"log": ["updated", "yes"]}


@pytest.mark.parametrize("protect", [idempotent_call, idempotent_node, llm_node])
async def test_node_that_catches_an_unknown_outcome_calls_and_stores_nothing_more(protect):
    calls = []

    @idempotent_call
    def charge():
        raise TimeoutError

    @protect
    def carry_on(_):
        calls.append("carried on")

    def node(state):
        with contextlib.suppress(OutcomeUnknown):
            charge()
        with contextlib.suppress(OutcomeUnknown):
            carry_on(state)
        return {"log": ["paid"]}

    thread = await after_a_run(node)

    assert (calls, await thread.values(), thread.row.status) == ([], INPUT, "error")


async def test_calls_inside_a_replayed_effect_are_not_missed_by_a_later_call():
    calls = []

    @idempotent_call
    def send(name):
        calls.append(name)

    @idempotent_call
    def outer():
        send("inner")

    def node(_):
        outer()
        interrupt("Go on?")
        send("later")

    thread = await after_a_run(node)

    assert await thread.run(resume="yes") is None
    assert calls == ["inner", "later"]


@pytest.mark.parametrize("is_answered", [False, True])
async def test_sibling_that_asks_differently_is_asked_anew_unless_it_has_an_answer(is_answered):
    numbers = itertools.count()
    nodes = {
        "steady": lambda _: {"log": [interrupt("steady")]},
        "varying": lambda _: {"log": [interrupt(next(numbers))]},
    }
    edges = [edge for name in nodes for edge in ((START, name), (name, END))]
    thread = Thread(graph_of(LOG, nodes, edges))
    await thread.run(INPUT)
    ids = {each.value: each.interrupt_id for each in await thread.questions()}

    await thread.send(resume={ids["steady"]: "yes"})
    if is_answered:
        await thread.send(resume={ids[0]: "also"})
    await thread.work()

    assert [each.value for each in await thread.questions()] == ([] if is_answered else [1])
    assert thread.count("pendingaction") == (2 if is_answered else 3)


async def test_approval_from_before_an_edit_is_not_used_if_its_question_has_no_address():
    thread = await after_a_run(lambda state: {"log": [stock_interrupt(state["log"])]})
    assert await thread.run(edit=EDIT) is None

    await decide.approve(await action_of(thread), ANN)
    await thread.work()

    assert [each.value for each in await thread.questions()] == [["edited"]]


async def test_effect_whose_worker_stopped_during_the_call_is_not_sent_again():
    calls, is_sent, attempts = [], asyncio.Event(), []

    @idempotent_node
    async def charge(_):
        calls.append("charge")
        is_sent.set()
        await has_recovered.wait()

    thread, has_recovered = Thread(graph_of(LOG, {"charge": charge})), asyncio.Event()
    run = await thread.send(INPUT)
    first = asyncio.create_task(thread.work(attempts))
    await is_sent.wait()
    (effect,) = await effects_in_flight(thread.key)
    await take_over(attempts[0].fence, "ann", "stuck", [effect.id])

    try:
        error = await asyncio.wait_for(thread.error_of(run), 20)
    finally:
        has_recovered.set()
        await first

    assert "its worker stopped during the call" in error
    assert calls == ["charge"]
