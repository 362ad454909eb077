"""What an operator has approved is carried out, or listed for a person."""

import re

import pytest

from tests.effects.threads import OnWorker, wish
from tests.support.browser import Operator, text_of

UNFINISHED, HELLO = "/admin/unfinished/", {"order": "hello?"}
ACTIONS = """
SELECT action.id FROM consistency_pendingaction AS action
JOIN consistency_thread AS thread ON thread.id = action.thread_id WHERE thread.thread_id = %s
"""


def approve(thread):
    (action,) = thread.rig.operator.waiting(thread.id)
    assert thread.rig.operator.post(action.path, verdict="approve").is_success


def approved(rig, graph, *script, input=None, **settings):
    thread = OnWorker(rig, graph, *script, **settings)
    assert thread.run(input or {"order": "A1"}) == "success"
    approve(thread)
    return thread


def entries(thread):
    """The pages of the thread's actions that the list links to."""
    own = [f"{UNFINISHED}{row.id}/" for row in thread.rig.sql(ACTIONS, thread.id)]
    page = thread.rig.operator.http.get(UNFINISHED).raise_for_status().text
    return [path for path in own if f'href="{path}"' in page]


@pytest.mark.parametrize("graph", ["refund", "loose_refund"])
def test_declined_refund_stays_listed_after_the_thread_moves_on(rig, graph):
    thread = approved(rig, graph, "decline")
    assert thread.ending().startswith("NotPerformed")
    (entry,) = entries(thread)

    assert thread.run(HELLO) == "success"

    assert entries(thread) == [entry]
    assert re.search("not performed.*order A1 amount 500", rig.operator.read(entry))
    assert "has not been carried out" in rig.http.delete(f"/threads/{thread.id}").text


def test_entry_counts_until_it_is_dismissed_with_a_reason(rig):
    def counts():
        (figure,) = re.findall(r"(\d+) Approved and not carried out", rig.operator.read("/admin/"))
        metrics = rig.http.get("/metrics").text
        return int(figure), float(re.findall(r"\ninterlock_unfinished_actions (.*)", metrics)[0])

    before = counts()[0]
    thread = approved(rig, "refund", "decline")
    thread.ending()
    (entry,) = entries(thread)
    assert counts() == (before + 1, before + 1)

    viewer = Operator.with_permissions(rig, "onlooker", "view_pendingaction")
    assert viewer.post(entry, reason="No.").status_code == 403
    assert "Give a reason." in text_of(rig.operator.post(entry, reason=" "))
    assert "Dismissed: refund." in text_of(rig.operator.post(entry, reason="Paid by <b>hand"))
    assert rig.operator.post(entry, reason="Again").status_code == 409

    assert (entries(thread), counts()) == ([], (before, before))
    assert "action.dismissed" in rig.operator.read("/admin/audit/")
    assert rig.http.delete(f"/threads/{thread.id}").status_code == 204


@pytest.mark.parametrize("graph", ["refund", "loose_refund"])
@pytest.mark.parametrize("how", ["retry", "new turn"])
def test_entry_goes_once_its_effect_is_done(rig, graph, how):
    thread = approved(rig, graph, "decline")
    thread.ending()

    if how == "retry":
        failed = rig.sdk.runs.list(thread.id)[0]["run_id"]
        rig.http.post(f"/threads/{thread.id}/runs/{failed}/retry").raise_for_status()
    else:
        thread.run()
        assert entries(thread)
        approve(thread)

    assert (thread.ending(), entries(thread)) == ("success", [])


def test_approval_whose_call_is_replayed_is_not_listed(rig):
    thread = approved(rig, "open_refund")
    thread.ending()

    thread.start(command={"goto": "asks"}).ending()
    approve(thread)

    assert (thread.ending(), thread.calls(), entries(thread)) == ("success", ["refund"], [])


@pytest.mark.parametrize("graph", ["open_refund", "open_loose_refund"])
@pytest.mark.parametrize(("order", "stays"), [("A1", False), ("B2", True)])
@pytest.mark.parametrize("how", ["edit", "new turn"])
def test_action_that_is_approved_again_and_done_closes_its_entry(rig, graph, order, stays, how):
    thread = approved(rig, graph, fails="A1")
    thread.ending()
    (entry,) = entries(thread)
    thread.config["configurable"]["fails"] = ""

    if how == "edit":
        rig.sdk.threads.update_state(thread.id, {"order": order}, as_node="__start__")
    thread.run({"order": order} if how == "new turn" else None)
    approve(thread)

    assert (thread.ending(), entries(thread)) == ("success", [entry] * stays)


