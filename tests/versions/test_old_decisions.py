"""No decision carries arguments of the old shape into new code, and one that was never used is
named by the action that comes in its place."""

import pytest
from langgraph.graph import END, START
from langgraph.types import Command, interrupt
from pydantic import BaseModel, field_validator

from consistency import (
    AddField,
    AskAgain,
    ConvertField,
    Policy,
    RenameField,
    RenameNode,
    idempotent_call,
    request_approval,
    versioned,
)
from consistency.approvals.actions import open_actions
from consistency.base import payloads
from consistency.base.errors import Conflict
from consistency.operations.deadlines import review_due_actions
from consistency.operations.decide import Operator, approve, reject
from consistency.operations.runs.cancel import cancel_run
from consistency.records.runs.models import Stop
from consistency.records.runs.rows import run_by_key
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_awkward_migrations import backfilled
from tests.versions.test_migrating import LIST, TO_CENTS, one_node, paused, to_cents

pytestmark = pytest.mark.usefixtures("database")

ADA = Operator(1, "ada")
TIMES_100 = ConvertField("amount", lambda amount: amount * 100)


def actions(thread):
    return sql(
        "SELECT * FROM consistency_pendingaction WHERE thread_id = %s ORDER BY id", thread.key
    )


def replaced(thread):
    """For each action, the number of the one that it replaces."""
    ids = [each.id for each in actions(thread)]
    return [each.replaces_id and ids.index(each.replaces_id) for each in actions(thread)]


async def waiting(thread):
    (action,) = await open_actions(thread.key)
    return action


async def approves(thread, **options):
    action = await waiting(thread)
    await approve(action.id, ADA, revision=action.revision, **options)


async def edits(thread):
    await approves(thread, edits={0: {"amount": 4}})


async def rejects(thread):
    await reject((await waiting(thread)).id, ADA)


async def expires(thread):
    age = """UPDATE consistency_pendingaction
        SET created_at = created_at - interval '1 day', review_at = now() WHERE thread_id = %s"""
    sql(age, thread.key)
    await review_due_actions()


def answers(answer):
    return lambda thread: thread.send(resume=answer)


@pytest.fixture(params=["decided first", "migrated first"])
def across(request):
    """Pauses `old`, and has it decided and migrated to `new`, in either order."""

    async def across(old, new, decide, given=None, earlier=None):
        thread = Thread(old)
        assert await thread.run(given or {"amount": 5}) is None
        if earlier:
            await earlier(thread)
            await thread.work()
        thread.deploy(new)
        if request.param == "migrated first":
            await backfilled(thread)
        await decide(thread)
        await thread.work()
        assert thread.row.status != "error"
        return thread

    return across


def payout(field, policy=None):
    def review(state):
        decision = request_approval("pay", {field: state[field]}, policy=policy)
        return Command(update=decision.args, goto="pay" if decision else END)

    nodes = {"review": review, "pay": lambda state: {"paid": [state[field]]}}
    return graph_of(state(**{field: int}, paid=LIST), nodes, [(START, "review")])


@pytest.mark.parametrize(("field", "change"), [("amount", TIMES_100), ("cents", TO_CENTS)])
@pytest.mark.parametrize(
    ("decide", "policy"),
    [(rejects, None), (expires, Policy(expires_in=60)), (answers(False), None)],
)
async def test_no_holds_and_leaves_the_migrated_amount(across, decide, policy, field, change):
    new = versioned(payout(field, policy), {1: change})

    thread = await across(payout("amount", policy), new, decide)

    assert (await thread.values(), await thread.questions()) == ({field: 500, "paid": []}, [])


async def queued_by_the_first_release(thread, answer):
    run = await thread.send(resume=False)
    order = payloads.load((await run_by_key(run.id)).work_order)
    stored = order["answers"][0]["value"]
    del order["answers"][0]["is_no"]
    order["answers"][0]["value"] = {"interlock:to": stored["interlock:to"], "answer": answer}
    sql("UPDATE consistency_run SET work_order = %s WHERE id = %s", payloads.dump(order), run.id)
    return run


