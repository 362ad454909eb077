"""The outbox and its delivery, in this process. Names are looked up in a fake resolver."""

import asyncio
import json
from datetime import UTC, datetime
from functools import partial

import pytest
from standardwebhooks import Webhook

from consistency.base.connections.loops import run_sync
from portal.admin.notices.destination_form import DestinationForm
from portal.notices import addresses, delivery, webhooks
from portal.notices.errors import NotDelivered
from portal.notices.models import Delivery, Destination, Notice, new_secret
from portal.notices.outbox import add_test_notice, resend
from portal.notices.wording import in_words, slack_message
from tests.notices.receivers import HANG, certified, receiving
from tests.support.holds import new_connection, sql
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture(autouse=True)
def _leave_nothing_due(database):
    yield
    Destination.objects.update(is_active=False)


def notice_to(receiver, count=1):
    destination = Destination.objects.create(name="hook", channel="webhook", url=receiver.url)
    for _ in range(count):
        add_test_notice(destination, "ann")
    return destination.notice_set.first()


def try_now(notice):
    """Make its next try without waiting, and return the seconds until the one after."""
    sql("UPDATE portal_notice SET due_at = now() WHERE id = %s", notice.id)
    assert run_sync(delivery.deliver_next(notice.destination_id))
    notice.refresh_from_db()
    return notice.due_at and (notice.due_at - datetime.now(UTC)).total_seconds()


def results(notice):
    return list(notice.deliveries.order_by("id").values_list("result", flat=True))


