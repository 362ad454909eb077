"""Notices as an admin sets them up and a real worker sends them."""

import html
import re
from functools import partial

import pytest
from standardwebhooks import Webhook

from tests.notices.receivers import HANG, Mailbox
from tests.support.browser import Operator, admin_page, chromium, text_of
from tests.support.cluster import GRAPHS, Cluster
from tests.support.manual import code_in
from tests.support.waiting import wait_for

DESTINATIONS, NOTICES = "/admin/portal/destination/", "/admin/portal/notice/"
EVENTS = ["action.opened", "action.decided", "action.superseded"]


@pytest.fixture(scope="module")
def shared(servers, tmp_path_factory):
    mailbox = Mailbox()
    mailbox.server.start()
    env = {
        "INTERLOCK_EMAIL_URL": f"smtp://127.0.0.1:{mailbox.server.port}",
        "INTERLOCK_EMAIL_FROM": "Interlock <interlock@shop.test>",
        "INTERLOCK_PUBLIC_URL": "http://agents.shop.test/",
    }
    folder = tmp_path_factory.mktemp("notices")
    with Cluster(servers, folder, GRAPHS / "pauses.json", env=env) as cluster:
        cluster.operator, cluster.mail = Operator(cluster), mailbox.messages
        yield cluster
    mailbox.server.stop()


@pytest.fixture
def cluster(shared):
    yield shared
    shared.sql("TRUNCATE portal_destination CASCADE")


def add(cluster, channel, **fields):
    """Return the new destination's path."""
    usual = {"name": channel, "channel": channel, "events": EVENTS, "is_active": "on"}
    reply = cluster.operator.post(f"{DESTINATIONS}add/", **usual | fields)
    assert "added successfully" in text_of(reply), text_of(reply)
    return f"{DESTINATIONS}{cluster.sql('SELECT max(id) FROM portal_destination')[0].max}/"


def secret_of(cluster, path):
    return html.unescape(re.search("whsec_[^<]+", cluster.operator.post(f"{path}secret/").text)[0])


def pause(cluster, graph="refund", **options):
    thread = cluster.new_thread()
    cluster.sdk.runs.wait(thread, graph, input={"given": "12.50"}, **options)
    return thread


def notices(cluster):
    """Once none is waiting."""
    wait_for(lambda: not cluster.sql("SELECT 1 FROM portal_notice WHERE status = 'pending'"))
    return cluster.sql("SELECT * FROM portal_notice ORDER BY id")


def test_each_channel_hears_of_the_actions_that_it_asked_for(cluster, receiver):
    pause(cluster)
    assert not notices(cluster)
    hook = add(cluster, "webhook", new_url=f"{receiver.url}/hook", has_arguments="on")
    add(cluster, "slack", new_url=f"{receiver.url}/slack", events="action.decided")
    add(cluster, "email", recipients="nobody@shop.test, ann@shop.test", events="action.opened")
    add(cluster, "webhook", new_url=receiver.url, graph_id="plain")
    add(cluster, "webhook", new_url=receiver.url, is_active="")
    thread = pause(cluster)
    (action,) = cluster.operator.waiting(thread)
    cluster.operator.decide(thread, "approve")

    assert [each.recipient for each in notices(cluster) if each.status != "delivered"] == [
        "nobody@shop.test"
    ]
    assert "550 No such user" in cluster.operator.read(f"{NOTICES}?status__exact=failed")
    *posts, slack = sorted(receiver.posts, key=lambda post: (post.path, post.json.get("timestamp")))
    verify = Webhook(secret_of(cluster, hook)).verify
    opened, decided = (verify(post.body, post.headers)["data"] for post in posts)
    assert opened["proposals"][0]["args"] == {"amount": "12.50", "order": 7}
    assert (opened["thread_id"], opened["verdict"]) == (thread, None)
    assert (decided["verdict"], decided["decided_by"]) == ("approved", "admin")
    assert slack.json["text"].startswith("Approved: refund")
    (mail,) = cluster.mail
    assert mail["subject"].startswith("Needs a decision: refund")
    assert f"http://agents.shop.test{action.path}" in mail.get_content()
    assert "12.50" not in mail.get_content() + slack.json["text"]


