"""Each place where a quarantined thread may hold the bad value, and each race with its repair."""

import dataclasses
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from langgraph.channels import DeltaChannel
from langgraph.types import interrupt
from pydantic import BaseModel

from consistency import ConvertField, RenameField, versioned
from consistency.base import payloads
from consistency.base.errors import Conflict, Invalid, Stale
from consistency.base.values.jsonform import to_plain
from consistency.operations.threads.erasing import erase_thread
from consistency.versions.correcting import correct, examine
from consistency.versions.operations import MISSING
from consistency.versions.undo import Selection, undo
from portal.admin.versions.retyping import as_declared, retyped
from portal.masking import Mask
from tests.support.holds import sql, take
from tests.versions.deploys import graph_of, state
from tests.versions.test_backfill import Fleet, rows_of
from tests.versions.test_migrating import LIST, fan_out, nested, one_node, siblings

pytestmark = pytest.mark.usefixtures("database")

DETAILS = """
SELECT data FROM consistency_auditdetail JOIN consistency_auditentry AS entry ON entry.id = entry_id
WHERE event = 'state.corrected' AND actor = %s
"""


def cents_unless(*bad):
    def convert(amount):
        assert amount not in bad
        return amount * 100

    return {1: [RenameField("amount", "cents"), ConvertField("cents", convert)]}


async def quarantined(old, new, amount=5):
    fleet = await Fleet().fill([amount], old)
    fleet.deploy(new)
    assert await fleet.backfill() == ("finished", 0, 0, 1)
    return fleet


async def replace_all(thread, replacements, seen=None):
    """Wherever it holds a value that equals a key."""
    seen = seen or await examine(thread.deployment, thread.key)
    changes = {
        number: new
        for number, held in enumerate(seen.values)
        for old, new in replacements
        if held.value == old
    }
    await correct(thread.deployment, seen, changes, by=thread.name, reason="Mistyped")


async def answer_all(thread):
    assert await thread.run(resume={q.interrupt_id: 1 for q in await thread.questions()}) is None
    return [each[1] for each in (await thread.values())["paid"] if isinstance(each, tuple)]


async def asked(thread):
    return [each.value for each in await thread.questions()]


@pytest.fixture(autouse=True)
def addressed_questions(monkeypatch):
    """As in a worker, which installs this before it imports a graph."""
    monkeypatch.setattr("tests.versions.test_migrating.interrupt", interrupt)


@pytest.mark.parametrize(
    ("build", "bad", "replacements", "paid"),
    [
        (lambda field: one_node(field), 5, [(5, 6)], [600]),
        (lambda field: nested(field, "review"), 5, [(5, 6)], [600]),
        (lambda field: fan_out(field, "pay"), 10, [({"amount": 10}, {"amount": 9})], [500, 900]),
        (lambda field: siblings(field, "a", "b", 1), 7, [(7, 8)], [500, 500]),
    ],
    ids=["root", "subgraph", "send", "pending write"],
)
async def test_value_is_corrected_in_its_stored_shape(build, bad, replacements, paid):
    thread = (
        await quarantined(build("amount"), versioned(build("cents"), cents_unless(bad)))
    ).first

    await replace_all(thread, replacements)

    assert (thread.count("quarantine"), thread.count("statemigration")) == (0, 1)
    assert await answer_all(thread) == paid
    assert (await thread.values())["cents"] == {5: 600, 10: 500, 7: 800}[bad]


def extend(held, writes):
    return [*held, *(item for write in writes for item in write)]


