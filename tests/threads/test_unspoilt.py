"""Bad input, edits, commands and bursts of messages leave a thread whole and usable."""

import gc
import operator
import weakref
from typing import Annotated

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from consistency.approvals.actions import open_actions
from consistency.base.errors import Invalid
from consistency.operations.decide import Operator, approve
from consistency.operations.runs.accept import accept_run
from consistency.operations.runs.cancel import cancel_run
from consistency.operations.runs.retry import retry_run
from consistency.records.principal import Principal, Scope
from consistency.records.runs.models import Stop
from consistency.records.runs.rows import NewRun, Start
from consistency.records.runs.spec import RunSpec
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

Log = Annotated[list, operator.add]
Payment = state(amount=int, log=Log)
paid = []


@pytest.fixture(autouse=True)
def provider():
    paid.clear()


class Cart(BaseModel):
    total: int
    log: Log = []


def totals(cart):
    return {"log": [cart.total]}


def asks(state):
    return {"log": [interrupt("Sure?")]}


def standing(thread):
    row = thread.row
    names = "status", "last_run", "has_failed", "is_at_rest", "turn_fence", "state_updated_at"
    return [getattr(row, name) for name in names], thread.count("checkpoint")


async def answer(thread, value=True):
    return await thread.run(resume={(await thread.questions())[0].interrupt_id: value})


@pytest.mark.parametrize("bad", [{"total": "x"}, {}, {"total": 1, "log": 5}])
async def test_input_that_the_graph_cannot_take_leaves_nothing_behind(bad):
    thread = Thread(graph_of(Cart, {"totals": totals}))

    assert await thread.run(bad)

    assert (thread.count("checkpoint"), thread.row.status) == (0, "error")
    assert await thread.run({"total": 2}) is None
    assert await thread.values() == {"total": 2, "log": [2]}


@pytest.mark.parametrize("order", [{"input": {"total": "x"}}, {"update": {"total": "x"}}])
async def test_refused_input_or_command_leaves_the_question_open(order):
    thread = Thread(graph_of(Cart, {"asks": asks, "totals": totals}))
    await thread.run({"total": 1})

    assert (await thread.run(**order)).startswith("ValidationError")

    assert (thread.row.status, await answer(thread, "yes")) == ("interrupted", None)
    assert (await thread.values())["log"] == ["yes", 1]


@pytest.mark.parametrize("repair", ["input", "edit"])
async def test_state_that_a_node_has_spoilt_is_kept_and_can_be_repaired(repair):
    def prices(cart):
        return {"total": "free" if cart.total == 13 else cart.total, "log": ["priced"]}

    thread = Thread(graph_of(Cart, {"prices": prices, "totals": totals}))
    assert (await thread.run({"total": 13})).startswith("ValidationError")
    assert await thread.values() == {"total": "free", "log": ["priced"]}

    if repair == "edit":
        assert await thread.run(edit={"values": {"total": 5}, "as_node": None}) is None
    assert await thread.run({"total": 5} if repair == "input" else None) is None

    assert (await thread.values())["log"][-1] == 5


def fails_once(state):
    paid.append("tried")
    if len(paid) == 1:
        raise ConnectionError


@pytest.mark.parametrize(
    "order",
    [
        {"edit": {"values": {"log": 5}, "as_node": None}},
        {"edit": {"values": {"total": "x"}, "as_node": "totals"}},
        {"edit": {"values": {"total": 1}, "as_node": "nobody"}},
        {"update": {"log": 5}},
        {"input": {"total": "x"}},
    ],
)
async def test_refusal_leaves_a_failed_thread_failed_and_its_run_can_be_retried(order):
    thread = Thread(graph_of(Cart, {"totals": totals, "fails_once": fails_once}))
    assert await thread.run({"total": 1})
    failed, before = thread.last, standing(thread)

    assert await thread.run(**order)

    assert (standing(thread), thread.row.status) == (before, "error")
    assert await thread.error_of(await retry_run(failed.id, "test")) is None
    assert await thread.values() == {"total": 1, "log": [1]}


async def test_refused_edit_leaves_a_finished_thread_at_rest():
    thread = Thread(graph_of(Cart, {"totals": totals}))
    await thread.run({"total": 1})
    before = standing(thread)

    assert await thread.run(edit={"values": {"log": 5}, "as_node": None})

    assert standing(thread) == before


def pays_if_small_or_approved(state):
    if state["amount"] <= 100 or interrupt(f"Pay {state['amount']}?"):
        paid.append(state["amount"])


