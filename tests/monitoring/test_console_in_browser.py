"""In Chromium: a frozen worker's thread is fixed, and axe-core checks every page."""

import html
import re
from urllib.parse import urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.faults.rig import frozen
from tests.monitoring.watching import HeldRun
from tests.support.browser import admin_page, chromium

# Fragments are no pages, and history and deletion are Django's. The rest are in `BORROWED`.
SKIPPED = re.compile(r"/admin/(auth/|api/|password_change|logout|counts|.*/(history|delete)/)")
# Django's forms and Swagger UI, each with the last thing that its scripts draw.
BORROWED = {
    "/admin/auth/user/": "#result_list",
    "/admin/auth/user/add/": ".selector-chosen",
    "/admin/auth/user/1/change/": ".selector-chosen",
    "/admin/auth/user/1/password/": "#id_password1",
    "/admin/auth/group/": "#result_list",
    "/admin/auth/group/add/": ".selector-chosen",
    "/admin/password_change/": "#id_old_password",
    "/admin/api/": ".opblock",
}
AXE = Axe().axe_script
RUN_AXE = """async (options) =>
    (await axe.run({ resultTypes: ["violations"], ...options })).violations"""
# A hidden page does not update itself, and so replaces nothing while axe-core reads it.
HOLD_STILL = """() => {
    Object.defineProperty(document, "hidden", { value: true });
    for (const section of document.querySelectorAll("details")) section.open = true;
}"""
SET_THEME = """(theme) => {
    document.documentElement.classList.toggle("dark", theme === "dark");
    for (const transition of document.getAnimations()) transition.cancel();
}"""
QUARANTINE = """
INSERT INTO consistency_quarantine (thread_id, shape_id, error, message, traceback)
SELECT id, shape_id, 'StateMismatch', 'A field is missing.', '' FROM consistency_thread
WHERE thread_id = %s
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def test_an_operator_fixes_a_frozen_workers_thread(cluster, operator, browser, tmp_path):
    with admin_page(browser, cluster, operator) as page, HeldRun(cluster, "slow", tmp_path) as run:
        page.goto("/admin/locks/")
        lock = page.get_by_role("listitem", name=run.thread)
        expect(lock).to_contain_text("fetch_prices")
        with frozen(run.pid):
            run.release()
            expect(lock).to_contain_text("Its worker has been silent")  # Without a reload.
            page.get_by_role("link", name="Overview").click()
            page.get_by_role("link", name="1 Held by a silent worker").click()
            lock.get_by_role("link", name="Take over").click()
            page.get_by_label("Reason").fill("Frozen <b>since</b> the deploy")
            page.get_by_role("button", name="Take over").click()

            expect(page.get_by_text("No thread is locked")).to_be_visible()
            assert run.ending() == "success"
            page.get_by_role("link", name="Takeovers by operators").click()
            page.get_by_role("link", name="taken").first.click()
            expect(page.get_by_text("Frozen <b>since</b> the deploy").first).to_be_visible()

    for worker in cluster.workers:
        cluster.wait_for_worker(worker)
    first, second = run.callers()
    assert cluster.sdk.threads.get_state(run.thread)["values"]["worker"] == second != first


def one_page_of_each_kind(admin):
    """Follow the links from the overview. Paths that differ only in an id are of one kind."""
    due, seen = ["/admin/"], {"/admin/"}
    for path in due:
        reply = admin.http.get(path)
        assert reply.status_code == 200, path
        if reply.url.path != urlsplit(path).path or "html" not in reply.headers["content-type"]:
            continue
        yield path
        for link in map(html.unescape, re.findall(r'<a [^>]*href="(/admin/[^"#]*)', reply.text)):
            kind = re.sub(r"/[0-9a-f-]+(?=/)|(?<=/graphs/)\w+", "/N", urlsplit(link).path)
            kind = kind.replace("/N/change/", "/add/")  # The same form.
            if kind not in seen and not SKIPPED.match(link):
                seen.add(kind)
                due.append(link)


def serious_findings(page):
    """The theme, rule and element of each, with all sections open."""
    page.evaluate(HOLD_STILL)
    page.evaluate(AXE)
    findings = []
    for theme, options in ("light", {}), ("dark", {"runOnly": ["color-contrast"]}):
        page.evaluate(SET_THEME, theme)
        findings += [
            (theme, violation["id"], node["html"][:200])
            for violation in page.evaluate(RUN_AXE, options)
            if violation["impact"] in ("serious", "critical")
            for node in violation["nodes"]
        ]
    return findings


def test_axe_notices_faint_text_and_a_nameless_button(cluster, admin, browser):
    with admin_page(browser, cluster, admin) as page:
        page.goto("/admin/audit/")
        page.evaluate("""() => {
            const button = document.querySelector(".il-page button");
            button.style.color = "var(--color-base-800)";
            button.after(document.createElement("button"));
        }""")
        rules = {finding[:2] for finding in serious_findings(page)}

    assert rules == {("light", "button-name"), ("dark", "color-contrast")}


@pytest.mark.soak
def test_axe_finds_nothing_serious_in_light_or_dark(cluster, admin, browser, tmp_path):
    paid, waiting = cluster.new_thread(), cluster.new_thread()
    for thread in paid, waiting:
        cluster.sdk.runs.wait(thread, "refunds", input={"given": {"customer": "Sam"}})
    admin.decide(paid, "approve")
    cluster.sql(QUARANTINE, paid)
    cluster.sdk.crons.create("refunds", schedule="0 0 1 1 *", input={})
    findings = {}
    with admin_page(browser, cluster, admin) as page, HeldRun(cluster, "slow", tmp_path) as run:
        for path in one_page_of_each_kind(admin):
            page.goto(path)
            findings[path] = serious_findings(page)

    assert {"/admin/inbox/", "/admin/migrations/", run.take_over_path} <= findings.keys()
    assert not {path: found for path, found in findings.items() if found}


@pytest.mark.soak
def test_axe_finds_nothing_serious_on_the_pages_that_libraries_draw(cluster, admin, browser):
    with admin_page(browser, cluster) as page:
        page.goto("/admin/login/")
        findings = {"/admin/login/": serious_findings(page)}
    with admin_page(browser, cluster, admin) as page:
        for path, drawn in BORROWED.items():
            page.goto(path)
            page.wait_for_selector(drawn)
            findings[path] = serious_findings(page)

    assert not {path: found for path, found in findings.items() if found}