async def test_rejection_that_the_first_release_queued_leaves_the_migrated_amount():
    thread = await paused(payout("amount"))
    answer = {"approved": False, "args": {"amount": 5}, "by": "test", "comment": ""}
    run = await queued_by_the_first_release(thread, answer)
    thread.deploy(versioned(payout("cents"), {1: TO_CENTS}))

    assert await thread.error_of(run) is None
    assert (await thread.values(), await thread.questions()) == ({"cents": 500, "paid": []}, [])


@pytest.mark.parametrize(("answer", "holds"), [(4, False), ("Fine.", True)])
async def test_answer_that_the_first_release_queued_holds_unless_it_has_a_number(answer, holds):
    thread = await paused(asking("amount", interrupt))
    run = await queued_by_the_first_release(thread, answer)
    thread.deploy(versioned(asking("cents", interrupt), {1: TO_CENTS}))

    assert await thread.error_of(run) is None
    assert (await thread.values())["paid"] == [answer] * holds


@pytest.mark.parametrize("amount", [5, 0])
async def test_edit_is_asked_again_after_a_conversion_even_of_zero(across, amount):
    new = versioned(payout("amount"), {1: TIMES_100})

    thread = await across(payout("amount"), new, edits, {"amount": amount})

    assert await thread.values() == {"amount": amount * 100, "paid": []}
    assert replaced(thread) == [None, 0]
    await edits(thread)
    await thread.work()
    assert (await thread.values())["paid"] == [4]


async def test_edit_outlasts_a_migration_that_converts_nothing(across):
    new = versioned(payout("amount"), {1: AddField("paid", [])})

    thread = await across(payout("amount"), new, edits)

    assert (await thread.values())["paid"] == [4]


def inbox_request(args):
    config = {"allow_accept": True, "allow_edit": True, "allow_ignore": True}
    (answer,) = interrupt([{"action_request": {"action": "pay", "args": args}, "config": config}])
    return answer["args"] and answer["args"]["args"]


def tool_call(args):
    return decided(interrupt({"type": "tool_approval", "name": "pay", "args": args}), args)


def tool_batch(args):
    asked = {"action_requests": [{"name": "pay", "args": args}], "review_configs": []}
    return decided(interrupt(asked)["decisions"][0], args)


def decided(decision, args):
    return (
        None
        if decision["type"] == "reject"
        else decision.get("edited_action", {}).get("args", args)
    )


def asking(field, *askers):
    def review(state):
        return {"paid": [ask({field: state[field]}) for ask in askers]}

    return graph_of(state(**{field: int}, paid=LIST), {"review": review})


@pytest.mark.parametrize("decide", [approves, edits])
@pytest.mark.parametrize("ask", [inbox_request, tool_call, tool_batch])
async def test_tool_whose_arguments_were_migrated_is_asked_about_again(across, ask, decide):
    new = versioned(asking("cents", ask), {1: [to_cents]})

    thread = await across(asking("amount", ask), new, decide)

    assert ((await thread.values())["paid"], replaced(thread)) == ([], [None, 0])
    await approves(thread)
    await thread.work()
    assert (await thread.values())["paid"] == [{"cents": 500}]


def approval(args):
    return request_approval("pay", args).args


def confirmation(args):
    return interrupt("Sure?")


@pytest.mark.parametrize("ask", [approval, tool_call])
async def test_edit_that_a_node_holds_at_its_second_question_is_asked_again(across, ask):
    old = asking("amount", ask, confirmation)
    new = versioned(asking("amount", ask, confirmation), {1: TIMES_100})

    thread = await across(old, new, answers("yes"), {"amount": 0}, earlier=edits)

    assert ((await thread.values())["paid"], replaced(thread)) == ([], [None, None, 0])
    await approves(thread)
    await thread.work()
    assert (await thread.values())["paid"] == [{"amount": 0}, "yes"]


async def test_edit_in_a_subgraph_is_asked_again(across):
    def outer():
        return graph_of(state(amount=int, paid=LIST), {"inner": payout("amount")})

    thread = await across(outer(), versioned(outer(), {1: TIMES_100}), edits, {"amount": 0})

    assert ((await thread.values())["paid"], replaced(thread)) == ([], [None, 0])


