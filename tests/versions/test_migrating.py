"""Each place where a paused thread keeps old names and units."""

import operator
from typing import Annotated

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import START
from langgraph.types import Send, interrupt

from consistency import AddField, ConvertField, RemoveField, RenameField, RenameNode, versioned
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

LIST = Annotated[list, operator.add]
TO_CENTS = [RenameField("amount", "cents"), ConvertField("cents", lambda amount: amount * 100)]


def to_cents(old):
    return {k: v for k, v in old.items() if k != "amount"} | {"cents": old["amount"] * 100}


def paying(field):
    return lambda state: {"paid": [(interrupt("Pay?"), state[field])]}


def one_node(field, node="review", **options):
    return graph_of(state(**{field: int}, paid=LIST), {node: paying(field)}, **options)


async def paused(graph, **order):
    thread = Thread(graph)
    assert await thread.run({"amount": 5}, **order) is None
    return thread


@pytest.mark.parametrize("change", [TO_CENTS, [to_cents]])
async def test_paused_payment_is_read_and_paid_in_the_new_shape(change):
    thread = await paused(one_node("amount"))
    (question,) = await thread.questions()
    migrations = {1: change, 2: RenameNode("review", "confirm")}
    thread.deploy(versioned(one_node("cents", "confirm"), migrations))

    snapshot = await thread.reading.current()
    assert (snapshot.values, snapshot.next) == ({"cents": 500, "paid": []}, ("confirm",))
    assert snapshot.interrupts[0].id == question.interrupt_id
    assert thread.count("statemigration") == 0

    assert await thread.run(resume={question.interrupt_id: "yes"}) is None
    assert await thread.values() == {"cents": 500, "paid": [("yes", 500)]}
    assert thread.count("statemigration") == 1
    history = await thread.reading.history("", None, 10, None, None)
    assert [each.values.get("cents") for each in history] == [500, 500, None]


def siblings(field, left, right, unit):
    nodes = {
        "price": lambda _: {field: 7 * unit, "paid": ["priced"]},
        left: paying(field),
        right: paying(field),
        "total": lambda state: {"paid": [state[field]]},
    }
    starts = [(START, name) for name in ("price", left, right)]
    return graph_of(
        state(**{field: int}, paid=LIST), nodes, [*starts, (["price", left, right], "total")]
    )


@pytest.mark.parametrize("change", [TO_CENTS, [to_cents]])
async def test_finished_sibling_and_held_ids_survive_a_partial_resume(change):
    thread = await paused(siblings("amount", "a", "b", 1))
    first, second = (each.interrupt_id for each in await thread.questions())
    renames = [RenameNode("a", "a2"), RenameNode("b", "b2")]
    thread.deploy(versioned(siblings("cents", "a2", "b2", 1000), {1: change + renames}))

    assert await thread.run(resume={first: 1}) is None
    assert [each.interrupt_id for each in await thread.questions()] == [second]
    assert thread.count("pendingaction") == 2
    assert await thread.run(resume={second: 2}) is None
    assert (await thread.values())["paid"] == [(1, 500), (2, 500), "priced", 700]


def fan_out(field, node):
    def send(state):
        return [Send(node, {field: state[field] * n}) for n in (1, 2)]

    return graph_of(state(**{field: int}, paid=LIST), {node: paying(field)}, [(START, send)])


def nested(field, node, called=False):
    inner = graph_of(
        state(**{field: int}, paid=LIST), {"first": lambda _: None, node: paying(field)}
    )
    middle = graph_of(state(**{field: int}, paid=LIST), {"middle": inner})
    outer = (lambda state: middle.invoke(state)) if called else middle
    return graph_of(state(**{field: int}, paid=LIST), {f"{node}_outer": outer})


def called(field, node):
    return nested(field, node, called=True)


@pytest.mark.parametrize("change", [TO_CENTS, [to_cents]])
@pytest.mark.parametrize(
    ("build", "paid"), [(fan_out, [500, 1000]), (nested, [500]), (called, [500])]
)
async def test_send_arguments_and_subgraphs(build, paid, change):
    thread = await paused(build("amount", "review"))
    answers = {each.interrupt_id: True for each in await thread.questions()}
    renames = [RenameNode("review", "confirm"), RenameNode("review_outer", "confirm_outer")]
    thread.deploy(versioned(build("cents", "confirm"), {1: change + renames}))
    snapshot = await thread.reading.current(subgraphs=True)
    assert {each.id for each in snapshot.interrupts} == set(answers)
    if build is not fan_out:
        assert snapshot.tasks[0].state.tasks[0].state.values["cents"] == 500
    assert await thread.run(resume=answers) is None
    assert (await thread.values())["paid"] == [(True, each) for each in paid]


async def test_subgraph_with_its_own_versions():
    def outer(inner):
        return graph_of(
            state(amount=int, paid=LIST), {"pay": lambda s: {"paid": inner.invoke(s)["paid"]}}
        )

    thread = await paused(outer(one_node("amount")))
    thread.deploy(outer(one_node("cents")))
    assert "In subgraph 'pay': Field 'amount'" in await thread.run(resume=True)
    thread.deploy(outer(versioned(one_node("cents"), {1: TO_CENTS})))
    assert await thread.run(resume=True) is None
    assert await thread.values() == {"amount": 5, "paid": [(True, 500)]}


def extend(held, writes):
    return [*held, *(item for write in writes for item in write)]