async def test_delta_channel_is_corrected_as_its_total():
    def build(field):
        schema = state(amount=int, paid=LIST, **{field: Annotated[list, DeltaChannel(extend)]})
        ask = {"ask": lambda _: interrupt("Go?") and {field: [4]}}
        return graph_of(
            schema, {"one": lambda _: {field: [2]}, "bad": lambda _: {field: [0]}} | ask
        )

    steps = {
        1: [RenameField("log", "shares"), ConvertField("shares", lambda ns: [6 // n for n in ns])]
    }
    thread = (await quarantined(build("log"), versioned(build("shares"), steps))).first

    await replace_all(thread, [([2, 0], [2, 3])])

    await answer_all(thread)
    assert (await thread.values())["shares"] == [3, 2, 4]


async def test_value_can_be_added_and_removed():
    def build(*fields):
        return graph_of(state(**dict.fromkeys(fields, int)), {"ask": lambda _: interrupt("Go?")})

    def needs_rate(old):
        return old | {"rate": old["rate"] + 1}

    fleet = await quarantined(build("amount", "rate"), versioned(build("rate"), {1: needs_rate}))

    await replace_all(fleet.first, [(5, MISSING), (MISSING, 1)])

    assert await fleet.first.values() == {"rate": 2}


async def test_answer_to_the_question_from_before_does_not_pay_the_corrected_amount():
    def build(field):
        def pay(state):
            return {"paid": [(interrupt({"pay": state[field]}), state[field])]}

        return graph_of(state(**{field: int}, paid=LIST), {"pay": pay})

    steps = {1: RenameField("amount", "cents"), 2: ConvertField("cents", lambda n: 30 // (n - 5))}
    thread = (await quarantined(build("amount"), versioned(build("cents"), steps))).first

    await replace_all(thread, [(5, 6)])

    assert await answer_all(thread) == []
    assert await asked(thread) == [{"pay": 30}]
    assert await answer_all(thread) == [30]


@pytest.mark.parametrize("has_failed", [False, True])
async def test_node_forgets_the_answers_that_it_had(has_failed):
    def build(field):
        def pay(state):
            interrupt({"pay": state[field]})
            assert not (has_failed and field == "amount")
            return {"paid": [(interrupt("Sure?"), state[field])]}

        return graph_of(state(**{field: int}, paid=LIST), {"pay": pay})

    fleet = await Fleet().fill([5], build("amount"))
    thread = fleet.first
    assert bool(await thread.run(resume="yes")) == has_failed
    fleet.deploy(versioned(build("cents"), cents_unless(5)))
    await fleet.backfill()

    await replace_all(thread, [(5, 6)])

    assert await (thread.retry() if has_failed else thread.run(resume="yes")) is None
    assert await asked(thread) == [{"pay": 600}]
    assert [await answer_all(thread), await answer_all(thread)] == [[], [600]]


async def test_correction_can_follow_a_refused_answer_and_outlasts_an_undo():
    fleet = await Fleet().fill([5], one_node("amount"))
    fleet.deploy(versioned(one_node("cents"), cents_unless(5)))
    assert "MigrationFailed" in await fleet.first.run(resume="yes")

    await replace_all(fleet.first, [(5, 6)])

    assert (await undo(Selection(fleet.name, above_version=1), "test")).restored == 1
    fleet.deploy(one_node("amount"))
    assert await answer_all(fleet.first) == [6]


async def test_gate_shows_the_corrected_action():
    def build(kind):
        schema = state(amount=int, pending_action=kind)
        nodes = {"plan": lambda _: {"pending_action": {"pay": 0}}, "pay": lambda _: None}
        return graph_of(schema, nodes, interrupt_before=["pay"])

    thread = (await quarantined(build(dict), build(dict[str, bool] | None))).first

    await replace_all(thread, [({"pay": 0}, {"pay": True})])

    (question,) = await thread.questions()
    assert question.value["pay"] is True


async def test_correction_that_a_run_or_other_change_overtakes_changes_nothing():
    fleet = await quarantined(one_node("amount"), versioned(one_node("cents"), cents_unless(5, 6)))
    thread, before = fleet.first, rows_of(fleet.first)
    seen = await examine(thread.deployment, thread.key)

    with pytest.raises(Invalid, match="still would not fit"):
        await replace_all(thread, [(5, 6)])
    take(thread.key)
    with pytest.raises(Conflict, match="A run is using"):
        await replace_all(thread, [(5, 7)])
    sql("UPDATE consistency_thread SET fence = NULL WHERE id = %s", thread.key)
    assert (rows_of(thread), thread.count("quarantine")) == (before, 1)

    # The code is mended, and a backfill migrates the thread while the form is open.
    fleet.deploy(versioned(one_node("cents"), cents_unless()))
    await fleet.backfill()
    with pytest.raises(Stale):
        await replace_all(thread, [(5, 7)], seen)
    assert (await examine(thread.deployment, thread.key)).fingerprint != seen.fingerprint
    assert (await thread.values())["cents"] == 500


async def test_audit_log_has_both_values_until_the_thread_is_erased():
    fleet = await quarantined(one_node("amount"), versioned(one_node("cents"), cents_unless(5)))
    await replace_all(fleet.first, [(5, 6)])

    (row,) = sql(DETAILS, fleet.name)
    assert b'"before":{"amount":5},"after":{"amount":6}' in payloads.load(row.data)
    await erase_thread(fleet.first.key, "test")
    assert sql(DETAILS, fleet.name) == []


@dataclasses.dataclass(frozen=True)
class Line:
    price: Decimal
    token: str


class Basket(BaseModel):
    due: date
    lines: list[Line]


def test_edited_json_keeps_the_stored_classes_and_the_secrets_that_it_did_not_show():
    old = Basket(due=date(2030, 1, 1), lines=[Line(Decimal(n), f"secret {n}") for n in (1, 2, 3)])
    shown = Mask(["token"]).hide(old)
    first, _, third = shown["lines"]

    assert retyped(old, shown, shown | {"lines": [third]}).lines == old.lines[2:]
    typed = {"due": "2030-02-02", "lines": [first | {"price": "1.50"}, *shown["lines"][1:]]}
    assert retyped(old, shown, typed) == Basket(
        due=date(2030, 2, 2), lines=[Line(Decimal("1.50"), "secret 1"), *old.lines[1:]]
    )
    with pytest.raises(ValueError, match="date"):
        retyped(old, to_plain(old), to_plain(old) | {"due": "soon"})
    optional = {"type": "union", "args": [{"type": "None"}, {"type": "decimal.Decimal"}]}
    assert as_declared("1.50", optional, {}) == Decimal("1.50")