@pytest.mark.parametrize("ask", [inbox_request, tool_call, tool_batch])
async def test_tool_that_was_refused_stays_refused(across, ask):
    new = versioned(asking("cents", ask), {1: TO_CENTS})

    thread = await across(asking("amount", ask), new, rejects)

    assert ((await thread.values())["paid"], await thread.questions()) == ([], [])


sent = []


def always_asks(state):
    if not request_approval("pay", {"amount": state["amount"]}):
        return {"paid": ["declined"]}
    return sent.append(state["amount"])


def asks_if_small(state):
    if state["amount"] > 100 or request_approval("pay", {"amount": state["amount"]}):
        sent.append(state["amount"])


def never_asks(state):
    sent.append(state["amount"])


def paying(review, is_nested=False):
    graph = graph_of(state(amount=int, paid=LIST), {"review": review})
    return paying(graph) if is_nested else graph


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("review", "change", "result"),
    [
        (always_asks, TIMES_100, ["declined"]),
        (asks_if_small, TIMES_100, []),
        (never_asks, AskAgain("review"), []),
        (never_asks, None, []),
    ],
)
async def test_no_runs_its_node_only_if_the_new_code_is_sure_to_ask(
    across, review, change, result, is_nested
):
    sent.clear()
    new = paying(review, is_nested)
    new = versioned(new, {1: change}) if change else new

    thread = await across(paying(always_asks, is_nested), new, rejects)

    assert (sent, (await thread.values())["paid"], thread.row.status) == ([], result, "idle")
    assert await thread.run() is None
    assert sent == []


@pytest.mark.parametrize("is_nested", [False, True])
async def test_no_that_its_node_does_not_ask_for_ends_the_turn(is_nested):
    sent.clear()
    limits = [1]

    def review(state):
        is_allowed = state["amount"] < limits[-1] or request_approval("pay", {})
        return Command(goto="pay" if is_allowed else END)

    nodes = {"review": review, "pay": never_asks}
    graph = graph_of(state(amount=int, paid=LIST), nodes, [(START, "review")])
    thread = await paused(paying(graph) if is_nested else graph)
    limits.append(100)

    assert await thread.run(resume=False) is None
    assert await thread.run() is None
    assert (sent, thread.row.status) == ([], "idle")


def paying_over(limits):
    @idempotent_call
    def pay(amount):
        sent.append(amount)

    def review(state):
        if state["amount"] < limits[-1] or interrupt("Pay?") in (True, "yes"):
            pay(state["amount"])

    return review


@pytest.mark.parametrize("is_nested", [False, True])
async def test_effect_of_a_node_that_skips_the_refused_question_is_not_sent(is_nested):
    sent.clear()
    thread = await paused(paying(paying_over(limits := [1]), is_nested))
    limits.append(100)

    assert await thread.run(resume=False) is None
    assert (sent, thread.row.status) == ([], "idle")


@pytest.mark.parametrize(("answer", "is_sent"), [("reject", False), ("yes", True)])
async def test_answer_that_may_be_a_no_stops_the_effect_after_an_edit(answer, is_sent):
    sent.clear()
    thread = await paused(paying(paying_over([1])))
    assert await thread.run(edit={"values": {"amount": 0}, "as_node": None}) is None

    failure = await thread.run(resume=answer)

    assert (sent, "may have been a no" in (failure or "")) == ([0] * is_sent, not is_sent)
    assert await thread.run() is None
    assert sent == [0]


async def test_no_that_would_end_the_turn_is_refused_with_an_update():
    thread = await paused(paying(always_asks))
    thread.deploy(paying(never_asks))

    assert "without an update" in await thread.run(resume=False, update={"amount": 1})
    assert len(await thread.questions()) == 1


@pytest.mark.parametrize(
    ("answer", "holds"),
    [(4, False), ("4.50", False), ({"amount": None}, False), ({"note": "Fine."}, True)],
)
async def test_typed_answer_holds_unless_it_has_a_number_or_an_argument(across, answer, holds):
    new = versioned(asking("cents", interrupt), {1: TO_CENTS})

    thread = await across(asking("amount", interrupt), new, answers(answer))

    assert (await thread.values())["paid"] == [answer] * holds


