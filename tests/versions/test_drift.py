"""A deploy with no migration: harmless changes pass, and the others refuse the run."""

import operator
import sys
from dataclasses import dataclass, field
from typing import Annotated, NotRequired

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import START
from langgraph.types import interrupt

from consistency import AskAgain, ConvertField, MoveClass, versioned
from consistency.base.errors import Conflict
from consistency.operations.runs.retry import retry_run
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

FIELDS = {"amount": int, "paid": int, "unused": str}


def review(_):
    interrupt("Pay?")
    return {"paid": 1}


def review_with_earlier_question(_):
    interrupt("Delete the account?")
    interrupt("Pay?")
    return {"paid": 1}


def review_with_later_question(_):
    interrupt("Pay?")
    interrupt("Send a receipt?")
    return {"paid": 1}


def nothing(_):
    return None


def payment(fields=FIELDS, **nodes):
    return graph_of(state(**fields), nodes or {"review": review})


async def paused(graph=None, **input):
    thread = Thread(graph or payment())
    assert await thread.run(input or {"amount": 500}) is None
    return thread


@pytest.mark.parametrize(
    "graph",
    [
        payment(review=review, later=nothing),
        payment(FIELDS | {"note": NotRequired[str]}),
        payment(FIELDS | {"note": str | None}),
        payment(FIELDS | {"log": Annotated[list, operator.add]}),
        payment(FIELDS | {"amount": float}),
        payment(FIELDS | {"amount": int | str, "unused": int}),
        payment({"amount": int, "paid": int}),
        payment(review=review_with_later_question),
    ],
)
async def test_harmless_change_passes(graph):
    thread = await paused()
    thread.deploy(graph)
    assert await thread.run(resume=True) is None
    assert (await thread.values())["amount"] == 500


REWIRED = graph_of(
    state(**FIELDS),
    {"review": review, "a": nothing, "b": nothing},
    [(START, "a"), (START, "b"), (["a", "b"], "review")],
)


@pytest.mark.parametrize(
    ("graph", "line"),
    [
        (payment({"cents": int, "paid": int}), 'RenameField("amount", "cents")'),
        (payment({"paid": int}), 'RemoveField("amount")'),
        (payment(FIELDS | {"amount": str}), 'ConvertField("amount"'),
        (payment(FIELDS | {"currency": str}), "NotRequired[str]"),
        (payment(confirm=review), 'RenameNode("review", "confirm")'),
        (
            payment({"cents": int, "paid": int}, confirm=review),
            "to drop it. It waits at node 'review', which is gone. "
            'Add RenameNode("review", "confirm") to that list.',
        ),
        (REWIRED, "migrations={1: []}"),
        (payment(review=review_with_earlier_question), 'AskAgain("review")'),
    ],
)
async def test_harmful_change_refuses_the_run_until_the_code_fits_again(graph, line):
    thread = await paused()
    stored, (question,) = thread.stored.stored_bytes(), await thread.questions()
    thread.deploy(graph)

    for sent in ({"resume": True}, {"input": {"paid": 0}, "strategy": "interrupt"}):
        error = await thread.run(**sent)
        assert error.startswith("SchemaDrift") and line in error
        assert thread.stored.stored_bytes() == stored
        assert await thread.questions() == [question]
    assert (thread.row.status, thread.count("quarantine")) == ("interrupted", 1)
    snapshot = await thread.reading.current()
    assert (snapshot.values["amount"], snapshot.next) == (500, ("review",))
    assert [each.id for task in snapshot.tasks for each in task.interrupts] == [
        question.interrupt_id
    ]

    thread.deploy(payment())
    assert await thread.run(resume={question.interrupt_id: True}) is None
    assert await thread.values() == {"amount": 500, "paid": 1}
    assert thread.count("quarantine") == 0


def extend(held, writes):
    return [*held, *(item for write in writes for item in write)]


def replace_with(held, write):
    return write


@pytest.mark.parametrize(
    ("before", "after", "source", "message"),
    [
        (operator.add, Annotated[list, replace_with], START, "reducer has changed"),
        (DeltaChannel(extend), list, "note", "stored as a series of writes"),
    ],
)
async def test_changed_reducer_refuses_writes_that_it_would_misread(before, after, source, message):
    def build(kind):
        nodes = {"note": lambda _: {"log": ["noted"]}, "review": review}
        return graph_of(state(**FIELDS, log=kind), nodes, [(START, "note"), (source, "review")])

    thread = await paused(build(Annotated[list, before]), log=["asked"])
    thread.deploy(build(after))
    assert message in await thread.run(resume=True)

    thread.deploy(build(Annotated[list, before]))
    assert await thread.run(resume=True) is None
    assert (await thread.values())["log"] == ["asked", "noted"]


async def test_refused_answer_is_given_again_rather_than_retried():
    thread = await paused()
    thread.deploy(payment(confirm=review))
    assert await thread.run(resume=True)
    with pytest.raises(Conflict, match="open again"):
        await retry_run(thread.last.id, by="test")


async def test_new_required_field_may_come_with_the_input():
    thread = await paused(payment(done=nothing))
    thread.deploy(payment(FIELDS | {"currency": str}, done=nothing))
    assert "'currency' is new and required" in await thread.run({"amount": 1})
    assert await thread.run({"currency": "EUR"}) is None


async def test_queued_input_is_not_dropped_by_a_deploy():
    thread = Thread(payment(done=nothing))
    run = await thread.send({"amount": 500})
    thread.deploy(payment({"cents": int}, done=nothing))
    assert "its input has 'amount'" in await thread.error_of(run)


async def test_ask_again_keeps_an_answer_from_an_inserted_question():
    thread = await paused()
    graph = payment(review=review_with_earlier_question)
    thread.deploy(versioned(graph, {1: AskAgain("review")}))
    assert await thread.run(resume=True) is None
    assert [each.value for each in await thread.questions()] == ["Delete the account?"]


@dataclass
class Card:
    number: str
    uses: int = field(init=False, default=0)


@dataclass
class PaymentCard:
    number: str
    uses: int = field(init=False, default=0)


async def paused_with_card():
    card = Card("42")
    card.uses = 3
    nodes = {"fill": lambda _: {"card": card}, "review": review}
    return await paused(payment(FIELDS | {"card": Card}, **nodes))


async def test_moved_class_is_refused_until_a_migration_names_it(monkeypatch):
    thread = await paused_with_card()
    monkeypatch.delattr(sys.modules[__name__], "Card")
    monkeypatch.setattr("consistency.base.values.names._moves", {})
    graph = payment(FIELDS | {"card": PaymentCard}, fill=nothing, review=review)
    thread.deploy(graph)
    assert f'MoveClass("{__name__}.Card"' in await thread.run(resume=True)
    assert (await thread.values())["card"] == {"number": "42", "uses": 3}

    thread.deploy(versioned(graph, {1: MoveClass(f"{__name__}.Card", PaymentCard)}))
    assert await thread.run(resume=True) is None
    card = (await thread.values())["card"]
    assert (type(card), card.number, card.uses) == (PaymentCard, "42", 3)


async def test_instance_of_a_class_that_is_gone_can_be_converted(monkeypatch):
    thread = await paused_with_card()
    monkeypatch.delattr(sys.modules[__name__], "Card")
    graph = payment(FIELDS | {"card": str}, fill=nothing, review=review)
    thread.deploy(versioned(graph, {1: ConvertField("card", lambda card: card.number)}))
    assert await thread.run(resume=True) is None
    assert (await thread.values())["card"] == "42"