def test_decision_and_its_notice_commit_together_or_not_at_all(cluster, receiver):
    add(cluster, "webhook", new_url=receiver.url, events="action.decided")
    thread = pause(cluster)
    (action,) = cluster.operator.waiting(thread)
    # The chain's link is the last thing that a decision writes.
    for table in ("portal_notice", "consistency_auditlink"):
        cluster.sql(f"ALTER TABLE {table} ADD CONSTRAINT broken CHECK (false) NOT VALID")
        reply = cluster.operator.post(action.path, verdict="approve")
        cluster.sql(f"ALTER TABLE {table} DROP CONSTRAINT broken")
        assert reply.status_code == 500
        assert (cluster.operator.waiting(thread), notices(cluster)) == ([action], [])


def test_group_hears_when_an_action_is_escalated_to_it_and_when_it_expires(cluster, receiver):
    cluster.operator.post("/admin/auth/group/add/", name="leads")
    events = ["action.opened", "action.escalated", "action.expired"]
    add(cluster, "slack", new_url=receiver.url, group="leads", events=events)
    cluster.sql(
        """INSERT INTO consistency_rule (name, is_active, graph_id, action, field, comparison,
            value, "group", approvals, escalate_after, escalate_to, expires_in)
        VALUES ('r', true, 'plain', '', '', '>', '', 'clerks', 1, '1 hour', 'leads', '2 hours')"""
    )
    pause(cluster, "plain")
    for count in (1, 2):
        cluster.sql(
            """UPDATE consistency_pendingaction SET review_at = now(),
                created_at = created_at - interval '1 hour' WHERE graph_id = 'plain'"""
        )
        wait_for(lambda count=count: len(receiver.posts) == count)
    assert [post.json["text"].split(":")[0] for post in receiver.posts] == ["Escalated", "Expired"]


def test_run_webhook_needs_leave_for_a_private_address_and_follows_the_turn(cluster, receiver):
    thread, runs, url = cluster.new_thread(), cluster.sdk.runs, f"{receiver.url}/runs?t=hush"
    place = url.removeprefix("http://")
    for webhook in (url, "", place, f"ftp://{place}", f"http://a:b@{place}", "\0"):
        body = {"assistant_id": "refund", "input": {}, "webhook": webhook}
        reply = cluster.http.post(f"/threads/{thread}/runs", json=body)
        assert (reply.status_code, "webhook: " in reply.text) == (422, True)
    path = f"{DESTINATIONS}{cluster.sql('SELECT id FROM portal_destination')[0].id}/"
    allow = partial(cluster.operator.post, f"{path}change/", name="runs", is_active="on")

    # The worker checks too: this one is accepted while it is allowed, and sent when it is not.
    allow(allowed_networks="127.0.0.1")
    early = runs.create(thread, "refund", input={}, webhook=url, after_seconds=99)
    allow(allowed_networks="")
    runs.cancel(thread, early["run_id"])
    (refused,) = notices(cluster)
    assert (refused.status, receiver.posts) == ("failed", [])

    allow(allowed_networks="127.0.0.1")
    cluster.operator.post(f"{NOTICES}{refused.id}/change/")
    first = runs.create(thread, "refund", input={}, webhook=url)
    runs.join(thread, first["run_id"])
    cluster.operator.decide(thread, "approve")
    failing = cluster.new_thread()
    runs.wait(failing, "refund", input={"given": "no number"}, webhook=url, raise_error=False)

    assert [each.status for each in notices(cluster)] == ["delivered"] * 4
    verify = Webhook(secret_of(cluster, path)).verify
    bodies = [verify(post.body, post.headers) for post in receiver.posts]
    cancelled, paused, approved, failed = sorted(bodies, key=lambda body: body["timestamp"])
    assert (paused["run_id"], "__interrupt__" in paused["values"]) == (first["run_id"], True)
    assert (approved["status"], approved["values"]["done"][0][0]) == ("success", True)
    assert (cancelled["status"], cancelled["values"]) == ("interrupted", None)
    assert (failed["status"], failed["error"]["error"]) == ("error", "InvalidOperation")

    cluster.operator.post(f"{path}change/", name="r", allowed_networks="127.0.0.1")
    assert (
        cluster.http.post(f"/threads/{thread}/runs", json=body | {"webhook": url}).status_code
        == 403
    )


