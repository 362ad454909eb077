"""Which calls are the same effect, and which are not."""

import asyncio
import itertools
import operator
import runpy
from decimal import Decimal
from typing import Annotated, TypedDict

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import RetryPolicy, Send, interrupt

from consistency import (
    EffectError,
    NotPerformed,
    OutcomeUnknown,
    idempotency_key,
    idempotent_call,
    idempotent_node,
    llm_node,
)
from consistency.testing import LocalThread, check_crashes
from tests.support.manual import code_in

sent = []


@pytest.fixture(autouse=True)
def _nothing_sent_yet():
    sent.clear()


class State(TypedDict, total=False):
    n: int
    log: Annotated[list, operator.add]


@idempotent_call
def pay(amount):
    sent.append(amount)
    return Decimal(amount)


@idempotent_call
async def pay_async(amount):
    await asyncio.sleep(0)
    sent.append(amount)
    return Decimal(amount)


@idempotent_node
def charge(state):
    sent.append(state["n"])
    return {"log": [state["n"]]}


def chain(*nodes):
    builder = StateGraph(State).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes)))


def twice(state):
    return {"log": [pay(5), pay(5)]}


async def together(state):
    return {"log": list(await asyncio.gather(pay_async(1), pay_async(2), pay_async(1)))}


def pay_then_ask(state):
    return {"log": [pay(7), interrupt("again?")]}


def again(state):
    return "pay_then_ask" if state["log"][-1] else END


inner = chain(charge).compile()


def calls_subgraph_twice(state):
    return {"log": inner.invoke({"n": 1})["log"] + inner.invoke({"n": 1})["log"]}


def fanning_out(node):
    builder = StateGraph(State).add_node("each", node)
    return builder.add_conditional_edges(START, lambda _: [Send("each", {"n": 3})] * 3)


class Quiet(TypedDict):
    log: Annotated[list, operator.add]


quiet_inner = StateGraph(State, output_schema=Quiet).add_node(charge).add_edge(START, "charge")


@task
def paying_task(amount):
    return pay(amount)


@entrypoint()
def functional(state):
    return [pay(1), *(each.result() for each in [paying_task(1), paying_task(1)])]


@pytest.mark.parametrize(
    ("graph", "answers", "expected"),
    [
        (chain(charge), [], [0]),
        (chain(twice), [], [5, 5]),
        (chain(together), [], [1, 1, 2]),
        (chain(pay_then_ask).add_conditional_edges("pay_then_ask", again), [1, 1, 0], [7, 7, 7]),
        (chain(calls_subgraph_twice), [], [1, 1]),
        (fanning_out(charge), [], [3, 3, 3]),
        (fanning_out(quiet_inner.compile()), [], [3, 3, 3]),
        (functional, [], [1, 1, 1]),
    ],
    ids=["node", "two calls", "gather", "loop", "subgraphs", "send", "sent subgraph", "functional"],
)
def test_each_effect_happens_once_wherever_the_graph_crashes(graph, answers, expected):
    report = check_crashes(
        graph, {"n": 0}, answers=answers, reset=sent.clear, observe=lambda: sorted(sent)
    )

    report.assert_clean()
    assert sorted(sent) == expected
    assert report.needed_operator


def test_crash_check_catches_an_unprotected_effect():
    def careless(state):
        sent.append(1)

    report = check_crashes(chain(careless), {}, reset=sent.clear, observe=lambda: sent)

    assert report.problems == [
        "After a crash before the writes of careless, observe() is [1, 1], not [1]."
    ]


def test_new_turn_acts_again_but_key_fields_span_turns():
    @idempotent_node(key_fields=["n"])
    def keyed(state):
        sent.append(f"keyed {state['n']}")

    thread = LocalThread(chain(charge, keyed))
    for n in (1, 1.0, 2):
        thread.run({"n": n})

    assert sent == [1, "keyed 1", 1.0, 2, "keyed 2"]


def test_retry_policy_replays_what_the_failed_try_did():
    tries = itertools.count()

    def flaky(state):
        paid = pay(5)
        if next(tries) == 0:
            raise ConnectionError
        return {"log": [paid]}

    builder = StateGraph(State).add_node(flaky, retry_policy=RetryPolicy(initial_interval=0.001))

    assert LocalThread(builder.add_edge(START, "flaky")).run({})["log"] == [Decimal(5)]
    assert sent == [5]


def test_call_with_other_arguments_on_replay_is_neither_replayed_nor_sent(monkeypatch):
    monkeypatch.setattr("consistency.effects.replay.WAIT_FOR_SIBLINGS", 0.01)
    amounts = itertools.count(1)
    thread = LocalThread(chain(("node", lambda _: {"log": [pay(next(amounts)), interrupt("?")]})))
    thread.run({})

    with pytest.raises(EffectError, match="other arguments"):
        thread.resume(True)
    assert sent == [1]


def test_refusal_that_led_to_paying_another_way_stands_on_replay():
    @idempotent_call
    def by_card():
        sent.append("card")
        if len(sent) == 1:
            raise NotPerformed("declined")

    def checkout(state):
        try:
            by_card()
        except NotPerformed:
            pay(5)
        interrupt("?")

    thread = LocalThread(chain(checkout))
    thread.run({})
    thread.resume(True)

    assert sent == ["card", 5]


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_node_cannot_carry_on_past_an_unknown_outcome(caught):
    @idempotent_call
    def lossy():
        sent.append(idempotency_key())
        raise TimeoutError

    def stubborn(state):
        for _ in range(3):
            try:
                return {"log": [lossy()]}
            except caught:
                continue
        return {"log": ["gave up"]}

    thread = LocalThread(chain(stubborn))
    with pytest.raises(OutcomeUnknown, match="TimeoutError"):
        thread.run({})

    assert (len(sent), thread.values["log"]) == (1, [])
    assert thread.settle(happened=True, result="ch_1")["log"] == ["ch_1"]


def test_model_result_is_not_paid_for_twice_once_recorded():
    @llm_node
    async def think(state):
        sent.append("tokens")
        return {"log": ["thought"]}

    report = check_crashes(chain(think), {}, reset=sent.clear, observe=lambda: len(sent))

    assert report.problems == ["After a crash before the result of think, observe() is 2, not 1."]


def test_example_in_the_docs_passes(tmp_path):
    (tmp_path / "example.py").write_text(code_in("docs/how-to/test-graphs.md")[0])

    example = runpy.run_path(str(tmp_path / "example.py"))

    example["test_order_is_paid"]()
    example["test_no_crash_charges_twice"]()


def test_effect_outside_a_worker_does_not_run():
    with pytest.raises(EffectError, match=r"consistency\.testing"):
        chain(charge).compile().invoke({"n": 1})
    with pytest.raises(EffectError):
        pay(1)
    assert sent == []