@pytest.mark.parametrize("kind", [LIST, Annotated[list, DeltaChannel(extend)]])
async def test_reducer_and_delta_channels(kind):
    def build(field, unit):
        nodes = {name: lambda _: {field: [unit]} for name in "ab"} | {
            "ask": lambda _: interrupt("?") and None
        }
        nodes["end"] = lambda _: {field: [2 * unit]}
        edges = [(START, "a"), ("a", "b"), ("a", "ask"), ("ask", "end")]
        return graph_of(state(amount=int, **{field: kind}), nodes, edges)

    thread = await paused(build("items", 1))
    change = [
        RenameField("items", "cents"),
        ConvertField("cents", lambda xs: [x * 100 for x in xs]),
    ]
    thread.deploy(versioned(build("cents", 100), {1: change}))
    assert (await thread.values())["cents"] == [100, 100]
    assert await thread.run(resume=True) is None
    assert (await thread.values())["cents"] == [100, 100, 200]
    assert await thread.run({"amount": 1}) is None
    assert (await thread.values())["cents"] == [100, 100, 200, 100, 100]


@pytest.mark.parametrize("change", [TO_CENTS, [to_cents]])
@pytest.mark.parametrize("is_new_thread", [False, True])
async def test_queued_input_and_an_answer_on_its_way(change, is_new_thread):
    thread = Thread(one_node("amount")) if is_new_thread else await paused(one_node("amount"))
    queued = await thread.send({"amount": 9}) if is_new_thread else None
    if not is_new_thread:
        await thread.send(resume="early")
        queued = await thread.send({"amount": 9})
    thread.deploy(
        versioned(one_node("cents", "confirm"), {1: [*change, RenameNode("review", "confirm")]})
    )
    assert await thread.error_of(queued) is None
    assert await thread.run(resume="late") is None
    assert (await thread.values())["paid"] == [("early", 500), ("late", 900)][is_new_thread:]


@pytest.mark.parametrize("is_clients", [False, True])
async def test_gate_stays_shut_and_then_opens_under_its_new_name(is_clients):
    def build(field, node):
        nodes = {node: lambda state: {"paid": [state[field]]}, f"{node}2": lambda _: {"paid": [0]}}
        gates = {} if is_clients else {"interrupt_before": list(nodes)}
        return graph_of(state(**{field: int}, paid=LIST), nodes, **gates)

    gates = {"interrupt_before": ["pay", "pay2"]} if is_clients else {}
    thread = await paused(build("amount", "pay"), **gates)
    await thread.send(**gates)
    renames = [RenameNode("pay", "charge"), RenameNode("pay2", "charge2")]
    thread.deploy(versioned(build("cents", "charge"), {1: TO_CENTS + renames}))
    await thread.work()
    assert (await thread.values())["paid"] == [500]
    assert [each.nodes for each in await thread.questions()] == [["charge2"]]


async def test_schema_version_is_kept_in_step():
    def build():
        return graph_of(state(amount=int, budget=float, schema_version=int), {"a": lambda _: None})

    thread = await paused(graph_of(state(amount=int), {"a": lambda _: None}))
    graph = versioned(build(), {1: lambda old: {**old, "budget": 0.0}, 2: []})
    thread.deploy(graph)
    assert await thread.run(edit={"values": {"amount": 6}, "as_node": "a"}) is None
    assert await thread.values() == {"amount": 6, "budget": 0.0, "schema_version": 3}
    assert (await (await paused(graph)).values())["schema_version"] == 3


@pytest.mark.parametrize(
    ("migrations", "message"),
    [
        (
            {1: lambda old: old["nope"]},
            "version 1 to 2 failed in the function <lambda>: it raised KeyError for 'nope'",
        ),
        ({1: lambda old: None}, "returned NoneType"),
        ({1: [RenameField("amount", "cents"), ConvertField("cents", str)]}, "does not fit int"),
        ({1: AddField("cents", 0)}, "'amount' holds a value"),
        ({1: RemoveField("amount")}, "'cents' is new and required"),
        ({1: lambda old: to_cents(old) | {"paid": old["paid"][:0]}}, "cannot be applied safely"),
        (
            {1: [*TO_CENTS, ConvertField("paid", lambda paid: [len(paid)])]},
            "converting it by itself",
        ),
        ({2: TO_CENTS}, "StateTooOld: The state is at version 1"),
    ],
)
async def test_thread_that_cannot_be_migrated_is_quarantined_untouched(migrations, message):
    thread = Thread(siblings("amount", "a", "b", 1))
    await thread.run({"amount": 5, "paid": ["before"]})
    stored, answers = (
        thread.stored.stored_bytes(),
        {q.interrupt_id: 1 for q in await thread.questions()},
    )
    thread.deploy(versioned(siblings("cents", "a", "b", 100), migrations))
    assert message in await thread.run(resume=answers)
    assert (thread.stored.stored_bytes(), thread.count("quarantine")) == (stored, 1)
    assert (await thread.values())["amount"] == 5

    thread.deploy(versioned(siblings("cents", "a", "b", 100), {1: TO_CENTS}))
    assert await thread.run(resume=answers) is None
    assert ((await thread.values())["cents"], thread.count("quarantine")) == (700, 0)


async def test_newer_state_is_refused_when_no_worker_knows_it():
    thread = Thread(versioned(one_node("amount"), {1: []}))
    await thread.run({"amount": 5})
    thread.deploy(one_node("amount"))
    assert "StateTooNew: The state is at version 2" in await thread.run(resume=True)


@pytest.mark.parametrize(
    ("migrations", "version", "message"),
    [
        ({1: [], 3: []}, None, "no migration from version 2 to 3"),
        ({1: []}, 3, "no migration from version 2 to 3"),
        ({2: []}, 2, "leads past"),
        ({"1": []}, None, "whole number"),
        ({1: [AddField]}, None, "Expected an operation"),
    ],
)
def test_broken_chain_fails_when_the_graph_is_loaded(migrations, version, message):
    with pytest.raises((ValueError, TypeError), match=message):
        versioned(one_node("amount"), migrations, version=version)
