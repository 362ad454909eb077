"""What clients and operators may not do to a thread as it stands."""

from dataclasses import replace
from datetime import timedelta

import pytest
from langgraph.graph import START
from langgraph.types import interrupt

from consistency import EffectError, Policy, idempotent_node, request_approval
from consistency.approvals.actions import open_actions
from consistency.approvals.bare_answers import note_sent_after
from consistency.approvals.grants import PostgresGrants
from consistency.base.errors import Conflict, Forbidden, Invalid, NotFound, Stale
from consistency.effects.permission import use_approval
from consistency.effects.records import Slot
from consistency.operations import decide
from consistency.operations.deadlines import review_due_actions
from consistency.operations.runs.accept import accept_run
from consistency.operations.runs.cancel import cancel_all, cancel_run, withdraw_if_waiting
from consistency.operations.runs.deleting import delete_run
from consistency.operations.runs.retry import retry_run
from consistency.operations.runs.takeover import take_over
from consistency.queue import status
from consistency.records.runs.models import Attempt, Stop
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.rows import NewRun, Start, run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.state.thread_state import revision_of
from tests.guards.test_claiming import (
    INPUT,
    LOG,
    claim_all,
    client_of,
    noting,
    race,
    restored_copy,
    row_of,
    started,
    submit,
    tidy_database,  # noqa: F401
)
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("tidy_database")

ANN, BOB = decide.Operator(1, "ann"), decide.Operator(2, "bob")
EDIT = {"values": {"log": ["edited"]}, "as_node": None}


async def after_a_run(node, **options):
    thread = Thread(graph_of(LOG, {"node": node}, **options))
    await thread.run(INPUT)
    return thread


def asking():
    return after_a_run(lambda _: {"log": [interrupt("Sure?")]})


def at_a_gate():
    return after_a_run(lambda _: None, interrupt_before=["node"])


def failed():
    return after_a_run(lambda _: 1 / 0)


def governed(**policy):
    def ask(_):
        request_approval("pay", {"amount": 5}, policy=Policy(**policy))

    return after_a_run(ask)


async def action_of(thread):
    (action,) = await open_actions(thread.key)
    return action.id


async def checkpoints_of(thread):
    """Newest first."""
    history = await thread.reading.history("", None, 9, None, None)
    return [each.config["configurable"]["checkpoint_id"] for each in history]


def errors_among(results):
    return [type(each) for each in results if isinstance(each, BaseException)]


async def test_client_reaches_neither_the_thread_nor_the_runs_of_another():
    thread, stranger = noting(), noting()
    sql("UPDATE consistency_thread SET thread_id = 'private' WHERE id = %s", thread.key)
    new = NewRun(thread.name, RunSpec(input=INPUT))

    with pytest.raises(NotFound):
        await accept_run(client_of(stranger), "private", new)
    run = await accept_run(client_of(thread), "private", new)
    await cancel_all(client_of(stranger), ["pending"], Stop.INTERRUPT, thread.key)

    assert row_of(run).status == "pending"


async def test_if_match_needs_the_current_revision_of_an_idle_thread_with_no_queue():
    thread = await asking()
    await thread.run(resume="yes")
    current = [await revision_of(thread.key)]

    with pytest.raises(Stale, match="has changed"):
        await submit(thread, INPUT, if_match=["other"])
    await submit(thread, INPUT, if_match=current)
    with pytest.raises(Stale, match="a run is changing"):
        await submit(thread, INPUT, if_match=current)
    await thread.send(INPUT)
    await thread.work()
    with pytest.raises(Stale, match="would change it first"):
        await submit(thread, INPUT, if_match=[await revision_of(thread.key)])
    with pytest.raises(Conflict, match="busy"):
        await thread.send(INPUT, strategy="reject")


@pytest.mark.parametrize(("paused", "options"), [(asking, {"resume": 1}), (at_a_gate, {})])
async def test_answer_needs_the_answer_scope(paused, options):
    thread = await paused()

    with pytest.raises(Forbidden, match="`answer` scope"):
        await accept_run(client_of(thread, ()), "thread", NewRun(thread.name, RunSpec()), **options)


async def test_gate_takes_no_answer():
    with pytest.raises(Conflict, match="takes no answer"):
        await (await at_a_gate()).send(resume="yes")


async def test_only_the_graph_that_asked_is_resumed():
    with pytest.raises(Conflict, match="only it can be resumed"):
        await submit(await asking(), new={"graph_id": "other"}, resume="yes")


