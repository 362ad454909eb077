"""A decision is about what its page showed, and the page says what has happened to the action."""

import pytest

from consistency.base.errors import Conflict
from tests.policies import office
from tests.support.browser import text_of
from tests.support.waiting import wait_for

BULK = "/admin/inbox/bulk/"


@pytest.mark.parametrize("is_bulk", [False, True])
def test_rejection_from_a_page_opened_before_an_edit_is_refused(admin, start, is_bulk):
    thread = start("governed", amount=50000, policy={"approvals": 2})
    thread.approve("bob", edits={0: {"amount": 500}})

    def reject(revision):
        if not is_bulk:
            return admin.post(thread.page(), verdict="reject", revision=revision)
        chosen = f"{thread.action().id}.{revision}"
        return admin.post(BULK, verdict="reject", chosen=chosen, is_confirmed="yes")

    assert "bob has edited this action" in text_of(reject(0))
    assert [event for _, event, _ in thread.audit()] == ["action.approved"]
    reject(1)
    assert thread.done()[0] == [False, 50000, "admin"]
    assert thread.audit()[-1][2]["saw"][0]["args"] == {"amount": 500}


def test_reply_from_a_page_opened_before_an_edit_is_refused(cluster, start, rule):
    rule("ruled_inbox", approvals=2)
    thread = start("ruled_inbox")
    thread.approve("bob", edits={0: {"to": "b@example.com"}})

    with pytest.raises(Conflict, match="bob has edited"):
        cluster.office(office.decide, "respond", thread.action().id, "ann", (), {"text": "No."})


@pytest.mark.parametrize("verdict", ["reject", "respond"])
def test_no_decision_is_taken_after_the_deadline(cluster, admin, start, verdict):
    thread = start("governed", policy={"expires_in": 600})
    postpone = "UPDATE consistency_pendingaction SET review_at = now() + '1 day' WHERE id = %s"
    cluster.sql(postpone, thread.action().id)
    thread.age(600)

    reply = admin.post(thread.page(), verdict=verdict, comment="No.")

    assert (reply.status_code, "This action has expired" in reply.text) == (409, True)


@pytest.fixture
def deployed(thread_of, tmp_path):
    """A thread that waits for a decision on 5. Its `code` file says what is deployed."""
    thread = thread_of("redeployed")
    thread.code = tmp_path / "code"
    thread.code.write_text("first")
    settings = {"configurable": {"code": str(thread.code)}}
    thread.run(input={"amount": 5}, config=settings).raise_for_status()
    return thread


def test_question_that_a_migration_brings_back_shows_the_earlier_decision(admin, deployed):
    first = deployed.page()
    deployed.code.write_text("cents")
    deployed.approve("ann", edits={0: {"amount": 4}}, comment="One was returned.")
    wait_for(deployed.waiting)

    page = admin.read(deployed.page())

    assert "because a migration has changed the thread" in page
    assert "Approved by ann" in page
    assert "amount 4 was 5" in page
    assert "One was returned." in page
    assert "amount 500" in page
    assert "This decision was not used" in admin.read(first)


@pytest.mark.parametrize("remedy", ["first", "cents"])
def test_quarantine_is_shown_and_stops_approvals_until_the_code_fits(admin, deployed, remedy):
    deployed.code.write_text("broken")
    deployed.approve()
    wait_for(deployed.waiting)
    chosen = {"chosen": f"{deployed.action().id}.0", "is_confirmed": "yes"}

    assert "Its thread is quarantined" in admin.read(deployed.page())
    assert "Tells the agent no" not in admin.read(deployed.page())
    assert "quarantined" in admin.read(f"/admin/inbox/?q={deployed.id}")
    assert admin.post(deployed.page(), verdict="approve").status_code == 409
    assert "1 of 1 did not go through" in text_of(admin.post(BULK, verdict="approve", **chosen))

    deployed.code.write_text(remedy)
    assert "Its thread is quarantined" not in admin.read(deployed.page())
    assert "All went through" in text_of(admin.post(BULK, verdict="approve", **chosen))
    if remedy == "cents":
        wait_for(deployed.waiting)
        deployed.approve("admin")
    assert deployed.done()[0] == [True, 5 if remedy == "first" else 500, "admin"]