async def edited_to(amount):
    thread = Thread(graph_of(Payment, {"pay": pays_if_small_or_approved}))
    await thread.run({"amount": 500})
    assert await thread.run(edit={"values": {"amount": amount}, "as_node": None}) is None
    return thread


async def test_edit_runs_no_node():
    thread = await edited_to(5)
    assert (paid, thread.row.status) == ([], "interrupted")

    await thread.run()

    assert (paid, thread.row.status) == ([5], "idle")


async def test_client_can_edit_and_then_resume():
    thread = await edited_to(900)

    assert (await thread.run(resume=True), paid) == (None, [900])


async def test_operator_who_approves_a_question_from_before_an_edit_is_asked_the_new_one():
    thread = await edited_to(9000)

    for asked in ("Pay 500?", "Pay 9000?"):
        (action,) = await open_actions(thread.key)
        assert (action.question.value, paid) == (asked, [])
        await approve(action.id, Operator(1, "ann"))
        await thread.work()

    assert paid == [9000]


def with_spare_node(node, **options):
    edges = [(START, "first"), ("first", END)]
    return graph_of(Payment, {"first": lambda _: None, "spare": node}, edges, **options)


@pytest.mark.parametrize("target", ["spare", Send("spare", {"amount": 1})])
@pytest.mark.parametrize("node", [asks, graph_of(Payment, {"inner": asks})])
async def test_node_that_a_client_goes_to_can_ask(target, node):
    thread = Thread(with_spare_node(node))
    await thread.run({"amount": 1})

    await thread.run(goto=[target])

    snapshot = await thread.reading.current()
    assert (thread.row.status, snapshot.next) == ("interrupted", ("spare",))
    assert [each.value for each in snapshot.interrupts] == ["Sure?"]
    assert (await answer(thread, "yes"), (await thread.values())["log"]) == (None, ["yes"])


async def test_gate_before_a_node_that_a_client_goes_to_can_be_passed():
    thread = Thread(with_spare_node(lambda _: {"log": ["ran"]}, interrupt_before=["spare"]))
    await thread.run({"amount": 1})

    await thread.run(goto=["spare"])
    assert [(each.is_gate, each.nodes) for each in await thread.questions()] == [(True, ["spare"])]
    await thread.run()

    assert (await thread.values())["log"] == ["ran"]


def handled(handler, *siblings):
    def fails(state):
        raise ConnectionError

    builder = StateGraph(Payment).add_node(fails, error_handler=handler).add_edge(START, "fails")
    for node in siblings:
        builder.add_node(node).add_edge(START, node.__name__)
    return builder.compile()


@pytest.mark.parametrize("is_inner", [False, True])
async def test_error_handler_can_ask(is_inner):
    graph = handled(lambda state, error=None: asks(state))
    thread = Thread(graph_of(Payment, {"inner": graph}) if is_inner else graph)

    await thread.run({"amount": 1})

    assert [(each.is_gate, each.value) for each in await thread.questions()] == [(False, "Sure?")]
    assert (await answer(thread, "yes"), (await thread.values())["log"]) == (None, ["yes"])


async def test_node_whose_error_was_handled_is_no_gate_beside_a_question():
    thread = Thread(handled(lambda state, error=None: {"log": ["handled"]}, asks))

    await thread.run({"amount": 1})

    assert [each.nodes for each in await thread.questions()] == [["asks"]]


async def test_subgraph_without_a_checkpointer_runs():
    inner = graph_of(Cart, {"totals": totals}, checkpointer=False)
    thread = Thread(graph_of(Cart, {"inner": inner, "called": lambda cart: inner.invoke(cart)}))

    assert await thread.run({"total": 1}) is None


async def burst(thread, *inputs):
    return [await thread.send(each, strategy="interrupt") for each in inputs]


async def test_messages_that_interrupt_each_other_are_all_kept_in_order():
    thread = Thread(graph_of(Cart, {"totals": totals}))
    await burst(thread, {"total": 1, "log": ["a"]}, {"log": ["b"]}, {"total": 3, "log": ["c"]})

    await thread.work()
    await thread.run({"log": ["d"]})

    assert (await thread.values())["log"] == ["a", "b", "c", 3, "d", 3]
    assert [row.status for row in sorted(thread.stored.rows("consistency_run"))][:3] == [
        *("interrupted", "interrupted", "success")
    ]


@pytest.mark.parametrize(("order", "total"), [({}, 1), ({"update": {"total": 2}}, 2)])
async def test_message_that_a_run_without_input_interrupts_is_kept(order, total):
    thread = Thread(graph_of(Cart, {"totals": totals}))
    await thread.send({"total": 1, "log": ["a"]})

    assert await thread.run(strategy="interrupt", **order) is None

    assert (await thread.values())["log"] == ["a", total]