def test_failing_notice_is_retried_for_days_given_up_on_and_resent_under_one_id(receiver):
    notice, receiver.replies = notice_to(receiver), [503] * 12
    *pauses, last = [try_now(notice) for _ in range(11)]
    assert pauses == sorted(pauses)
    assert (sum(pauses) // 86400, last, notice.status) == (3, None, "failed")

    resend(Notice.objects.filter(id=notice.id), "ann")
    assert try_now(notice) < 6
    assert (try_now(notice), notice.status) == (None, "delivered")
    assert results(notice) == ["HTTP 503"] * 12 + ["HTTP 204"]
    assert len({(post.headers["webhook-id"], post.body) for post in receiver.posts}) == 1
    for post in receiver.posts:
        assert Webhook(notice.destination.secret).verify(post.body, post.headers)["type"] == "test"


def test_receiver_can_ask_for_a_pause_or_an_end_but_not_redirect(receiver):
    notice = notice_to(receiver)
    moved = (307, {"location": f"{receiver.url}/elsewhere"})
    receiver.replies = [(429, {"retry-after": "9" * 5000}), moved, 410]
    assert 3500 < try_now(notice) < 4000
    assert not run_sync(delivery.deliver_next(notice.destination_id))
    try_now(notice)
    assert (try_now(notice), notice.status) == (None, "failed")
    assert [post.path for post in receiver.posts] == ["/"] * 3


def test_racing_workers_send_each_notice_once_and_pass_over_a_locked_one(receiver):
    locked = notice_to(receiver, count=30)

    async def work():
        while await delivery.deliver_next(locked.destination_id):
            pass

    async def race():
        await asyncio.wait_for(asyncio.gather(*(work() for _ in range(4))), 20)

    with new_connection() as other, other.transaction():
        other.execute("SELECT FROM portal_notice WHERE id = %s FOR UPDATE", [locked.id])
        run_sync(race())
    ids = [post.headers["webhook-id"] for post in receiver.posts]
    assert len(ids) == len(set(ids)) == 29


def test_hanging_receiver_holds_up_no_other_and_a_switched_off_one_is_held(receiver):
    with receiving() as slow:
        slow.replies = [HANG] * 10
        notice_to(slow, count=10)
        run_sync(delivery.deliver_due_notices())
        wait_for(lambda: len(slow.posts) == delivery.LANES)
        held, quick = notice_to(receiver), notice_to(receiver)
        Destination.objects.exclude(url=slow.url).exclude(notice=quick).update(is_active=False)
        run_sync(delivery.deliver_due_notices())
        wait_for(lambda: results(quick) == ["HTTP 204"])
        assert (len(slow.posts), results(held)) == (delivery.LANES, [])
        Destination.objects.update(is_active=False)


def test_silent_receiver_times_out(receiver, monkeypatch):
    monkeypatch.setattr(delivery, "TIMEOUT", 0.1)
    notice, receiver.replies = notice_to(receiver), [HANG]
    assert try_now(notice)
    assert results(notice) == ["No answer in time."]


def test_overtaken_try_does_not_undo_a_delivery(receiver):
    notice, receiver.replies = notice_to(receiver), [HANG]
    run_sync(delivery.deliver_due_notices())
    wait_for(lambda: receiver.posts)
    try_now(notice)
    receiver.released.set()
    wait_for(lambda: results(notice) == ["HTTP 500", "HTTP 204"])
    assert Notice.objects.get(id=notice.id).status == "delivered"


def test_only_notices_that_finished_long_ago_are_forgotten(receiver):
    old, recent, waiting = (notice_to(receiver) for _ in range(3))
    try_now(old), try_now(recent)
    sql("UPDATE portal_notice SET created_at = created_at - interval '31 days'")
    sql("UPDATE portal_notice SET finished_at = created_at WHERE id = %s", old.id)
    run_sync(delivery.forget_old_notices())
    assert set(Notice.objects.filter(id__gte=old.id)) == {recent, waiting}
    assert not Delivery.objects.filter(notice=old.id)


def post_as_client(url, networks):
    signing = {"message_id": "msg_1", "secret": new_secret()}
    return run_sync(webhooks.post(url, b"{}", **signing, networks=networks))


@pytest.fixture
def resolver(monkeypatch):
    """Each look-up takes the next of its answers."""
    answers = []

    async def resolve(host):
        return answers.pop(0)

    monkeypatch.setattr(addresses, "resolve", resolve)
    return answers


@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_clients_url_reaches_a_private_address_only_if_allowed(receiver, resolver, address):
    post = partial(post_as_client, f"http://shop.test:{receiver.server_port}/hook?a=1")
    resolver += [[address], [address], ["127.0.0.1"]]
    for networks in ([], ["10.0.0.0/8"]):
        with pytest.raises(NotDelivered, match="no public address"):
            post(networks)
    assert not receiver.posts

    # The name exists nowhere else, so this went to the address that was checked.
    assert post(["127.0.0.1/32"]) == "HTTP 204"
    (seen,) = receiver.posts
    assert (seen.headers["host"], seen.path) == (f"shop.test:{receiver.server_port}", "/hook?a=1")


def test_certificate_is_checked_against_the_name(resolver, tmp_path, monkeypatch):
    server, client = certified("shop.test", tmp_path)
    monkeypatch.setattr(webhooks, "_tls", lambda: client)
    resolver += [["127.0.0.1"]] * 2
    with receiving(server) as secure:
        post = partial(post_as_client, networks=["127.0.0.1/32"])
        assert post(f"https://shop.test:{secure.server_port}") == "HTTP 204"
        with pytest.raises(Exception, match="Hostname mismatch"):
            post(f"https://other.test:{secure.server_port}")


def test_which_addresses_count_as_public():
    """Only sorted: nothing here connects."""
    private = """0.0.0.0 10.0.0.1 100.64.0.1 127.8.8.8 169.254.0.1 172.16.0.1 192.168.0.1 224.0.0.1
        255.255.255.255 :: ::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1
        fc00::1 fe80::1%1 fec0::1 ff0e::1""".split()  # noqa: SIM905
    public = ["11.0.0.1", "::ffff:11.0.0.1", "2600::1"]
    assert [each for each in private + public if addresses.is_allowed(each, [])] == public


def test_models_text_stays_text():
    text = "<!channel> @here &\r\nOpen: https://example.com\u202e"
    proposal = {"name": "pay", "description": text, "args": {"to": text}, "is_refused": False}
    data = dict.fromkeys(["url", "expires_at", "graph_id", "client", "thread_id"])
    data |= {"action_id": 1, "name": text, "groups": [], "approvals_needed": 0}
    body = json.dumps({"type": "action.opened", "data": data | {"proposals": [proposal] * 99}})
    headline, rest = in_words(body)
    assert headline.isprintable()
    assert {line[0] for line in rest.strip().splitlines()[:-1]} == {"|"}
    assert rest.endswith("Open the action to see all of it.")
    slack = json.loads(slack_message(body))["text"]
    assert "&lt;!channel&gt;" in slack
    assert not [each for each in ("<", "@here", "\u202e") if each in slack]


@pytest.mark.parametrize(
    ("typed", "recipients"),
    [
        (" a@x.org;\r\n b@x.org; ", ["a@x.org", "b@x.org"]),
        ('"Lee, Ann" <a@x.org>, b@x.org, a@x.org,', ["a@x.org", "b@x.org"]),
        ("a@x.org b@x.org", None),
        ("a@x.org, bob", None),
        ("a@x", None),
    ],
)
def test_recipients_are_read_as_typed_or_refused(typed, recipients):
    class Form(DestinationForm):
        class Meta:
            model, fields = Destination, ["name", "channel", "recipients"]

    form = Form({"name": "n", "channel": "email", "recipients": typed, "events": ["action.opened"]})
    assert form.is_valid() == bool(recipients), form.errors
    assert form.cleaned_data.get("recipients") == recipients
