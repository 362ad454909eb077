"""Rules and approvals hold through a deploy, and through a change of the rules."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import connection, transaction
from langgraph.graph import END, START
from langgraph.types import interrupt
from pydantic import create_model

from consistency import (
    NotPerformed,
    Policy,
    RenameField,
    RenameNode,
    idempotent_node,
    request_approval,
    versioned,
)
from consistency.approvals.actions import open_actions
from consistency.base.errors import Forbidden, Invalid
from consistency.models import Rule
from consistency.operations.deadlines import review_due_actions
from consistency.operations.decide import Operator, approve, respond
from consistency.records.graph_schemas import GraphSchema
from consistency.versions.describe import describe
from consistency.versions.diff import differences
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_migrating import LIST, one_node, paused
from tests.versions.test_styles import approved

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def admin():
    """Calls a function on a thread, and so a connection, of its own."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result()
        pool.submit(lambda: connection.close()).result()


async def test_rule_that_names_a_node_follows_its_renames(admin):
    thread = await paused(one_node("amount"))
    admin(Rule(name="rule", graph_id=thread.name, action="review").save)

    thread.deploy(versioned(one_node("amount", "check"), {1: RenameNode("review", "check")}))
    await approved(thread)
    assert await thread.run({"amount": 6}) is None
    with pytest.raises(Forbidden):
        await thread.send(resume="yes")

    # The first migration has been trimmed.
    thread.deploy(versioned(one_node("amount", "confirm"), {2: RenameNode("check", "confirm")}))
    await approved(thread)
    assert await thread.run({"amount": 7}) is None
    with pytest.raises(Forbidden):
        await thread.send(resume="yes")


async def test_action_opened_while_a_rule_is_being_saved_gets_its_deadline(admin):
    thread, saving = Thread(one_node("amount")), transaction.atomic()
    admin(saving.__enter__)
    admin(Rule(name="rule", graph_id=thread.name, expires_in=timedelta(hours=1)).save)
    await thread.run({"amount": 5})
    admin(lambda: saving.__exit__(None, None, None))

    deadline = "SELECT expires_at FROM consistency_pendingaction WHERE thread_id = %s"
    async with asyncio.timeout(20):
        while not sql(deadline, thread.key)[0].expires_at:
            await review_due_actions()
    assert (await open_actions(thread.key))[0].approvals_needed == 1


async def test_action_whose_review_fails_holds_up_no_other_in_its_batch(admin, caplog):
    broken = await paused(one_node("amount"))
    sound = Thread(broken.graph, broken.name)
    await sound.run({"amount": 5})
    admin(Rule(name="rule", graph_id=broken.name, expires_in=timedelta(hours=1)).save)
    change = "UPDATE consistency_pendingaction SET {} WHERE thread_id = %s"
    (question,) = await broken.questions()
    # It has no node to be named after, and is first in the batch.
    first = change.format("question = %s, review_at = '2000-01-01'")
    sql(first, replace(question, nodes=[]).dump(), broken.key)
    try:
        await review_due_actions()
    finally:
        sql(change.format("question = %s"), question.dump(), broken.key)

    assert "raised IndexError" in caplog.text
    needed = [(await open_actions(each.key))[0].approvals_needed for each in (broken, sound)]
    assert needed == [0, 1]


def payout(field, review, pay, paid, *, loops=False):
    def ask(state):
        args = {"reference": state.reference, "total": getattr(state, field)}
        request_approval("pay", args, policy=Policy(approvals=2))

    @idempotent_node(key_fields=["reference"], ttl=3600, approval="pay")
    def send(state):
        if paid is None:
            raise NotPerformed
        paid.append(getattr(state, field))

    fields = {field: (Decimal, ...), "reference": (str, ...), "skips": (bool, False)}
    edges = [(START, lambda state: pay if state.skips else review), (review, pay)]
    edges += [(pay, "rest"), ("rest", pay)] if loops else [(pay, END)]
    nodes = {review: ask, pay: send} | ({"rest": lambda _: interrupt("") and None} if loops else {})
    return graph_of(create_model("Payout", **fields), nodes, edges)


