"""The admin's other pages: keys, runs, threads and graphs."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import Operator, admin_page, settled, text_of
from tests.support.servers import with_path
from tests.support.waiting import wait_for

RUNS = "/admin/consistency/run/"
THREADS = "/admin/consistency/thread/"
CLIENTS = "/admin/consistency/client/"
KEYS = "/admin/portal/apikey/"


@pytest.fixture
def page(browser, pauses, operator):
    with admin_page(browser, pauses, operator) as page:
        yield page


def start_fragile(pauses, file, until, **options):
    """A run that fails while `file` is missing, and waits while it is empty."""
    runs, thread = pauses.sdk.runs, pauses.new_thread()
    run_id = runs.create(thread, "fragile", input={"given": str(file)}, **options)["run_id"]
    wait_for(lambda: runs.get(thread, run_id)["status"] == until)
    (row,) = pauses.sql("SELECT id, thread_id FROM consistency_run WHERE run_id = %s", run_id)
    return thread, row


def test_key_is_shown_once_works_within_its_scopes_and_stops_when_revoked(page, pauses):
    page.goto(f"{CLIENTS}add/")
    page.get_by_label("Name").fill("shop")
    page.get_by_role("button", name="Save", exact=True).click()
    page.goto(f"{KEYS}add/")
    page.locator("select[name=client]").select_option(label="shop")
    page.get_by_label("run: create threads").uncheck()
    with page.expect_response(lambda reply: reply.request.method == "POST") as created:
        page.get_by_role("button", name="Save", exact=True).click()
    secret = page.locator("#secret").inner_text()
    api = httpx.Client(base_url=pauses.url, headers={"x-api-key": secret})

    assert (api.get("/threads/none").status_code, api.post("/threads").status_code) == (404, 403)
    assert "no-store" in created.value.headers["cache-control"]
    elsewhere = [page.url, page.context.cookies(), pauses.log.read_text()]
    elsewhere += pauses.sql(
        "SELECT log::text, key::text FROM django_admin_log log, portal_apikey key"
    )
    page.reload()
    expect(page.get_by_text("No second key was made.")).to_be_visible()
    elsewhere.append(page.content())
    of_shop = "SELECT 1 FROM portal_apikey JOIN consistency_client AS c ON c.id = client_id"
    assert len(pauses.sql(f"{of_shop} WHERE c.name = 'shop'")) == 1
    page.get_by_role("link", name="Done").click()
    page.get_by_role("link", name=secret[:12]).click()
    assert secret not in str([*elsewhere, page.content()])

    page.get_by_label("run: create threads").check()
    page.get_by_role("button", name="Save and continue editing").click()
    expect(page.get_by_text("was changed successfully")).to_be_visible()
    assert api.post("/threads").status_code == 200
    page.get_by_role("button", name="Revoke").click()
    expect(page.get_by_text("1 key revoked.")).to_be_visible()
    assert api.get("/threads/none").status_code == 401


def test_failed_run_shows_why_and_is_retried_from_its_last_good_step(page, pauses, tmp_path):
    config = {"configurable": {"token": "top-secret"}}
    thread, _ = start_fragile(pauses, tmp_path / "file", "error", config=config)
    page.goto(f"{THREADS}?q={thread}")
    page.get_by_role("link", name=thread).click()
    page.get_by_role("listitem").filter(has_text="FileNotFoundError").get_by_role("link").click()
    page.wait_for_url(f"**{RUNS}**")
    expect(page.locator("pre")).to_contain_text("in needs_file")
    assert "top-secret" not in page.content()
    (tmp_path / "file").write_text("here")

    page.get_by_role("button", name="Retry").click()

    expect(page.get_by_text("1 run retried.")).to_be_visible()
    assert settled(pauses, thread)["done"] == ["start", "read"]


def test_running_run_is_cancelled(page, pauses, tmp_path):
    (tmp_path / "file").touch()
    thread, run = start_fragile(pauses, tmp_path / "file", "running")
    page.goto(f"{RUNS}{run.id}/change/")

    page.get_by_role("button", name="Cancel").click()

    expect(page.get_by_text("1 run cancelled.")).to_be_visible()
    settled(pauses, thread)
    assert pauses.sdk.runs.list(thread)[0]["status"] == "interrupted"


def test_bulk_actions_do_what_they_can_and_say_what_they_could_not(pauses, operator, tmp_path):
    (tmp_path / "empty").touch()
    started = [start_fragile(pauses, tmp_path / "file", "error") for _ in range(2)]
    started.append(start_fragile(pauses, tmp_path / "empty", "running"))
    chosen = {"_selected_action": [run.id for _, run in started], "index": 0}
    (tmp_path / "file").write_text("here")

    retried = text_of(operator.post(RUNS, action="retry", **chosen))
    cancelled = text_of(operator.post(RUNS, action="cancel", **chosen))

    assert "2 runs retried." in retried
    assert "1 run not retried. Only a failed run can be retried" in retried
    assert "1 run cancelled. 2 runs not cancelled. The run has already finished." in cancelled
    has_read = ["read" in settled(pauses, thread).get("done", []) for thread, _ in started]
    assert has_read == [True, True, False]


def test_paused_graph_starts_no_run_until_it_is_resumed(page, pauses):
    runs, thread = pauses.sdk.runs, pauses.new_thread()
    page.goto("/admin/graphs/")
    graph = page.get_by_role("listitem", name="refund", exact=True)
    graph.get_by_role("button", name="Pause").click()
    expect(graph).to_contain_text("paused")

    run = runs.create(thread, "refund", input={"done": []})
    runs.wait(pauses.new_thread(), "plain", input={"done": []})  # A later run has had its turn.
    page.reload()
    expect(graph).to_contain_text("0 running, 1 queued")
    graph.get_by_role("button", name="Resume").click()

    assert "__interrupt__" in runs.join(thread, run["run_id"])


def test_api_reference_is_for_staff_only(page, pauses):
    page.goto("/admin/")
    page.get_by_role("link", name="API reference").click()

    expect(page.get_by_text("Cancel Many")).to_be_visible()
    assert httpx.get(f"{pauses.url}/admin/api/openapi.json").status_code == 302


def test_each_page_needs_a_login_and_its_permission(pauses, operator, tmp_path):
    _, run = start_fragile(pauses, tmp_path / "file", "error")
    nobody = Operator.with_permissions(pauses, "nobody")
    details = [f"{RUNS}{run.id}/change/", f"{THREADS}{run.thread_id}/change/"]
    people = ["/admin/auth/user/", "/admin/auth/user/add/", "/admin/auth/group/add/"]

    for path in [
        "/admin/inbox/",
        "/admin/graphs/",
        RUNS,
        THREADS,
        CLIENTS,
        KEYS,
        *details,
        *people,
    ]:
        replies = [httpx.get(pauses.url + path), nobody.http.get(path), operator.http.get(path)]
        assert [reply.status_code for reply in replies] == [302, 403, 200], path
    assert "Inbox" not in nobody.read("/admin/")


def test_viewer_cannot_retry_pause_or_revoke(pauses, tmp_path):
    thread, run = start_fragile(pauses, tmp_path / "file", "error")
    viewer = Operator.with_permissions(pauses, "viewer", "view_run", "view_graph", "view_apikey")

    assert viewer.post(f"{RUNS}{run.id}/change/", action="retry").status_code == 403
    assert viewer.post("/admin/graphs/", pause="plain").status_code == 403
    viewer.post(RUNS, action="retry", _selected_action=run.id, index=0)
    viewer.post(KEYS, action="revoke", _selected_action=1, index=0)

    assert len(pauses.sdk.runs.list(thread)) == 1  # With the key that was to be revoked.


def test_even_a_superuser_cannot_add_edit_or_delete_what_holds_guarantees(
    pauses, operator, tmp_path
):
    thread, run = start_fragile(pauses, tmp_path / "file", "error")
    rows = {RUNS: run.id, THREADS: run.thread_id, CLIENTS: 1, KEYS: 1}

    for path, key in rows.items():
        assert operator.post(f"{path}{key}/delete/", post="yes").status_code == 403
        operator.post(path, action="delete_selected", _selected_action=key, post="yes")
    for path in (RUNS, THREADS):
        assert operator.post(f"{path}add/").status_code == 403
        operator.post(f"{path}{rows[path]}/change/", status="success")

    assert [each["status"] for each in pauses.sdk.runs.list(thread)] == ["error"]
    assert pauses.sdk.threads.get(thread)["status"] == "error"


def test_runs_cannot_be_filtered_by_their_hidden_order(operator):
    assert operator.http.get(RUNS, params={"order__contains": "74"}).status_code == 400
    assert operator.http.get(RUNS, params={"graph": "plain", "q": "1"}).status_code == 200


def test_database_outage_is_a_plain_503(pauses, operator):
    web = pauses.start_web(env={"DATABASE_URL": with_path(pauses.database_url, "missing")})

    reply = operator.http.get(f"{web.url}/admin/inbox/")
    pauses.kill(web)

    assert reply.status_code == 503
    assert "The database is unavailable" in text_of(reply)