def test_destination_is_set_up_in_a_browser_and_keeps_its_secrets(cluster, receiver):
    operator = cluster.operator
    with chromium() as browser, admin_page(browser, cluster, operator) as page:
        page.goto(f"{DESTINATIONS}add/")
        page.get_by_label("Name").fill("ops")
        page.locator("select[name=channel]").select_option("webhook")
        page.get_by_label("URL").fill(f" {receiver.url}/hush ")
        assert not page.get_by_label("Recipients").is_visible()
        page.get_by_role("button", name="Save and continue editing").click()
        page.get_by_role("button", name="Send a test").click()
        page.get_by_role("button", name="Show the signing secret").click()
        old, path = page.locator("#secret").inner_text(), page.url.removesuffix("secret/")
    (notice,), (post,) = notices(cluster), receiver.posts
    assert Webhook(old).verify(post.body, post.headers)["type"] == "test"

    operator.post(f"{path}change/", name="ops", events=EVENTS, is_active="on", replaces_secret="on")
    operator.post(NOTICES, action="send_again", _selected_action=notice.id, index=0)
    notices(cluster)
    new, post = secret_of(cluster, path), receiver.posts[1]
    assert (new != old, post.path) == (True, "/hush")
    assert Webhook(new).verify(post.body, post.headers)

    viewer = Operator.with_permissions(cluster, "viewer", "view_destination", "view_notice")
    of_notice = f"{NOTICES}{notice.id}/change/"
    for forbidden in (f"{path}secret/", f"{path}test/", f"{path}change/", of_notice):
        assert viewer.post(forbidden).status_code == 403
    assert viewer.http.get(f"{DESTINATIONS}?secret__startswith=w").status_code == 400
    audited = operator.post("/admin/audit/", export="jsonl").text
    for event in ("destination.changed", "destination.secret_shown", "notice.resent"):
        assert event in audited
    pages = [DESTINATIONS, f"{path}change/", f"{path}history/", NOTICES, of_notice]
    shown = [
        who.http.get(each).raise_for_status().text for who in (operator, viewer) for each in pages
    ]
    assert not re.search("hush|whsec_", "".join([*shown, audited, cluster.log.read_text()]))


def test_notice_outlives_a_worker_killed_while_sending_it(cluster, receiver):
    receiver.replies = [HANG]
    path = add(cluster, "webhook", new_url=receiver.url)
    pause(cluster)
    wait_for(lambda: receiver.posts)
    cluster.kill(cluster.workers[-1])
    cluster.sql("UPDATE portal_notice SET due_at = due_at - interval '60 s'")  # Its lease.
    cluster.start_worker()

    (notice,) = notices(cluster)
    first, second = (each.headers for each in receiver.posts)
    assert first["webhook-id"] == second["webhook-id"]
    assert first["webhook-timestamp"] < second["webhook-timestamp"]
    assert Webhook(secret_of(cluster, path)).verify(receiver.posts[1].body, second)
    assert "its worker stopped" in cluster.operator.read(f"{NOTICES}{notice.id}/change/")


def test_run_webhook_in_the_manual_is_sent_and_verified(cluster, receiver):
    verify, create = code_in("docs/how-to/send-notices.md")
    ((client,),) = cluster.sql("SELECT min(id) FROM consistency_client")
    path = add(cluster, "runs", client=client, allowed_networks="127.0.0.1")
    create = re.sub('https://[^"]+', receiver.url, create).replace('"support"', '"plain"')
    exec(create.replace("{...}", "{}"), {"client": cluster.sdk, "thread": cluster.new_thread()})

    names = {"request": wait_for(lambda: receiver.posts)[0], "secret": secret_of(cluster, path)}
    exec(verify, names)

    assert "__interrupt__" in names["notice"]["values"]
