"""The main job from end to end: the SDK starts a booking, and an operator decides in Chromium."""

import json
import re
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

from portal import bundled
from tests.support.browser import Operator, admin_page, settled
from tests.support.cluster import Cluster
from tests.support.manual import code_in


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    data = tmp_path_factory.mktemp("sandbox") / "record.db"
    command = [sys.executable, bundled.AGENTS / "sandbox/server.py", "--port", "0", "--data", data]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().split()[-1]) as client:
                yield client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def hotel(servers, provider, tmp_path_factory):
    config, env = bundled.AGENTS / "langgraph.json", {"SANDBOX_URL": str(provider.base_url)}
    with Cluster(servers, tmp_path_factory.mktemp("hotel"), config, env=env) as cluster:
        cluster.operator = Operator(cluster)
        yield cluster


@pytest.fixture
def page(browser, hotel):
    with admin_page(browser, hotel, hotel.operator) as page:
        yield page


def start_booking(hotel, guest):
    thread = hotel.new_thread()
    hotel.sdk.runs.wait(thread, "booking", input={"city": "Lisbon", "nights": 2, "guest": guest})
    return thread


def open_booking(page):
    page.goto("/admin/inbox/")
    page.get_by_role("link", name="book_hotel").click()


def press(page, button):
    page.get_by_role("button", name=button).click()
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()


def record_of(provider, guest):
    """The guest's bookings, and the amounts charged for them."""
    bookings = [each["id"] for each in provider.get("/bookings").json() if each["guest"] == guest]
    charges = provider.get("/charges").json()
    return len(bookings), [c["amount_cents"] for c in charges if c["booking_id"] in bookings]


def test_booking_approved_in_the_browser_is_booked_once_and_charged_once(browser, hotel, provider):
    thread = start_booking(hotel, "First guest")
    with admin_page(browser, hotel) as page:
        page.goto("/")
        page.get_by_label("Username").fill(hotel.login["username"])
        page.get_by_label("Password").fill(hotel.login["password"])
        page.get_by_role("button", name="Log in").click()
        page.get_by_role("link", name="1 Waiting for a decision").click()
        expect(page.get_by_role("link", name="Inbox 1")).to_be_visible()
        page.get_by_role("link", name="book_hotel").click()
        expect(page.get_by_text("for First guest, 178.00 EUR in total.").first).to_be_visible()
        expect(page.get_by_role("row", name="amount_cents 17800")).to_be_visible()
        assert record_of(provider, "First guest") == (0, [])

        press(page, "Approve")

    assert settled(hotel, thread)["status"] == "confirmed"
    assert record_of(provider, "First guest") == (1, [17800])


def test_lost_replies_still_leave_one_booking_and_one_charge(page, hotel, provider):
    thread = start_booking(hotel, "Unlucky guest")
    provider.post("/faults", json={"lose_replies": 1}).raise_for_status()

    open_booking(page)
    press(page, "Approve")

    assert settled(hotel, thread)["status"] == "confirmed"
    provider.post("/faults", json={"lose_replies": 0}).raise_for_status()
    outcomes = [call["outcome"] for call in provider.get("/calls").json()[-4:]]
    assert outcomes == ["acted", "repeat", "acted", "repeat"]
    assert record_of(provider, "Unlucky guest") == (1, [17800])


def test_rejection_books_nothing(page, hotel, provider):
    thread = start_booking(hotel, "Refused guest")

    open_booking(page)
    page.get_by_label("Comment").fill("Over budget.")
    press(page, "Reject")

    values = settled(hotel, thread)
    assert (values["status"], values["message"]) == ("rejected", "Over budget.")
    assert record_of(provider, "Refused guest") == (0, [])


def test_second_tab_is_told_who_decided_and_changes_nothing(page, hotel, provider):
    thread = start_booking(hotel, "Contested guest")
    stale = page.context.new_page()
    open_booking(page)
    open_booking(stale)
    press(page, "Approve")

    stale.get_by_role("button", name="Reject").click()

    expect(stale.get_by_role("alert")).to_contain_text("admin has already approved this action")
    expect(stale.get_by_role("heading", name="Approved by admin")).to_be_visible()
    expect(stale.get_by_role("button", name=re.compile("Approve|Reject"))).to_have_count(0)
    assert settled(hotel, thread)["status"] == "confirmed"
    assert record_of(provider, "Contested guest") == (1, [17800])


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("refund", ["refund"]),
        ("documents", []),
        ("writing", ["send"]),
        ("support", ["email_guest"]),
    ],
)
def test_how_to_runs(hotel, name, asked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".interlock").mkdir()
    up = {"url": hotel.url, "api_key": hotel.api_key}
    (tmp_path / ".interlock/up.json").write_text(json.dumps(up))
    names = {}
    exec(code_in("docs/tutorial/examples.md")[0], names)

    for step in code_in("docs/tutorial/examples.md", under=f"`{name}`"):
        if "client." in step:
            exec(step, names)
            waiting = [action.name for action in hotel.operator.waiting(names["thread"])]
            if waiting:
                hotel.operator.decide(names["thread"], "reject" if waiting == asked else "approve")

    assert (waiting, hotel.sdk.threads.get(names["thread"])["status"]) == (asked, "idle")
