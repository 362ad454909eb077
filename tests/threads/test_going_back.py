"""After an edit, a `goto`, a fork or a rollback, a call that comes again is replayed."""

import asyncio
import operator
import uuid
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState
from langgraph.types import Send, interrupt
from pydantic import BaseModel

from consistency import (
    ConvertField,
    NotPerformed,
    RenameField,
    RenameNode,
    idempotent_call,
    idempotent_node,
    versioned,
)
from consistency.operations.runs.cancel import cancel_run
from consistency.operations.threads.copying import copy_thread
from consistency.operations.threads.erasing import erase_thread
from consistency.operations.threads.pruning import prune_thread
from consistency.records.runs.models import Stop
from consistency.records.runs.rows import run_by_key
from tests.support.holds import sql
from tests.threads.test_forks import before, fork, history
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

Order = state(amount=int, note=str, paid=int, log=Annotated[list, operator.add])
sent, declines, stalls = [], [], []


@pytest.fixture(autouse=True)
def provider():
    for each in (sent, declines, stalls):
        each.clear()


def send(amount):
    if amount in declines:
        raise NotPerformed("Declined.")
    sent.append(amount)
    return f"receipt {len(sent)}"


pay = idempotent_call(name="pay")(lambda amount: send(amount))


def quote(state):
    return {"log": ["quoted"]}


def calling(state):
    return {"log": [pay(state["amount"])]}


@idempotent_node
def charging(state):
    return {"log": [send(state["amount"])], "paid": state.get("paid", 0) + 1}


def amount_of(order):
    return order["amount"]


@idempotent_node
async def through_a_helper(state):
    return {"log": [send(amount_of(state))]}


@idempotent_node
def passing_all(state):
    return {"log": [send(dict(state)["amount"])]}


def asks(state):
    interrupt("Go on?")


async def stalling(state):
    """Lets a test roll the run back, once."""
    if stalls:
        stalls.pop().set()
        await asyncio.Event().wait()


def shop(charge, *more):
    return graph_of(Order, {"quote": quote, "charge": charge, **{f.__name__: f for f in more}})


async def edit(thread, values, as_node=None, **more):
    assert await thread.run(edit={"values": values, "as_node": as_node, **more}) is None


async def rolled_back(thread, input=None, **order):
    """Run as far as `stalling`, and roll back from there."""
    stalls.append(has_stalled := asyncio.Event())
    run, attempts = await thread.send(input, **order), []
    work = asyncio.create_task(thread.work(attempts))
    await has_stalled.wait()
    await cancel_run(await run_by_key(run.id), Stop.ROLLBACK)
    attempts[0].halt()
    await work


async def receipts(thread):
    return [each for each in (await thread.values())["log"] if each.startswith("receipt")]


CHARGES = pytest.mark.parametrize(
    "charge",
    [calling, charging, through_a_helper, graph_of(Order, {"inner": calling})],
    ids=["call", "node", "helper", "subgraph"],
)


async def by_edit(thread, **order):
    await edit(thread, {"note": "checked"}, "quote")
    return await thread.run(**order)


async def by_goto(thread, **order):
    return await thread.run(goto=["quote"], **order)


async def by_fork(thread, **order):
    return await fork(thread, await before(thread, "charge"), **order)


async def by_regenerating(thread, **order):
    return await fork(thread, await before(thread, START), input={"amount": 100}, **order)


async def by_forking_an_edit(thread, **order):
    change = {"values": {"note": "checked"}, "as_node": None}
    assert await fork(thread, await before(thread, "charge"), edit=change) is None
    return await thread.run(**order)


WAYS = pytest.mark.parametrize(
    "go_back", [by_edit, by_goto, by_fork, by_regenerating, by_forking_an_edit]
)


@CHARGES
@WAYS
async def test_going_back_pays_once_and_the_next_turn_pays_again(charge, go_back):
    thread = Thread(shop(charge))
    await thread.run({"amount": 100})

    assert await go_back(thread) is None
    assert (sent, {*await receipts(thread)}) == ([100], {"receipt 1"})
    assert await go_back(thread) is None
    assert sent == [100]

    await thread.run({"amount": 100})
    assert sent == [100, 100]


@WAYS
async def test_repeat_effects_sends_again_and_is_audited(go_back):
    thread = Thread(shop(calling))
    await thread.run({"amount": 100})
    audited = "SELECT id FROM consistency_auditentry WHERE event = 'effects.repeated'"
    before_it = len(sql(audited))

    assert await go_back(thread, repeat_effects=True) is None

    assert (sent, (await receipts(thread))[-1]) == ([100, 100], "receipt 2")
    assert len(sql(audited)) == before_it + 1


