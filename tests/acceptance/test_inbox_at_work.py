"""Operators at work in the inbox: each kind of pause, edits, colleagues, roles and rules."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.browser import Operator, admin_page, settled, text_of
from tests.support.cluster import GRAPHS, Cluster
from tests.support.servers import Servers
from tests.support.waiting import wait_for

INBOX, RULES = "/admin/inbox/", "/admin/consistency/rule/"
PAY = {"messages": [{"role": "user", "content": "pay"}]}
# Well short of the time after which a page fetches itself again anyway.
PUSHED = 8000


@pytest.fixture(scope="module")
def cluster(servers, tmp_path_factory):
    with Cluster(servers, tmp_path_factory.mktemp("desk"), GRAPHS / "desk.json") as cluster:
        cluster.ann = Operator.in_groups(cluster, "ann", "Operator", "finance")
        cluster.bob = Operator.in_groups(cluster, "bob", "Operator", "finance")
        yield cluster


@pytest.fixture
def desk(cluster):
    """With an empty inbox."""
    cluster.sql(
        """UPDATE consistency_pendingaction SET status = 'superseded', closed_at = now()
        WHERE status = 'pending'"""
    )
    return cluster


@pytest.fixture(scope="module")
def page(browser, cluster):
    with admin_page(browser, cluster, cluster.ann) as page:
        yield page


@pytest.fixture(scope="module")
def bobs_page(browser, cluster):
    with admin_page(browser, cluster, cluster.bob) as page:
        yield page


def start(desk, graph, given=None):
    thread = desk.new_thread()
    desk.sdk.runs.wait(thread, graph, input=given or {"done": []})
    return thread


def refund(desk, customer="Sam", said=(), **policy):
    given = {"customer": customer} | ({"policy": policy} if policy else {})
    thread = start(desk, "refunds", {"given": given, "messages": list(said)})
    return thread, desk.ann.waiting(thread)[0].path


def open_first(page, desk, thread):
    page.goto(desk.ann.waiting(thread)[0].path)


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).click()


def listed(operator, query=""):
    return re.findall(r'customer: "(\w+)"', operator.read(INBOX + query))


def tool_results(values):
    return {each["name"]: each["content"] for each in values["messages"] if each["type"] == "tool"}


@pytest.mark.parametrize(
    ("graph", "buttons", "done"),
    [
        ("nested", ["Approve"], [True, "after"]),
        ("plain", ["Reject"], []),
        ("repeated", ["Approve", "Approve"], [True, True]),
        ("parallel", ["Approve", "Approve"], [["left", True], ["right", True]]),
        ("inbox", ["Reject"], [{"type": "ignore", "args": None}]),
        ("gate_after", ["Approve"], ["draft", "send"]),
        ("action_before", ["Reject"], []),
    ],
)
def test_one_click_decides_a_pause(page, desk, graph, buttons, done):
    thread = start(desk, graph)

    for button in buttons:
        open_first(page, desk, thread)
        press(page, button)
        values = settled(desk, thread)

    assert values["done"] == done
    assert not desk.ann.waiting(thread)


def test_edit_is_shown_as_it_was_read_and_its_effect_is_shown_afterwards(page, desk):
    said = [{"role": "user", "content": "My <b>kettle</b> broke."}]
    thread, path = refund(desk, said=said)
    page.goto(path)
    expect(page.get_by_text("My <b>kettle</b> broke.")).to_be_visible()

    page.keyboard.press("e")
    page.get_by_label("amount").fill("1,234")
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("1,234 can be read in two ways")
    for typed, read in [("12", "12"), ("1 234,50", "1234.50")]:
        page.get_by_label("amount").fill(typed)
        press(page, "Approve")
        expect(page.get_by_role("row", name=f"amount 19.90 {read}")).to_be_visible()
    assert desk.ann.waiting(thread)
    press(page, "Approve")
    page.get_by_role("link", name="See what came of it").click()

    expect(page.get_by_role("row", name="paid 1234.50")).to_be_visible()
    expect(page.get_by_role("row", name="amount 1234.50 was 19.90")).to_be_visible()
    assert settled(desk, thread)["done"][0] == ["Decimal('1234.50')", "ann", ""]


def test_answer_is_filled_in_from_the_schema(page, desk):
    thread = start(desk, "trip")
    open_first(page, desk, thread)

    page.get_by_label("seats").fill(" 2")
    page.get_by_label("budget").fill("1.200,50")
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("'cabin' is a required property")
    page.get_by_label("cabin").select_option("business")
    press(page, "Approve")

    answer = "Trip(seats=2, budget=Decimal('1200.50'), cabin='business', note=None)"
    assert settled(desk, thread)["done"] == answer


def test_one_call_of_a_batch_is_edited_and_another_refused(page, desk):
    thread = start(desk, "batched", PAY)
    open_first(page, desk, thread)

    page.get_by_text("Edit the arguments").click()
    page.get_by_role("group", name="pay").get_by_label("amount").fill("7")
    page.get_by_role("group", name="tip").get_by_label("Do not run").check()
    page.get_by_label("Comment").fill("No tips.")
    press(page, "Approve")
    press(page, "Approve")

    results = tool_results(settled(desk, thread))
    assert "paid 7" in results["pay"]
    assert "No tips." in results["tip"]


def test_keyboard_decides_call_after_call(page, desk):
    thread = start(desk, "per_call", PAY)
    page.goto(INBOX)

    for keys in (["j", "Enter"], ["a", "Enter"], ["c", *"rare", "Escape", "r", "Enter"]):
        with page.expect_navigation():
            for key in keys:
                page.keyboard.press(key)

    results = tool_results(settled(desk, thread))
    assert results["pay"] == "paid 5"
    assert "rare" in results["tip"]


@pytest.mark.parametrize(
    ("graph", "field", "typed", "in_state"),
    [("inbox", "to", "b@example.com", "'b@example.com'"), ("action_before", "amount", "99", "99}")],
)
def test_edits_reach_an_agent_inbox_request_and_a_gate(page, desk, graph, field, typed, in_state):
    thread = start(desk, graph)
    open_first(page, desk, thread)

    page.keyboard.press("e")
    page.get_by_label(field, exact=True).fill(typed)
    press(page, "Approve")
    press(page, "Approve")

    assert in_state in str(settled(desk, thread))


def test_bad_edit_does_not_hold_up_a_rejection(desk):
    thread, _ = refund(desk)

    values = desk.ann.decide(thread, "reject", comment="No.", **{"edit-0-0": "lots"})

    assert values["done"] == [["None", "ann", "No."]]


def test_list_and_count_follow_the_inbox_and_keep_the_selection(page, desk):
    first, _ = refund(desk, "First")
    page.goto(INBOX)
    page.get_by_role("checkbox").check()
    expect(page.locator("body.il-listening")).to_be_visible()

    refund(desk, "Second")
    expect(page.get_by_text('"Second"')).to_be_visible(timeout=PUSHED)
    expect(page.get_by_role("link", name="Inbox 2")).to_be_visible(timeout=PUSHED)
    expect(page.get_by_role("checkbox").first).to_be_checked()
    desk.bob.decide(first, "reject")
    expect(page.get_by_text('"First"')).to_have_count(0, timeout=PUSHED)
    expect(page.get_by_role("checkbox")).not_to_be_checked()


def test_two_operators_see_each_other_and_a_stale_approval_is_refused(page, bobs_page, desk):
    thread, path = refund(desk, group="finance", approvals=2, expires_in=7200)
    page.goto(path)
    bobs_page.goto(path)
    expect(page.get_by_text(re.compile(r"expires in 1\shour"))).to_be_visible()

    press(bobs_page, "Claim")
    expect(page.get_by_text("claimed by bob")).to_be_visible()
    bobs_page.get_by_text("Edit the arguments").click()
    bobs_page.get_by_label("amount").fill("15")
    press(bobs_page, "Approve")
    press(bobs_page, "Approve")
    expect(bobs_page.get_by_text("it needs 1 more")).to_be_visible()
    expect(page.get_by_text("1 of 2 approvals")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text("bob has edited this action")
    expect(page.get_by_role("row", name="amount 19.90")).to_be_visible()

    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("bob has edited this action")
    expect(page.get_by_role("row", name="amount 15 was 19.90")).to_be_visible()
    bobs_page.goto(path)
    press(page, "Approve")

    expect(bobs_page.get_by_role("heading", name="Approved by bob, ann")).to_be_visible()
    expect(bobs_page.get_by_role("row", name="paid 15")).to_be_visible()
    assert settled(desk, thread)["done"] == [["Decimal('15')", "bob, ann", ""], "paid 15"]


def test_enter_in_a_field_and_the_second_half_of_a_double_click_decide_nothing(page, desk):
    thread, path = refund(desk)
    page.goto(path)

    page.keyboard.press("e")
    page.get_by_label("amount").press("Enter")
    page.get_by_role("button", name="Approve").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    press(page, "Reject")

    assert settled(desk, thread)["done"] == [["None", "ann", ""]]


def test_bulk_decision_has_a_result_for_each_action(page, desk):
    plain, taken = refund(desk, "Plain")[0], refund(desk, "Taken")[0]
    refund(desk, "Large", approvals=2)
    refund(desk, "Legal", group="legal")
    _, edited = refund(desk, "Edited", approvals=2)
    page.goto(INBOX)

    page.get_by_role("button", name="Select all").click()
    press(page, "Approve selected")
    expect(page.get_by_role("row", name="customer Legal")).to_be_visible()
    desk.bob.decide(taken, "reject")
    edit = {"verdict": "approve", "edit-0-0": "900"}
    digest = re.search(r'name="reviewed" value="(\w+)"', desk.bob.post(edited, **edit).text)[1]
    desk.bob.post(edited, reviewed=digest, **edit)
    press(page, "Approve 5 actions")

    expect(page.locator("[data-row] .il-notice")).to_contain_text(
        [
            "Approved.",
            "bob has already rejected",
            "needs 1 more",
            "members of legal",
            "bob has edit",
        ]
    )
    assert settled(desk, plain)["done"][1] == "paid 19.90"


def test_filters_and_the_next_action_keep_to_what_is_mine(desk):
    ann = desk.ann
    old, first = refund(desk, "Old")
    _, claimed = refund(desk, "Bobs", expires_in=9000)
    refund(desk, "Legal", group="legal", expires_in=5000)
    _, signed = refund(desk, "Signed", approvals=2)
    _, last = refund(desk, "Ünal", group="finance")
    desk.bob.post(claimed, claim="take")
    ann.post(signed, verdict="approve")

    assert listed(ann, "?sort=newest") == ["Ünal", "Signed", "Legal", "Bobs", "Old"]
    assert listed(ann, "?sort=deadline") == ["Legal", "Bobs", "Old", "Signed", "Ünal"]
    assert listed(ann, f"?sort=deadline&after={claimed.split('/')[3]}") == ["Old", "Signed", "Ünal"]
    assert listed(ann, "?show=mine") == ["Old", "Ünal"]
    assert listed(desk.bob, "?show=claimed") == ["Bobs"]
    assert listed(ann, "?q=+üNAL+Refund&graph=refunds") == ["Ünal"]
    assert listed(ann, f"?q={old}") == ["Old"]
    for query in ("?graph=trip", "?q=%25", "?q=%00", "?client=x", "?show=x&after=²"):
        assert "No action matches" in ann.read(INBOX + query)
    assert "bob has already claimed" in text_of(ann.post(claimed, claim="take"))
    assert ann.http.get(f"{last}next/").url.path == first
    assert ann.post(first, verdict="approve", go_on="yes").url.path == last
    assert ann.post(last, verdict="approve", go_on="yes").url.path == INBOX
    assert listed(ann, "?show=closed")[:2] == ["Ünal", "Old"]


def test_each_role_can_do_its_own_work_and_no_more(desk):
    thread, path = refund(desk)
    viewer = Operator.in_groups(desk, "vic", "Viewer")
    outsider = Operator.in_groups(desk, "olga", "finance")
    chosen = {"chosen": f"{path.split('/')[3]}.0", "is_confirmed": "yes"}
    (group,) = desk.sql("SELECT id FROM auth_group WHERE name = 'Viewer'")
    admin = Operator.in_groups(desk, "ada", "Admin")

    assert "not decide it" in viewer.read(path)
    for page in (INBOX, f"{path}status/0/", "/admin/counts/inbox/", RULES):
        assert viewer.http.get(page).status_code == 200
        assert outsider.http.get(page).status_code == 403
    assert viewer.post(path, verdict="approve").status_code == 403
    assert viewer.post(path, claim="take").status_code == 403
    assert viewer.post(f"{INBOX}bulk/", verdict="approve", **chosen).status_code == 403
    for page in (f"{RULES}add/", "/admin/auth/user/", "/admin/portal/apikey/"):
        assert [each.http.get(page).status_code for each in (desk.ann, admin)] == [403, 200]
    assert admin.post(f"/admin/auth/group/{group.id}/change/", name="x").status_code == 403
    assert desk.ann.waiting(thread)


def test_rule_governs_what_is_waiting_and_its_changes_are_audited(desk):
    _, path = refund(desk)
    admin = Operator.in_groups(desk, "abe", "Admin")
    rule = {"name": "Large", "is_active": "on", "graph_id": "refunds", "approvals": 2}
    rule |= {"field": "amount", "comparison": ">", "value": "10,50", "expires_in": "1 day, 2h"}

    assert "Enter a span" in text_of(admin.post(f"{RULES}add/", **rule | {"expires_in": "2"}))
    saved = text_of(admin.post(f"{RULES}add/", **rule))
    assert "if amount > 10.50 2 approvals within 1 day 2 hours" in saved
    wait_for(lambda: "0 of 2 approvals" in admin.read(path))
    (row,) = desk.sql("SELECT id FROM consistency_rule")
    assert "10.50" in desk.ann.read(f"{RULES}{row.id}/change/")
    admin.post(f"{RULES}{row.id}/change/", **rule | {"approvals": 3})
    admin.post(RULES, action="delete_selected", _selected_action=row.id, post="yes")
    wait_for(lambda: "approvals" not in admin.read(path))

    entries = desk.sql(
        """SELECT event, data FROM consistency_auditentry
        JOIN consistency_auditdetail ON entry_id = id WHERE actor = 'abe' ORDER BY id"""
    )
    assert [(each.event, re.findall(rb'"approvals":(\d)', each.data)) for each in entries] == [
        ("rule.created", [b"2"]),
        ("rule.changed", [b"2", b"3"]),
        ("rule.deleted", [b"3"]),
    ]


def listen(url, operator, origin=None, topic="inbox"):
    cookie = {"Cookie": f"sessionid={operator.http.cookies['sessionid']}"} if operator else {}
    address = f"ws://{urlsplit(url).netloc}/admin/live/?topic={topic}"
    return connect(address, origin=origin or url, additional_headers=cookie, proxy=None)


def test_socket_needs_our_own_page_and_the_permission_for_as_long_as_it_is_open(desk):
    leaver = Operator.in_groups(desk, "lee", "Viewer")
    for operator, options in [
        (None, {}),
        (Operator.with_permissions(desk, "nobody"), {}),
        (leaver, {"origin": "http://127.0.0.1:1"}),
        (leaver, {"topic": "other"}),
    ]:
        with pytest.raises(InvalidStatus, match="403"):
            listen(desk.url, operator, **options)

    with listen(desk.url, leaver) as socket:
        _, path = refund(desk)
        assert socket.recv(20) == "inbox"
        desk.sql("UPDATE auth_user SET is_active = false WHERE username = 'lee'")

        def is_closed():
            desk.ann.post(path, claim="take")
            try:
                socket.recv(20)
            except ConnectionClosed:
                return True

        wait_for(is_closed)


@pytest.mark.soak
def test_pages_work_without_redis_and_are_live_again_when_it_is_back(browser, tmp_path):
    with Servers(tmp_path) as servers, Cluster(servers, tmp_path, GRAPHS / "desk.json") as desk:
        desk.ann = Operator(desk)
        first, path = refund(desk, "First")
        with admin_page(browser, desk, desk.ann) as page:
            page.clock.install()
            page.goto(INBOX)
            expect(page.locator("body.il-listening")).to_be_visible()

            servers.redis.stop()
            assert listed(desk.ann) == ["First"]
            assert "Approved: refund" in text_of(desk.ann.post(path, verdict="approve"))
            page.clock.fast_forward(15_000)
            expect(page.get_by_text("Nothing is waiting")).to_be_visible()

            servers.redis.start()
            wait_for(lambda: desk.redis().pubsub_channels("*inbox"), what="it subscribes again")
            assert settled(desk, first)["done"][1] == "paid 19.90"
            with listen(desk.url, desk.ann) as socket:
                refund(desk, "Second")
                assert socket.recv(20) == "inbox"
            expect(page.get_by_text('"Second"')).to_be_visible()
        assert "Traceback" not in desk.log.read_text()