async def test_interrupted_message_outlasts_a_cancel_of_the_run_that_displaced_it():
    thread = Thread(graph_of(Cart, {"totals": totals}))
    _, second = await burst(thread, {"total": 1, "log": ["a"]}, {"log": ["b"]})
    await cancel_run(second, Stop.ROLLBACK)

    await thread.run({"log": ["c"]})

    assert (await thread.values())["log"] == ["a", "c", 1]


async def test_interrupted_input_that_is_bad_or_scheduled_for_later_is_left_out():
    thread = Thread(graph_of(Cart, {"totals": totals}))
    later = await thread.send({"total": 1, "log": ["tomorrow"]})
    sql("UPDATE consistency_run SET due_at = now() + interval '1 day' WHERE id = %s", later.id)

    await burst(thread, {"total": 1, "log": ["a"]}, {"total": "x", "log": ["b"]}, {"log": ["c"]})
    await thread.work()

    assert (await thread.values())["log"] == ["a", "c", 1]


async def test_edit_of_a_paused_step_does_not_open_the_gate_of_a_node_that_it_makes_due():
    nodes = {"first": lambda _: None, "asks": asks, "pay": lambda _: paid.append("paid")}
    edges = [(START, "first"), ("first", lambda s: ["asks", "pay"] if s["amount"] else ["asks"])]
    thread = Thread(graph_of(Payment, nodes, edges, interrupt_before=["pay"]))
    await thread.run({"amount": 0})

    await thread.run(edit={"values": {"amount": 1}, "as_node": "first"})

    assert [(each.is_gate, each.nodes) for each in await thread.questions()] == [
        (True, ["asks", "pay"])
    ]


async def test_gate_in_a_subgraph_with_its_own_history_can_be_passed():
    async def builds_it(state):
        """So the gate counts as this node's, and its pass is not stored with the subgraph."""
        nodes = {"pay": lambda _: {"log": ["paid"]}}
        inner = graph_of(Payment, nodes, interrupt_before=["pay"], checkpointer=True)
        return await inner.ainvoke(state)

    thread = Thread(graph_of(Payment, {"inner": builds_it}))
    await thread.run({"amount": 1})

    await thread.run()

    assert (thread.row.status, (await thread.values())["log"]) == ("idle", ["paid"])


async def test_answer_by_id_to_a_question_from_before_an_edit_is_asked_the_new_one():
    thread = await edited_to(9000)

    await answer(thread)

    assert ([each.value for each in await thread.questions()], paid) == (["Pay 9000?"], [])


@pytest.mark.parametrize(
    "order", [{"update": {"amuont": 5}}, {"edit": {"values": {"amuont": 5}, "as_node": START}}]
)
async def test_misspelt_field_in_an_edit_or_a_command_is_refused(order):
    thread = Thread(graph_of(Payment, {"asks": asks}))
    await thread.run({"amount": 1})

    with pytest.raises(Invalid, match=r"'amuont'.*amount"):
        await thread.run(**order)


async def test_deferred_node_that_a_client_goes_to_is_not_shown_as_due_too_early():
    builder = StateGraph(Payment).add_node(asks).add_node("last", lambda _: None, defer=True)
    thread = Thread(builder.add_edge(START, "asks").compile())
    await thread.run({"amount": 1})

    await thread.run(goto=["last"])

    assert [each.nodes for each in await thread.questions()] == [["asks"]]


async def test_command_that_meets_a_shut_gate_is_kept_until_the_gate_is_passed():
    graph = with_spare_node(lambda state: {"log": [state["amount"]]}, interrupt_after=["first"])
    thread = Thread(graph)
    await thread.run({"amount": 500})

    await thread.run(goto=["spare"], update={"amount": 5})
    assert [(each.is_gate, each.nodes) for each in await thread.questions()] == [(True, ["spare"])]
    await thread.run()

    assert (await thread.values())["log"] == [5]


async def corrected_by_command():
    thread = Thread(graph_of(Payment, {"asks": asks}))
    await thread.run({"amount": 500})
    await thread.run(update={"amount": 5, "log": ["corrected"]})
    return thread


@pytest.mark.parametrize(("given", "amount"), [({}, 5), ({"amount": 7}, 7)])
async def test_edit_keeps_what_a_command_has_updated(given, amount):
    thread = await corrected_by_command()

    await thread.run(edit={"values": {"log": ["edited"], **given}, "as_node": None})

    assert await thread.values() == {"amount": amount, "log": ["corrected", "edited"]}