async def test_question_takes_no_answer_during_an_edit_which_outlasts_other_runs_cancels():
    thread = await asking()
    action, edit = await action_of(thread), await thread.send(edit=EDIT)

    with pytest.raises(Conflict, match="being edited"):
        await thread.send(resume="yes")
    with pytest.raises(Conflict, match="being edited"):
        await decide.approve(action, ANN)
    await cancel_all(client_of(thread), ["pending"], Stop.INTERRUPT, thread.key)
    await thread.send(INPUT, strategy="interrupt")

    assert row_of(edit).status == "pending"


async def test_one_of_two_racing_answers_is_taken():
    thread = await asking()

    results = await race(thread, submit(thread, resume=1), submit(thread, resume=2))

    assert errors_among(results) == [Conflict]


async def test_one_of_two_racing_decisions_is_taken():
    thread = await asking()
    action = await action_of(thread)

    results = await race(thread, decide.approve(action, ANN), decide.reject(action, BOB))

    assert errors_among(results) == [Conflict]


async def test_one_of_two_racing_retries_is_taken():
    thread = await failed()

    results = await race(thread, *(retry_run(thread.last.id, by) for by in ("ann", "bob")))

    assert errors_among(results) == [Conflict]


async def test_run_is_not_retried_once_its_thread_has_moved_on():
    thread = await failed()
    first = thread.last
    await thread.run(INPUT)

    with pytest.raises(Conflict, match="moved on"):
        await retry_run(first.id, "ann")


async def test_deleted_run_is_not_retried():
    thread = await failed()
    await delete_run(thread.last, "ann")

    with pytest.raises(Conflict, match="deleted"):
        await thread.retry()


async def test_only_a_failed_run_that_is_no_edit_is_retried():
    thread = noting()
    await thread.run(INPUT)
    with pytest.raises(Conflict, match="Only a failed run"):
        await thread.retry()

    assert await thread.run(edit=EDIT | {"as_node": "missing"})
    with pytest.raises(Conflict, match="Only a failed run"):
        await thread.retry()


async def test_run_whose_answer_was_refused_is_not_retried():
    thread = await asking()
    assert await thread.run(resume="yes", update={"log": 1})

    with pytest.raises(Conflict, match="open again"):
        await thread.retry()


async def test_run_that_has_started_is_neither_deleted_nor_withdrawn():
    run, _ = await started(noting())

    with pytest.raises(Conflict, match="not finished"):
        await delete_run(run, "ann")
    await withdraw_if_waiting(run)

    assert row_of(run).stop == ""


async def test_takeover_needs_a_reason_and_the_fence_that_the_operator_saw():
    thread = noting()
    _, seen = await started(thread)

    with pytest.raises(Invalid, match="reason"):
        await take_over(seen.fence, "ann", " ")
    await take_over(seen.fence, "ann", "stuck")
    await claim_all(thread)
    with pytest.raises(Conflict, match="no longer holds"):
        await take_over(seen.fence, "bob", "stuck")


async def test_fork_takes_no_answer_and_reuses_none_without_the_right():
    thread = await asking()
    await thread.run(resume="yes")
    earlier = Start((await checkpoints_of(thread))[1])
    await thread.run(INPUT)

    with pytest.raises(Conflict, match="latest checkpoint can be answered"):
        await submit(thread, new={"start": earlier}, resume="yes")
    with pytest.raises(Forbidden, match="`steer` scope"):
        await submit(thread, new={"start": earlier})
    assert await submit(thread, new={"start": replace(earlier, may_reuse_answers=True)})


async def test_two_runs_do_not_go_on_from_the_latest_checkpoint():
    thread = await failed()
    latest = {"start": Start((await checkpoints_of(thread))[0])}
    await submit(thread, new=latest)

    with pytest.raises(Conflict, match="another run is already"):
        await submit(thread, new=latest)


async def test_thread_whose_subgraph_has_its_own_memory_is_not_forked():
    thread = await after_a_run(graph_of(LOG, {"inner": lambda _: None}, checkpointer=True))
    earlier = Start((await checkpoints_of(thread))[1])

    with pytest.raises(Conflict, match="cannot turn back"):
        await submit(thread, INPUT, new={"start": earlier})


async def test_run_with_no_input_is_neither_delayed_nor_queued_under_a_policy():
    thread = noting()

    with pytest.raises(Conflict, match="queued or delayed"):
        await submit(thread, new={"has_policy": True, "delay": 60})
    await thread.send(INPUT)
    with pytest.raises(Conflict, match="queued or delayed"):
        await submit(thread, new={"has_policy": True})