RENAMES = [RenameField("amount", "sum"), RenameNode("review", "check"), RenameNode("pay", "wire")]


async def approved_by(thread, *numbers):
    (action,) = await open_actions(thread.key)
    for number in numbers:
        await approve(action.id, Operator(number, f"operator {number}"), revision=action.revision)
    await thread.work()


async def test_approvals_from_before_and_after_a_migration_add_up():
    paid = []
    thread = Thread(payout("amount", "review", "pay", paid))
    await thread.run({"amount": "5.10", "reference": "a"})
    await approved_by(thread, 1)

    thread.deploy(versioned(payout("sum", "check", "wire", paid), {1: RENAMES}))
    await approved_by(thread, 2)

    assert (paid, await thread.questions()) == ([Decimal("5.10")], [])


async def test_used_approval_is_not_fresh_again_for_a_renamed_node():
    paid = []
    thread = Thread(payout("amount", "review", "pay", paid, loops=True))
    await thread.run({"amount": 5, "reference": "a"})
    await approved_by(thread, 1, 2)
    long_ago = "finished_at = '2000-01-01', expires_at = '2000-01-01'"
    sql(f"UPDATE consistency_effect SET {long_ago} WHERE thread_id = %s", thread.key)

    thread.deploy(versioned(payout("sum", "check", "wire", paid, loops=True), {1: RENAMES}))
    error = await thread.run(resume={(await thread.questions())[0].interrupt_id: True})

    assert paid == [5]
    assert "already been used" in error


async def test_payment_that_was_refused_is_retried_on_its_approval_after_a_rename():
    thread, paid = Thread(payout("amount", "review", "pay", None)), []
    await thread.run({"amount": 5, "reference": "a"})
    await approved_by(thread, 1, 2)
    (thread.last,) = sql(
        "SELECT id FROM consistency_run WHERE thread_id = %s AND status = 'error'", thread.key
    )

    thread.deploy(versioned(payout("sum", "check", "wire", paid), {1: RENAMES}))

    assert (await thread.retry(), paid) == (None, [5])


def inbox_request(allows):
    return [{"action_request": {"action": "send", "args": {}}, "config": {"allow_respond": allows}}]


def middleware_request(allows):
    review = {"action_name": "send", "allowed_decisions": ["approve", *["respond"] * allows]}
    return {"action_requests": [{"name": "send", "args": {}}], "review_configs": [review]}


@pytest.mark.parametrize(
    ("asks", "answer"),
    [
        (inbox_request, [{"type": "response", "args": "Later."}]),
        (middleware_request, {"decisions": [{"type": "respond", "message": "Later."}]}),
    ],
)
async def test_operator_replies_in_words_only_where_the_question_allows_it(asks, answer):
    async def replied(allows):
        nodes = {"ask": lambda _: {"got": [interrupt(asks(allows))]}}
        thread = await paused(graph_of(state(amount=int, got=LIST), nodes))
        await respond((await open_actions(thread.key))[0].id, Operator(1, "ada"), "Later.")
        await thread.work()
        return (await thread.values())["got"]

    assert await replied(True) == [answer]
    with pytest.raises(Invalid, match="no reply"):
        await replied(False)


def test_check_does_not_call_a_reworded_question_risky():
    graphs = [graph_of(state(amount=int), {"review": ask}) for ask in (asks_to_pay, asks_to_send)]
    old, new = (GraphSchema.of("graph", describe(graph)) for graph in graphs)

    assert [each.verdict for each in differences(graphs[1], old, new)] == ["harmless"]


def asks_to_pay(_):
    interrupt("Pay?")


def asks_to_send(_):
    interrupt("Send the money?")