async def test_fork_starts_from_the_state_that_the_history_shows():
    thread = await corrected_by_command()
    corrected = (await thread.reading.current()).config["configurable"]["checkpoint_id"]
    await answer(thread)

    await thread.run(fork=corrected, update={"log": ["forked"]})

    assert await thread.values() == {"amount": 5, "log": ["corrected", "forked"]}


async def edit_inside(thread, node):
    tasks = (await thread.reading.current(subgraphs=True)).tasks
    inner = next(task.state for task in tasks if task.name == node)
    order = RunSpec(edit={"values": {"amount": 5}, "as_node": None})
    new = NewRun(thread.name, order, start=Start(inner.config["configurable"]["checkpoint_id"]))
    run = await accept_run(Principal(thread.row.client_id, "test", [Scope.ANSWER]), "thread", new)
    assert await thread.error_of(run) is None


async def test_edit_inside_a_subgraph_leaves_its_question_and_those_beside_it_open():
    nodes = {"inner": graph_of(Payment, {"deep": asks}), "beside": asks}
    thread = Thread(graph_of(Payment, nodes, [(START, "inner"), (START, "beside")]))
    await thread.run({"amount": 500})

    await edit_inside(thread, "inner")

    questions, shown = await thread.questions(), (await thread.reading.current()).interrupts
    assert sorted(each.nodes for each in questions) == [["beside"], ["deep"]]
    assert {each.interrupt_id for each in questions} == {each.id for each in shown}


async def test_subgraph_with_its_own_history_can_be_edited_after_the_graph_around_it():
    inner = graph_of(Payment, {"asks": asks}, checkpointer=True)
    thread = Thread(graph_of(Payment, {"inner": inner}))
    await thread.run({"amount": 500})
    await thread.run(edit={"values": {"log": ["edited"]}, "as_node": None})

    await edit_inside(thread, "inner")

    assert (await thread.reading.current("inner")).values["amount"] == 5


async def test_edit_does_not_pass_off_an_error_handlers_question_as_its_nodes():
    thread = Thread(handled(lambda state, error=None: asks(state)))
    await thread.run({"amount": 1})

    await thread.run(edit={"values": {"amount": 2}, "as_node": START})

    assert [each.is_gate for each in await thread.questions()] == [True]


async def test_gate_before_a_subgraph_that_an_earlier_turn_left_unfinished_is_a_gate_of_its_own():
    nodes = {"pay": lambda _: paid.append("paid")}
    inner = graph_of(Payment, nodes, interrupt_before=["pay"], checkpointer=True)
    thread = Thread(graph_of(Payment, {"inner": inner}, interrupt_before=["inner"]))
    await thread.run({"amount": 1})
    await thread.run()

    await thread.run({"amount": 2})

    for gated in ("inner", "pay"):
        assert ([each.nodes for each in await thread.questions()], paid) == ([[gated]], [])
        await thread.run()
    assert paid == ["paid"]


async def test_gate_after_a_subgraphs_node_does_not_hold_up_its_next_call():
    nodes = {"quote": lambda state: paid.append(state["amount"]), "pay": lambda _: None}
    inner = graph_of(Payment, nodes, interrupt_after=["quote"], checkpointer=True)
    thread = Thread(graph_of(Payment, {"inner": inner}))
    await thread.run({"amount": 1})

    await thread.run({"amount": 2})

    assert paid == [1, 2]


async def test_handled_error_leaves_no_address_for_a_later_question_to_be_mistaken_by():
    class Declined(Exception):
        pass

    raised = weakref.WeakSet()

    async def fails(state):
        raised.add(error := Declined())
        raise error

    async def later(state):
        gc.collect()
        return {"log": [len(raised)]}

    builder = StateGraph(Payment).add_edge(START, "fails").add_node(later)
    builder.add_node(fails, error_handler=lambda state, error=None: Command(goto="later"))
    thread = Thread(builder.compile())

    await thread.run({"amount": 1})

    assert (await thread.values())["log"] == [1]


async def test_error_handler_can_ask_for_a_send_that_has_replaced_a_finished_one():
    def fails(state):
        raise ConnectionError

    builder = StateGraph(Payment).add_node(asks).add_node("done", lambda _: {"log": ["done"]})
    builder.add_node(fails, error_handler=lambda state, error=None: interrupt("Again?"))
    builder.add_conditional_edges(START, lambda state: [Send("done", state), "asks"])
    # The order of the two tasks' random ids must not matter.
    for _ in range(6):
        thread = Thread(builder.compile())
        await thread.run({"amount": 1})

        await thread.run(goto=[Send("fails", {"amount": 1})])

        assert {each.value for each in await thread.questions()} == {"Again?", "Sure?"}
