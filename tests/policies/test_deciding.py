"""Who may decide, how many it takes, and for how long."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest

from consistency.base.errors import Conflict, Forbidden, Invalid
from tests.policies import office
from tests.support.browser import Operator
from tests.support.waiting import wait_for

BLOCKED = """SELECT pid FROM pg_stat_activity
WHERE datname = current_database() AND wait_event_type = 'Lock'"""
TWO = {"approvals": 2}


@pytest.fixture(scope="module")
def staff(cluster):
    may = "view_pendingaction", "decide_pendingaction"
    return [Operator.with_permissions(cluster, f"clerk-{n}", *may) for n in range(4)]


def path_of(thread):
    return f"/admin/inbox/{thread.action().id}/"


def race(cluster, thread, posts):
    """The thread's row is held until several decisions are under way."""
    path = path_of(thread)
    with ThreadPoolExecutor(len(posts)) as pool, psycopg.connect(cluster.database_url) as holder:
        holder.execute("SELECT FROM consistency_thread WHERE thread_id = %s FOR SHARE", [thread.id])
        replies = [pool.submit(who.post, path, verdict=verdict) for who, verdict in posts]
        wait_for(lambda: len(cluster.sql(BLOCKED)) > 1)
    return sorted(reply.result().status_code for reply in replies)


def test_only_the_group_may_decide(start):
    thread = start("governed", policy={"group": "finance"})

    for decide in (thread.approve, thread.reject):
        with pytest.raises(Forbidden, match="Only members of finance"):
            decide("ann", "sales")
    thread.approve("bob", "finance")

    assert thread.done()[0] == [True, 5, "bob"]


def test_group_is_a_django_group_and_binds_a_superuser_too(cluster, start, staff):
    cluster.sql(
        """WITH new AS (INSERT INTO auth_group (name) VALUES ('treasury') RETURNING id)
        INSERT INTO auth_user_groups (user_id, group_id)
        SELECT auth_user.id, new.id FROM auth_user, new WHERE username = 'clerk-0'"""
    )
    thread = start("governed", policy={"group": "treasury"})

    assert "Only members" in Operator(cluster).post(path_of(thread), verdict="approve").text
    staff[0].post(path_of(thread), verdict="approve")

    assert thread.done()[0] == [True, 5, "clerk-0"]


def test_two_approvals_must_be_by_two_people(start):
    thread = start("governed", policy=TWO)

    assert thread.approve("ann") == 1
    with pytest.raises(Conflict, match="someone else"):
        thread.approve("ann")
    assert thread.done() == []
    assert thread.approve("bob") == 0

    assert thread.done()[0] == [True, 5, "ann, bob"]


def test_one_rejection_outweighs_an_approval(start):
    thread = start("governed", policy=TWO)
    thread.approve("ann")
    thread.reject("bob")

    assert thread.done()[0] == [False, 5, "bob"]


def test_edit_resets_approvals_and_a_stale_page_cannot_approve_it(start):
    thread = start("governed", policy=TWO)
    thread.approve("ann")

    assert thread.approve("bob", edits={0: {"amount": 900}}) == 1
    with pytest.raises(Conflict, match="bob has edited"):
        thread.approve("cat", revision=0)
    assert thread.approve("cat") == 0

    assert thread.done()[0] == [True, 900, "bob, cat"]
    edit = thread.audit()[1][2]
    assert (edit["saw"][0]["args"], edit["after"][0]["args"]) == ({"amount": 5}, {"amount": 900})


def test_edit_that_changes_nothing_keeps_approvals_and_a_bad_one_records_none(start):
    thread = start("governed", policy=TWO)
    thread.approve("ann")

    with pytest.raises(Invalid, match="type int"):
        thread.approve("bob", edits={0: {"amount": "lots"}})

    assert thread.approve("bob", edits={0: {"amount": 5}}) == 0


def test_operators_edit_over_a_rules_limit_needs_what_the_rule_asks(start, rule):
    rule("ruled_gate", field="amount", value="500", approvals=2)
    thread = start("ruled_gate")

    assert thread.approve("ann", edits={0: {"amount": 900}}) == 1
    assert thread.run().status_code == 403
    thread.approve("bob")

    assert thread.done() == [["wire", 900, True]]