def test_approval_that_an_edit_has_left_behind_is_listed(rig):
    thread = approved(rig, "confirmed_refund")
    thread.ending()

    rig.sdk.threads.update_state(thread.id, {"order": "B2"}, as_node="__start__")
    thread.run(None)
    approve(thread)

    assert (thread.ending(), thread.calls()) == ("success", ["B2"])
    (entry,) = entries(thread)
    assert "order A1" in rig.operator.read(entry)


def test_another_orders_refund_does_not_close_an_entry(rig):
    thread = approved(rig, "refund", "decline")
    thread.ending()
    entry = entries(thread)

    thread.run({"order": "B2"})
    approve(thread)

    assert (thread.ending(), entries(thread)) == ("success", entry)
    # It might have been this order's in other units, so the page gives both.
    page = rig.operator.read(entry[0])
    assert re.search("order A1.*issue_refund was done later in this thread.*order B2", page)
    assert "a later call was done" in rig.operator.read(UNFINISHED)
    viewer = Operator.with_permissions(rig, "clerk", "view_pendingaction")
    assert "order B2" not in viewer.read(entry[0])


@pytest.mark.parametrize(
    ("fork", "order"), [({"input": None}, "A1"), ({"command": {"update": {"order": "B2"}}}, "B2")]
)
def test_fork_that_carries_out_an_approval_closes_its_entry(rig, fork, order):
    thread = approved(rig, "open_loose_refund", fails="A1")
    thread.ending()
    (entry,) = entries(thread)
    failed_at = thread.last.state()["checkpoint"]["checkpoint_id"]
    thread.run(HELLO)
    thread.config["configurable"]["fails"] = ""

    assert thread.start(checkpoint_id=failed_at, **fork).ending() == "success"

    assert thread.calls() == [order]
    assert entries(thread) == [entry] * (order != "A1")


@pytest.mark.parametrize(
    ("graph", "script", "settings", "is_listed"),
    [
        ("refund", [], {}, False),
        ("loose_refund", [], {}, False),
        ("failing_afterwards", [], {"fails": "A1"}, False),
        ("no_effects", [], {"fails": "A1"}, False),
        ("loose_refund", [], {"fails": "A1"}, True),
        ("apologising_refund", ["decline"], {}, True),
        ("refund", [], {"skips_refund": "A1"}, True),
    ],
)
def test_only_what_an_effect_was_due_to_do_and_did_not_is_listed(
    rig, graph, script, settings, is_listed
):
    thread = approved(rig, graph, *script, **settings)
    thread.ending()
    assert len(entries(thread)) == is_listed

    thread.run(HELLO)

    assert len(entries(thread)) == is_listed


def test_unknown_outcome_is_listed_until_it_is_settled_as_done(rig):
    thread = approved(rig, "refund", "lose")
    assert (thread.ending().split(":")[0], len(entries(thread))) == ("OutcomeUnknown", 1)

    assert (thread.settle(True, "found"), entries(thread)) == ("success", [])


@pytest.mark.parametrize(("action", "count"), [("interrupt", 1), ("rollback", 0)])
def test_cancelled_turn_is_listed_unless_its_question_is_asked_again(rig, action, count):
    thread = approved(rig, "slow_refund")
    thread.reaches("waiting")
    assert not entries(thread)

    rig.sdk.runs.cancel(thread.id, rig.sdk.runs.list(thread.id)[0]["run_id"], action=action)
    thread.ending()
    thread.release()

    assert (len(entries(thread)), len(rig.operator.waiting(thread.id))) == (count, 1 - count)


def test_unused_approval_ends_with_its_turn(rig):
    thread = approved(rig, "refund", skips_refund="A1")
    thread.ending()
    thread.config["configurable"] |= {"skips_refund": "", "skips_review": "A1"}

    assert "approval of 'refund', and this turn has none" in thread.run()
    assert not thread.calls()


def test_model_is_told_that_a_declined_call_was_not_performed(rig):
    thread = approved(rig, "refund_agent", "", "decline", input=wish("plain plain"))
    assert thread.ending().startswith("NotPerformed")

    thread.run(wish("hello?"))

    (done, declined), (entry,) = sorted(thread.log(), reverse=True), entries(thread)
    assert (done, declined[:27]) == ("plain 5-1", "This call was not performed")
    assert rig.operator.read(entry).count("Approved and not carried out") == 1