@pytest.mark.parametrize("go_back", [by_edit, by_goto, by_fork])
@pytest.mark.parametrize("repeats", [False, True])
async def test_choice_holds_across_a_question_on_the_way(go_back, repeats):
    def charge(state):
        interrupt("Pay?")
        return calling(state)

    thread = Thread(shop(charge))
    await thread.run({"amount": 100})
    await thread.run(resume=True)

    await go_back(thread, **({"repeat_effects": True} if repeats else {}))
    await thread.run(resume={(await thread.questions())[0].interrupt_id: True})

    assert sent == [100] * (1 + repeats)


async def test_only_the_chosen_effects_are_sent_again_and_never_one_with_key_fields():
    keyed = idempotent_call(["amount"], name="keyed")(lambda amount: send(amount))
    thread = Thread(shop(lambda _: {"log": [pay(1), pay(2), keyed(3)]}))
    await thread.run({"amount": 0})
    effects = sorted(row.id for row in thread.stored.rows("consistency_effect"))

    await by_fork(thread, repeat_effects=effects[1:])

    assert sent == [1, 2, 3, 2]


@CHARGES
async def test_call_with_other_arguments_is_sent(charge):
    thread = Thread(shop(charge))
    await thread.run({"amount": 100})

    await edit(thread, {"amount": 200}, "quote")
    assert await thread.run() is None
    assert await fork(thread, await before(thread, START), input={"amount": 300}) is None

    assert sent == [100, 200, 300]


async def test_node_that_may_read_any_field_stops_where_the_state_differs():
    thread = Thread(shop(passing_all))
    await thread.run({"amount": 100})
    assert await by_fork(thread) is None

    error = await by_edit(thread)
    assert "cannot be told whether this is the same call. The state differs in log, note" in error
    assert sent == [100]

    assert (await thread.run(repeat_effects=True), sent) == (None, [100, 100])


class Model(BaseModel):
    amount: int
    note: str = ""
    log: Annotated[list, operator.add] = []


@dataclass
class Data:
    amount: int
    note: str = ""
    log: Annotated[list, operator.add] = field(default_factory=list)


@pytest.mark.parametrize("schema", [Model, Data])
async def test_fields_that_a_node_reads_as_attributes_are_its_arguments(schema):
    charge = idempotent_node(lambda order: {"log": [send(order.amount)]})
    thread = Thread(graph_of(schema, {"quote": quote, "charge": charge}))
    await thread.run({"amount": 100})

    assert await by_edit(thread) is None
    await edit(thread, {"amount": 200}, "quote")
    await thread.run()

    assert sent == [100, 200]


@CHARGES
async def test_rolled_back_turn_is_replayed_however_often_it_is_rolled_back(charge):
    thread = Thread(shop(charge, stalling))
    await rolled_back(thread, {"amount": 100})
    await rolled_back(thread, {"amount": 100})

    await thread.run({"amount": 100})
    assert (sent, {*await receipts(thread)}) == ([100], {"receipt 1"})
    await thread.run({"amount": 100})
    assert sent == [100, 100]


async def test_rolled_back_call_is_not_held_against_a_later_turn():
    thread = Thread(shop(calling, stalling))
    await rolled_back(thread, {"amount": 100})

    await thread.run({"amount": 5})
    await thread.run({"amount": 100})

    assert sent == [100, 5, 100]


@pytest.mark.parametrize("repeats", [False, True])
async def test_rolled_back_answer_is_replayed_unless_it_is_to_be_repeated(repeats):
    thread = Thread(graph_of(Order, {"asks": asks, "charge": calling, "stalling": stalling}))
    await thread.run({"amount": 100})
    await rolled_back(thread, resume=True)

    answer = {(await thread.questions())[0].interrupt_id: True}
    await thread.run(resume=answer, **({"repeat_effects": True} if repeats else {}))

    assert sent == [100] * (1 + repeats)


async def test_rolled_back_fork_leaves_nothing_to_replay():
    thread = Thread(shop(calling, stalling))
    await thread.run({"amount": 100})
    await rolled_back(thread, fork=await before(thread, "charge"))

    await thread.run({"amount": 100})

    assert sent == [100, 100]


@pytest.mark.parametrize("size", [10, 5000])
async def test_regenerated_conversation_is_the_same_whatever_its_ids(size):
    def answer(state):
        return {"messages": [AIMessage("Refunding. " * size, id=str(uuid.uuid4()))]}

    refund = idempotent_node(lambda state: {"messages": [send(state["messages"][0].content)]})
    thread = Thread(graph_of(MessagesState, {"answer": answer, "refund": refund}))
    await thread.run({"messages": ["order 1"]})

    for text in ("order 1", "order 2"):
        assert await fork(thread, await before(thread, START), input={"messages": [text]}) is None

    assert sent == ["order 1", "order 2"]