def test_each_of_several_policies_must_be_met(start, rule):
    rule("governed", group="legal")
    thread = start("governed", policy={"group": "finance"})

    assert [thread.approve(who, "finance") for who in ("ann", "bob")] == [1, 1]
    assert thread.approve("cat", "legal") == 0


def test_requester_may_withdraw_but_not_approve(cluster, thread_of):
    thread = thread_of("governed")
    thread.run(input={"amount": 5}, key=cluster.office(office.key_owned_by, "ann", cluster.api_key))

    with pytest.raises(Forbidden, match="Your own API key"):
        thread.approve("ann")
    thread.reject("ann")

    assert thread.done()[0] == [False, 5, "ann"]


def test_requester_is_not_forgotten_when_another_key_carries_the_turn_on(
    cluster, thread_of, tmp_path
):
    thread, key = (
        thread_of("slow_to_ask"),
        cluster.office(office.key_owned_by, "ann", cluster.api_key),
    )
    (path := tmp_path / "file").touch()
    thread.queue(input={"path": str(path)}, key=key)
    thread.reaches("hold")
    thread.cancel()
    thread.queue(input={"amount": 77})
    wait_for(lambda: cluster.sdk.threads.get_state(thread.id)["values"].get("amount"))
    thread.cancel("rollback")
    path.write_text("go")
    thread.run()

    with pytest.raises(Forbidden, match="Your own API key"):
        thread.approve("ann")


def test_of_four_racing_approvers_exactly_two_count(cluster, start, staff):
    thread = start("governed", policy=TWO)

    assert race(cluster, thread, [(each, "approve") for each in staff]) == [200, 200, 409, 409]

    (approved, _, by), _ = thread.done()
    assert approved
    assert by.split(", ") == [actor for actor, _, _ in thread.audit()]


def test_one_person_racing_themselves_counts_once(cluster, start, staff):
    thread = start("governed", policy=TWO)

    assert race(cluster, thread, [(staff[0], "approve")] * 4) == [200, 409, 409, 409]
    assert thread.done() == []


def test_last_approval_races_a_rejection_and_only_the_winner_is_audited(cluster, start, staff):
    thread = start("governed", policy=TWO)
    thread.approve("ann")

    assert race(cluster, thread, [(staff[0], "approve"), (staff[1], "reject")]) == [200, 409]

    _, (_, event, _) = thread.audit()
    assert thread.done()[0][0] == (event == "action.approved")


def test_expiry_rejects_even_a_half_approved_action(start):
    thread = start("governed", policy=TWO | {"expires_in": 600})
    thread.approve("ann")
    thread.age(600)

    wait_for(lambda: not thread.waiting())

    assert thread.done()[0] == [False, 5, "expiry"]
    assert thread.audit()[-1][:2] == ("expiry", "action.expired")


def test_late_approval_is_refused_before_any_worker_has_noticed(cluster, start):
    thread = start("governed", policy={"expires_in": 600})
    postpone = "UPDATE consistency_pendingaction SET review_at = now() + '1 day' WHERE id = %s"
    cluster.sql(postpone, thread.action().id)
    thread.age(600)

    with pytest.raises(Conflict, match="expired"):
        thread.approve()


def test_escalation_lets_a_second_group_decide_and_keeps_the_expiry(start):
    policy = {"group": "finance", "escalate_after": 60, "escalate_to": "leads", "expires_in": 600}
    thread = start("governed", policy=policy)
    with pytest.raises(Forbidden):
        thread.approve("ann", "leads")

    thread.age(60)
    wait_for(lambda: thread.action().is_escalated)

    action = thread.action()
    assert (action.groups, action.review_at) == (["finance", "leads"], action.expires_at)
    thread.approve("ann", "leads")
    assert [event for _, event, _ in thread.audit()] == ["action.escalated", "action.approved"]


def test_new_rule_governs_and_expires_what_is_already_waiting(start, rule):
    thread = start("ruled_gate", amount=12345)

    rule("ruled_gate", field="amount", comparison="=", value="12345", expires_in=timedelta(hours=1))

    assert thread.run().status_code == 403
    wait_for(lambda: thread.action().expires_at)
    thread.age(3600)
    wait_for(lambda: not thread.waiting())
    assert (thread.done(), thread.values()["pending_action"]) == ([], None)
