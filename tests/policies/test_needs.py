"""What an action still needs, as its rules, its arguments and its groups change."""

import uuid

import pytest

from tests.notices.receivers import receiving
from tests.policies import office
from tests.support.browser import Operator, text_of
from tests.support.waiting import wait_for

JOIN = """INSERT INTO auth_user_groups (user_id, group_id)
SELECT id, %s FROM auth_user WHERE username IN ('member-1', 'member-2')"""

CLOSE_ALL = """UPDATE consistency_pendingaction SET status = 'superseded', closed_at = now()
WHERE status = 'pending'"""


class Team:
    """A group with two operators in it."""

    def __init__(self, cluster, admin, members):
        self.admin, self.name = admin, f"team-{uuid.uuid4().hex[:8]}"
        self.one, self.two = members
        ((key,),) = cluster.sql("INSERT INTO auth_group (name) VALUES (%s) RETURNING id", self.name)
        cluster.sql(JOIN, key)
        self.path = f"/admin/auth/group/{key}/"

    def rename(self):
        self.name += "-new"
        reply = self.admin.post(f"{self.path}change/", name=self.name)
        assert "changed successfully" in text_of(reply)

    def delete(self):
        return text_of(self.admin.post(f"{self.path}delete/", post="yes"))


@pytest.fixture(scope="module")
def members(cluster):
    return [Operator.in_groups(cluster, f"member-{n}", "Operator") for n in (1, 2)]


@pytest.fixture
def team(cluster, admin, members):
    # A rule for the team would also give it the actions that other tests have left waiting.
    cluster.sql(CLOSE_ALL)
    return Team(cluster, admin, members)


@pytest.fixture
def hook(cluster, admin, team):
    """A destination for the team's actions."""
    with receiving() as receiver:
        fields = {"name": "hook", "channel": "webhook", "is_active": "on", "group": team.name}
        fields |= {"events": ["action.opened", "action.decided"], "new_url": receiver.url}
        assert "added successfully" in admin.post("/admin/portal/destination/add/", **fields).text
        yield receiver
        cluster.sql("TRUNCATE portal_destination CASCADE")


def heard(hook, count):
    wait_for(lambda: len(hook.posts) >= count)
    return sorted((post.json["type"], post.json["data"]["groups"]) for post in hook.posts)


def test_edit_back_under_a_rules_limit_still_needs_what_the_rule_asks(start, rule):
    rule("ruled_request", field="amount", value="500", approvals=2)
    thread = start("ruled_request", amount=500)

    assert [thread.approve(edits={0: {"amount": each}}) for each in (1000, 400, 300)] == [1, 1, 1]
    assert thread.resume(True).status_code == 403
    assert thread.approve("bob") == 0

    assert thread.done() == [[True, 300]]


@pytest.mark.parametrize("change", [{"approvals": 1}, {"is_active": False}])
def test_action_is_approved_once_a_lowered_rule_needs_no_more(cluster, start, rule, change):
    lowered = rule("ruled_request", approvals=2)
    half, untouched = start("ruled_request"), start("ruled_request")
    half.approve("ann", edits={0: {"amount": 4}})

    cluster.office(office.change_rule, lowered, change)

    wait_for(lambda: not half.waiting())
    assert half.done() == [[True, 4]]
    actor, event, detail = half.audit()[-1]
    assert (actor, event, detail["approved_by"]) == ("rules", "action.completed", ["ann"])
    assert untouched.waiting()


def test_rule_over_a_graphs_own_policy_counts_and_tells_its_group(admin, start, rule, team, hook):
    rule("governed", group=team.name, approvals=2)
    thread = start("governed")
    assert [thread.approve(who) for who in ("ann", "bob")] == [2, 2]
    team.one.post(thread.page(), verdict="approve")

    inbox = f"/admin/inbox/?q={thread.id}"
    thread_page = f"/admin/consistency/thread/{thread.action().thread_id}/change/"
    for page in (thread.page(), inbox):
        assert f"1 of 2 approvals for {team.name}" in admin.read(page)
    assert "Your approval would not count" in admin.read(thread.page())
    assert f"waits for {team.name}" in admin.read(thread_page)
    assert "1 waiting" in team.two.read(f"{inbox}&show=mine")
    assert "No action matches" in admin.read(f"{inbox}&show=mine")
    team.two.post(thread.page(), verdict="approve")

    assert thread.done()[0][0] is True
    assert heard(hook, 2) == [("action.decided", [team.name]), ("action.opened", [team.name])]
    (opened,) = [post.json["data"] for post in hook.posts if not post.json["data"]["verdict"]]
    assert opened["still_needs"] == [{"groups": [team.name], "approvals": 2}]


def test_each_group_that_must_still_approve_is_named(admin, start, rule):
    rule("governed", group="legal")
    thread = start("governed", policy={"group": "finance", "approvals": 2})
    assert "0 of 2 approvals for finance 0 of 1 approval for legal" in admin.read(thread.page())
    assert "Reject Only members of finance or legal may decide" in admin.read(thread.page())

    thread.approve("ann", "legal")

    page = admin.read(thread.page())
    assert ("0 of 2 approvals for finance" in page, "for legal" in page) == (True, False)


def test_group_hears_once_of_an_action_that_an_edit_gives_to_it(cluster, start, rule, team, hook):
    rule("governed", field="amount", value="500", group=team.name)
    thread = start("governed", policy={"approvals": 2})

    for amount in (900, 950):
        thread.approve("ann", edits={0: {"amount": amount}})

    assert heard(hook, 1) == [("action.opened", [team.name])]
    assert len(cluster.sql("SELECT 1 FROM portal_notice")) == 1


def test_new_group_under_an_old_name_does_not_inherit_approvals(admin, start, rule, team):
    rule("governed", group=team.name, approvals=2)
    thread, former = start("governed", policy={"group": team.name}), team.name
    team.one.post(thread.page(), verdict="approve")

    team.rename()
    admin.post("/admin/auth/group/add/", name=former)

    page = admin.read(thread.page())
    assert f"1 of 2 approvals for {team.name} " in page
    assert f"0 of 1 approval for {former} " in page


@pytest.mark.parametrize("named_by", ["rule", "graph"])
def test_renamed_group_keeps_its_actions_approvals_and_notices(start, rule, team, hook, named_by):
    policy = {"group": team.name, "approvals": 2}
    if named_by == "rule":
        rule("governed", **policy)
    given = {"policy": policy if named_by == "graph" else {}}
    waiting, former = start("governed", **given), team.name
    team.one.post(waiting.page(), verdict="approve")

    team.rename()
    team.rename()

    assert f"1 of 2 approvals for {team.name} " in team.two.read(waiting.page())
    team.two.post(waiting.page(), verdict="approve")
    assert not waiting.waiting()
    later = start("governed", **given)
    assert "1 waiting" in team.one.read(f"/admin/inbox/?q={later.id}&show=mine")
    assert [groups for _, groups in heard(hook, 3)] == [[team.name], [former], [team.name]]


def test_group_is_not_deleted_while_a_rule_or_a_waiting_action_names_it(cluster, start, rule, team):
    named = rule("free", escalate_after="01:00:00", escalate_to=team.name)
    assert "A rule" in team.delete()
    cluster.office(office.change_rule, named, {"escalate_to": ""})
    thread = start("governed", policy={"group": team.name})

    assert "protected related objects" in team.delete()
    team.one.post(thread.page(), verdict="approve")
    assert "deleted successfully" in team.delete()

    later = start("governed", policy={"group": team.name})
    assert f"There is no group named {team.name}" in team.admin.read(later.page())