def looping(rounds):
    def again(state):
        return "charge" if len(state["log"]) < rounds[0] else END

    return graph_of(Order, {"charge": calling}, [(START, "charge"), ("charge", again)])


async def test_each_earlier_call_is_replayed_once_and_further_ones_are_sent():
    thread = Thread(looping(rounds := [3]))
    await thread.run({"amount": 7})
    second_round = [each for each in await history(thread) if "charge" in each.next][1]

    rounds[0] = 4
    await fork(thread, second_round.config["configurable"]["checkpoint_id"])

    assert await receipts(thread) == [f"receipt {n}" for n in (1, 2, 3, 4)]


async def test_parallel_equal_calls_are_each_replayed():
    def spread(state):
        return [Send("charge", {"amount": amount}) for amount in (1, 1, 2)]

    nodes = {"quote": quote, "charge": through_a_helper}
    thread = Thread(graph_of(Order, nodes, [(START, "quote"), ("quote", spread)]))
    await thread.run({"amount": 0})

    await fork(thread, await before(thread, "quote"))

    assert (len(sent), len({*await receipts(thread)})) == (3, 3)


async def test_edit_in_a_later_order_does_not_take_an_earlier_orders_receipt():
    thread = Thread(graph_of(Order, {"quote": quote, "asks": asks, "charge": calling}))
    for as_node in (None, START, "quote", "asks"):
        await thread.run({"amount": 100})
        if as_node:
            await edit(thread, {"note": "checked"}, as_node)
            await thread.run()
        for question in await thread.questions():
            await thread.run(resume={question.interrupt_id: True})

    assert sent == [100] * 4


async def test_edit_that_stands_in_for_a_waiting_node_moves_a_loop_on():
    edges = [(START, "charge"), ("charge", "asks"), ("asks", "charge")]
    thread = Thread(graph_of(Order, {"charge": calling, "asks": asks}, edges))
    await thread.run({"amount": 100})

    await edit(thread, {"note": "again"}, "asks")
    await thread.run()

    assert sent == [100, 100]


async def test_edit_goes_back_to_the_turn_in_which_its_node_last_ran():
    def route(state):
        return END if state.get("note") == "thanks" else "quote"

    nodes = {"quote": quote, "charge": calling}
    thread = Thread(graph_of(Order, nodes, [(START, route), ("quote", "charge")]))
    await thread.run({"amount": 100})
    await thread.run({"note": "thanks"})

    await by_edit(thread)

    assert (sent, await receipts(thread)) == ([100], ["receipt 1"] * 2)


@pytest.mark.parametrize("is_paused", [False, True])
async def test_goto_a_node_that_asks_goes_back_to_its_earlier_run(is_paused):
    def route(state):
        return END if state.get("note") == "thanks" else "asks"

    nodes = {"asks": asks, "charge": calling, "confirms": asks}
    edges = [(START, route), ("asks", "charge"), ("charge", "confirms")]
    thread = Thread(graph_of(Order, nodes, edges))
    await thread.run({"amount": 100})
    await thread.run(resume=True)
    if not is_paused:
        await thread.run({"note": "thanks"})

    await thread.run(goto=["asks"])
    await thread.run(resume={each.interrupt_id: True for each in await thread.questions()})

    assert (sent, await receipts(thread)) == ([100], ["receipt 1"] * 2)


async def test_edit_of_a_pruned_thread_replays():
    thread = Thread(shop(calling))
    await thread.run({"amount": 100})
    await prune_thread(thread.key, "test")

    assert (await by_edit(thread), sent) == (None, [100])


async def test_edit_inside_a_subgraph_replays():
    inner = graph_of(Order, {"quote": quote, "first": asks, "charge": calling, "second": asks})
    thread = Thread(graph_of(Order, {"inner": inner}))
    await thread.run({"amount": 100})
    await thread.run(resume=True)

    await edit(thread, {"note": "x"}, "quote", ns=(await thread.questions())[0].place["ns"])
    await thread.run()
    for _ in range(2):
        await thread.run(resume={(await thread.questions())[0].interrupt_id: True})

    assert (sent, await thread.questions()) == ([100], [])


async def test_refusal_that_was_worked_round_is_replayed_too():
    def charge(state):
        try:
            return {"log": [pay("card")]}
        except NotPerformed:
            return {"log": [pay("voucher")]}

    thread = Thread(shop(charge))
    declines.append("card")
    await thread.run({"amount": 100})
    declines.clear()

    await by_fork(thread)

    assert sent == ["voucher"]


async def test_call_that_was_not_performed_is_tried_again():
    thread = Thread(shop(calling))
    declines.append(100)
    await thread.run({"amount": 100})
    declines.clear()

    assert (await by_fork(thread), sent) == (None, [100])


