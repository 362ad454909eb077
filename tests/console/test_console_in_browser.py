"""An operator with nothing but Chromium."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.console.cases import CARD, RUNS
from tests.support.browser import admin_page, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, console, admin):
    with admin_page(browser, console, admin) as page:
        yield page


def test_batch_of_failed_runs_is_fixed_with_no_second_refund(page, cases):
    batch = [cases.failed(graph="nested") for _ in range(3)]
    cases.mend()
    other = cases.start("error", "nested", order="none")
    page.goto("/admin/")
    page.get_by_role("link", name="Failures").first.click()
    cause = page.get_by_role("region", name="ConnectionError in nested")
    expect(cause).to_contain_text("3 runs")
    cause.get_by_text("Traceback").first.click()
    expect(cause.locator("pre").first).to_contain_text("in send_receipt")

    cause.get_by_role("button", name="Retry all 3").click()
    expect(page.get_by_role("row", name="refund done")).to_have_count(3)
    page.get_by_role("button", name="Retry").click()

    expect(page.get_by_text("3 runs retried.")).to_be_visible()
    expect(cause).to_have_count(0)
    expect(page.get_by_role("region", name="LookupError in nested")).to_be_visible()
    for case in batch:
        cases.wait(case, "idle")
        assert cases.audited(case) == [("admin", "run.retried")]
    assert (len(cases.refunds()), cases.audited(other)) == (4, [])


def test_thread_page_follows_a_run_from_its_output_to_its_retry(page, cases):
    (cases.world / "slow").touch()
    case = cases.start("busy", stream_mode=["custom"])
    page.goto(case.page)
    expect(page.get_by_role("heading", name="It is running at send_receipt.")).to_be_visible()
    expect(page.get_by_role("log")).to_contain_text("Sending the receipt for **********")
    expect(page.locator(".il-here text")).to_have_text("send_receipt")
    assert CARD not in page.content()

    (cases.world / "slow").rename(cases.world / "down")
    expect(page.get_by_role("heading", name="failed at send_receipt")).to_be_visible()
    cases.mend()
    page.get_by_role("button", name="Retry").click()

    expect(page.get_by_role("heading", name="It has nothing to do")).to_be_visible()
    expect(page.get_by_role("listitem").filter(has_text="on its way")).to_be_visible()


def test_claiming_an_action_keeps_what_was_typed(page, admin, cases):
    (action,) = admin.waiting(cases.start("interrupted", order="B-1").thread)
    page.goto(action.path)
    page.get_by_text("Edit the arguments").click()
    page.get_by_label("payee.name").fill("Sam")
    page.get_by_label("payee.name").press("Enter")  # It must press no button.
    page.get_by_label("Comment").fill("Checked by phone")

    page.get_by_role("button", name="Claim").click()

    expect(page.get_by_role("button", name="Release")).to_be_visible()
    assert page.get_by_label("Comment").input_value() == "Checked by phone"
    assert page.get_by_label("payee.name").input_value() == "Sam"
    expect(page.get_by_label("payee.name")).to_be_visible()


@pytest.mark.soak
def test_traceback_keeps_its_place_and_selection_while_the_page_updates(page, cases):
    case = cases.failed()
    page.set_viewport_size({"width": 375, "height": 700})  # So that even short paths overflow.
    page.goto(case.page)
    page.get_by_text("Traceback", exact=True).click()
    traceback = page.locator(".il-traceback")
    traceback.select_text()
    scrolled = traceback.evaluate("pre => (pre.scrollLeft = 40, pre.scrollLeft)")
    # A region that differs from the server's is replaced, which shows that an update has come.
    outdate = "region => region.append(document.createElement('hr'))"

    page.locator("#aside").evaluate(outdate)
    cases.failed()
    expect(page.locator("#aside hr")).to_have_count(0)
    assert "in send_receipt" in page.evaluate("getSelection().toString()")

    page.locator("#standing").evaluate(outdate)
    cases.failed()
    expect(page.locator("#standing hr")).to_have_count(0)
    assert traceback.evaluate("pre => pre.scrollLeft") == scrolled > 0


def test_pages_are_accessible_and_fit_a_phone(browser, console, admin, cases):
    case = cases.failed()
    checkpoint = cases.checkpoint_before(case, "refund")
    paths = [
        case.page,
        f"/admin/threads/{case.key}/edit/",
        f"/admin/threads/{case.key}/fork/?checkpoint={checkpoint}",
        f"{RUNS}{case.run_key}/change/",
        "/admin/failures/",
        "/admin/graphs/support/",
    ]
    phone = {"viewport": {"width": 375, "height": 700}, "color_scheme": "dark"}
    with admin_page(browser, console, admin, bypass_csp=True, **phone) as page:
        for path in paths:
            page.goto(path)
            found = Axe().run(page, context=".il-page").response["violations"]
            assert [(each["id"], each["nodes"][0]["html"]) for each in found] == [], path
            assert page.evaluate("document.documentElement.scrollWidth") <= 375, path