def gated():
    nodes = {"pay": lambda state: {"paid": [state["pending_action"]["amount"]]}}
    schema = state(pending_action=dict | None, human_approved=bool, paid=LIST)
    return graph_of(schema, nodes, interrupt_before=["pay"])


GATE_TO_CENTS = ConvertField("pending_action", lambda action: {"amount": action["amount"] * 100})


async def test_gate_is_rejected_although_its_conversion_takes_no_none(across):
    async def rejects_what_is_shown(thread):
        action = await waiting(thread)
        await reject(action.id, ADA, revision=action.revision)

    new, given = versioned(gated(), {1: GATE_TO_CENTS}), {"pending_action": {"amount": 5}}

    thread = await across(gated(), new, rejects_what_is_shown, given)

    assert await thread.values() == {"pending_action": None, "human_approved": False, "paid": []}


async def test_edit_at_a_gate_is_converted_with_the_state():
    thread = Thread(gated())
    await thread.run({"pending_action": {"amount": 5}})
    await edits(thread)
    thread.deploy(versioned(gated(), {1: GATE_TO_CENTS}))
    await thread.work()

    assert (await thread.values())["paid"] == [400]


async def test_second_question_replaces_nothing():
    thread = await paused(asking("amount", tool_call, tool_call, interrupt))
    for _ in range(2):
        await approves(thread)
        await thread.work()

    assert replaced(thread) == [None, None, None]


async def test_question_in_a_fork_does_not_replace_one_whose_approval_was_used():
    thread = await paused(payout("amount"))
    (question,) = await thread.questions()
    await approves(thread)
    await thread.work()

    assert await thread.run(fork=question.place["checkpoint_id"]) is None

    assert replaced(thread) == [None, None]


async def test_question_with_other_arguments_replaces_the_approved_one_each_time():
    prices = [5]
    ask = {"review": lambda _: {"paid": [request_approval("pay", {"amount": prices[-1]}).args]}}
    thread = await paused(graph_of(state(amount=int, paid=LIST), ask))
    for price in (6, 7):
        prices.append(price)
        await approves(thread)
        await thread.work()

    assert replaced(thread) == [None, 0, 1]


@pytest.mark.parametrize("is_gate", [False, True])
async def test_question_whose_run_was_cancelled_replaces_the_decided_one(is_gate):
    thread = Thread(gated() if is_gate else payout("amount"))
    await thread.run({"pending_action": {"amount": 5}} if is_gate else {"amount": 5})
    await approves(thread)

    await cancel_run(await run_by_key(thread.row.head_run), Stop.ROLLBACK)

    assert replaced(thread) == [None, 0]


class Seats(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def is_even(cls, count):
        assert count % 2 == 0
        return count


async def test_question_whose_answer_the_node_refused_replaces_the_decided_one():
    thread = await paused(asking("amount", lambda _: interrupt("Seats?", response_schema=Seats)))

    assert await thread.run(resume={"count": 3})

    assert replaced(thread) == [None, 0]


async def test_node_that_was_renamed_and_asks_anew_replaces_the_decided_question(across):
    changes = [RenameNode("review", "confirm"), AskAgain("confirm")]

    new = versioned(one_node("amount", "confirm"), {1: changes})
    thread = await across(one_node("amount"), new, approves)

    assert replaced(thread) == [None, 0]


async def test_question_that_a_newer_release_stored_is_decided():
    thread = await paused(payout("amount"))
    (action,) = actions(thread)
    stored = payloads.dump(payloads.load(action.question) | {"urgency": "high"})
    sql("UPDATE consistency_pendingaction SET question = %s WHERE id = %s", stored, action.id)

    await approves(thread)
    await thread.work()

    assert (await thread.values())["paid"] == [5]


async def test_quarantined_thread_takes_no_approval():
    thread = await paused(payout("amount"))
    thread.deploy(payout("cents"))
    await approves(thread)
    await thread.work()

    with pytest.raises(Conflict, match="quarantined"):
        await approves(thread)

    assert replaced(thread) == [None, 0]
    thread.deploy(versioned(payout("cents"), {1: RenameField("amount", "cents")}))
    await backfilled(thread)
    await approves(thread)
    await thread.work()
    assert replaced(thread) == [None, 0, 1]