@pytest.mark.parametrize("has_run", [False, True])
async def test_graph_with_a_policy_shares_no_thread(has_run):
    thread = noting()
    await (thread.run if has_run else thread.send)(INPUT)

    with pytest.raises(Conflict, match="does not share"):
        await submit(thread, INPUT, new={"graph_id": "other"}, graphs_with_policy=["other"])


async def test_operator_outside_the_group_can_neither_reject_nor_respond():
    action = await action_of(await governed(group="finance"))

    with pytest.raises(Forbidden, match="finance"):
        await decide.reject(action, ANN)
    with pytest.raises(Forbidden, match="finance"):
        await decide.respond(action, ANN, "Why?")


async def test_restored_copy_expires_no_action_until_it_is_confirmed():
    thread = await governed(expires_in=timedelta(hours=1))
    overdue = "created_at = now() - interval '1 day', review_at = now()"
    sql(f"UPDATE consistency_pendingaction SET {overdue} WHERE thread_id = %s", thread.key)

    async with restored_copy():
        await review_due_actions()
        assert await thread.questions()
    await review_due_actions()

    assert not await thread.questions()


async def test_answer_that_makes_way_for_new_input_leaves_no_question_in_its_way():
    thread = await asking()
    await thread.send(resume="yes")
    (claim,) = await claim_all(thread)
    await thread.send(INPUT, strategy="rollback")

    await status.requeue(claim.fence, claim.id, Attempt.Cause.HANDOVER)

    assert await thread.questions() == []


async def test_new_input_closes_the_question_at_once():
    thread = await asking()

    await thread.send(INPUT)

    assert await thread.questions() == []


async def test_rejection_that_ends_the_turn_closes_the_other_questions_at_once():
    nodes = dict.fromkeys(["one", "other"], lambda _: interrupt("Sure?"))
    thread = Thread(graph_of(LOG, nodes, [(START, name) for name in nodes]))
    await thread.run(INPUT)
    first, second = await open_actions(thread.key)

    await decide.reject(first.id, ANN)

    with pytest.raises(Conflict, match="superseded"):
        await decide.approve(second.id, BOB)


async def test_result_of_an_earlier_run_does_not_count_as_showing_a_later_gate():
    nodes = dict.fromkeys(["first", "second"], lambda _: None)
    thread = Thread(graph_of(LOG, nodes, interrupt_before=list(nodes)))
    await thread.run(INPUT)
    earlier = thread.last
    await thread.run()

    await note_sent_after(earlier, [], gates=True)

    with pytest.raises(Conflict, match="has not been told of that gate"):
        await submit(thread)


@pytest.mark.parametrize("how", ["refused", "rolled_back", "earlier_turn"])
async def test_effect_cannot_use_an_approval_that_is_void(how):
    def ask(state):
        request_approval("pay", state)

    def graph(ask, pay):
        return graph_of(state(amount=int), {"ask": ask, "pay": pay})

    thread, paid = Thread(graph(ask, lambda _: None)), []
    await thread.run({"amount": 5})
    await decide.approve(await action_of(thread), ANN)
    if how == "earlier_turn":
        await thread.work()
    else:
        (claim,) = await claim_all(thread)
        if how == "rolled_back":
            await cancel_run(await run_by_key(claim.id), Stop.ROLLBACK)
        refusal = replace(Outcome.failed("StateMismatch", ""), has_not_begun=True)
        await status.finish(claim.fence, claim.id, refusal)

    @idempotent_node(key_fields=["amount"], approval="pay")
    def pay(state):
        paid.append(state["amount"])

    thread.deploy(graph(lambda _: None, pay))
    error = await thread.run({"amount": 5} if how == "earlier_turn" else None)

    assert paid == []
    assert "this turn has none" in error


async def test_call_that_crashed_after_using_its_approval_keeps_it_when_its_node_is_renamed():
    thread = await governed()
    await decide.approve(await action_of(thread), ANN)
    await claim_all(thread)
    grants, slot = PostgresGrants(thread.key), Slot("position", "pay", "digest", 0)

    def use(slot, *node_paths):
        return use_approval(grants, "pay", "pay", slot, {"amount": 5}, node_paths)

    await use(slot, "old")
    await use(slot, "new", "old")

    with pytest.raises(EffectError, match="already been used"):
        await use(slot._replace(ordinal=1), "new", "old")