async def test_declined_call_that_a_later_turn_has_made_is_replayed():
    thread = Thread(shop(calling))
    declines.append(100)
    await thread.run({"amount": 100})
    declined = await before(thread, "charge")
    declines.clear()
    await thread.run({"amount": 100})

    assert (await fork(thread, declined), sent) == (None, [100])


async def test_fork_of_a_functional_graph_replays():
    @task
    def charge(amount):
        return pay(amount)

    @entrypoint()
    def flow(order):
        return charge(order["amount"]).result()

    thread = Thread(flow)
    await thread.run({"amount": 100})

    assert (await fork(thread, await before(thread, "flow")), sent) == (None, [100])


async def test_node_is_replayed_across_a_migration_and_a_call_in_other_units_stops():
    def in_cents(charge):
        steps = [RenameField("amount", "cents"), ConvertField("cents", lambda n: n * 100)]
        schema = state(cents=int, note=str, paid=int, log=Annotated[list, operator.add])
        graph = graph_of(schema, {"quote": quote, "take": charge})
        return versioned(graph, migrations={1: [*steps, RenameNode("charge", "take")]})

    node, call = Thread(shop(through_a_helper)), Thread(shop(calling))
    for thread in (node, call):
        await thread.run({"amount": 5})
    node.deploy(in_cents(idempotent_node(lambda state: {"log": [send(state["cents"])]})))
    call.deploy(in_cents(lambda state: {"log": [pay(state["cents"])]}))

    assert await by_edit(node) is None
    assert "A migration since then" in await by_edit(call)
    assert sent == [5, 5]


async def go_on_with_a_copy(thread):
    copy = await copy_thread(thread.key, "test", has_policy=False)
    await erase_thread(thread.key, None)
    sql("UPDATE consistency_thread SET thread_id = 'thread' WHERE id = %s", copy.id)
    thread.key = thread.stored.key = copy.id


@pytest.mark.parametrize(
    ("charge", "go_back"),
    [
        *((charging, way) for way in WAYS.args[1]),
        (graph_of(Order, {"inner": calling}), by_fork),
        (idempotent_node(["amount"])(lambda state: {"log": [send(state["amount"])]}), by_edit),
    ],
)
async def test_copy_sends_nothing_over_its_sources_steps_unless_that_is_chosen(charge, go_back):
    thread = Thread(shop(charge))
    await thread.run({"amount": 100})
    await go_on_with_a_copy(thread)

    assert "copied or imported" in await go_back(thread)
    assert "copied or imported" in await thread.run()
    assert sent == [100]

    assert await thread.run(repeat_effects=True) is None
    assert (await go_back(thread), sent) == (None, [100, 100])


async def test_copy_of_a_thread_that_has_gone_back_has_gone_back_too():
    thread = Thread(shop(calling))
    await thread.run({"amount": 100})
    await fork(thread, await before(thread, "charge"), edit={"values": {}, "as_node": "quote"})
    await go_on_with_a_copy(thread)
    await thread.work()

    assert "copied or imported" in await thread.run()
    assert sent == [100]


async def test_copy_goes_back_over_its_own_turns_like_any_thread():
    thread = Thread(shop(calling))
    await thread.run({"amount": 100})
    await by_fork(thread)
    await go_on_with_a_copy(thread)

    assert await thread.run({"amount": 100}) is None
    await edit(thread, {"amount": 200}, "quote")

    assert (await thread.run(), sent) == (None, [100, 100, 200])


async def test_global_key_is_replayed_in_a_copy():
    payout = idempotent_call(["amount"], scope="global", name="out")(lambda amount: send(amount))
    thread = Thread(shop(lambda state: {"log": [payout(state["amount"])]}))
    await thread.run({"amount": 100})
    copy = await copy_thread(thread.key, "test", has_policy=False)
    sql("UPDATE consistency_thread SET thread_id = 'source' WHERE id = %s", thread.key)
    sql("UPDATE consistency_thread SET thread_id = 'thread' WHERE id = %s", copy.id)
    thread.key = copy.id

    assert (await by_fork(thread), sent) == (None, [100])


@pytest.mark.parametrize(("options", "calls"), [({}, 1), ({"ttl": 86_400}, 2)])
async def test_key_fields_match_for_good_unless_a_ttl_is_given(options, calls):
    payout = idempotent_call(["invoice"], name="payout", **options)(lambda invoice: send(invoice))
    thread = Thread(shop(lambda state: {"log": [payout("INV-1")]}))
    await thread.run({"amount": 1})
    # As the first release recorded it, a month ago.
    sql(
        """UPDATE consistency_effect SET ttl = '1 day', finished_at = now() - interval '30 days',
            expires_at = now() - interval '29 days' WHERE thread_id = %s""",
        thread.key,
    )

    await thread.run({"amount": 1})

    assert len(sent) == calls
