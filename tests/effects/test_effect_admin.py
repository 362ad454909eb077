"""The ledger's pages, and what other pages say that a thread has called."""

import re
import time

import httpx
import pytest
from playwright.sync_api import expect

from tests.effects.threads import OnWorker
from tests.support.browser import Operator, admin_page, all_at_once, chromium, text_of
from tests.support.manual import code_in
from tests.support.waiting import wait_for

LEDGER, RUNS = "/admin/effects/", "/admin/consistency/run/"
COPIES = """
INSERT INTO consistency_effect (client_id, thread_id, run_id, fence, kind, name, node, provider_key,
    arguments, ttl, sender, status, result, finished_at)
SELECT client_id, thread_id, run_id, fence, kind, %s, node, gen_random_uuid(), arguments, ttl,
    sender, CASE WHEN n %% %s = 0 THEN 'unknown' ELSE 'done' END, result, now()
FROM consistency_effect, generate_series(1, %s) AS n WHERE id = %s RETURNING id, status
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, rig):
    with admin_page(browser, rig, rig.operator) as page:
        yield page


def unknown(rig, graph="once"):
    thread = OnWorker(rig, graph, "lose")
    assert thread.run({"order": "<i>A1</i>"}).startswith("OutcomeUnknown")
    return thread, thread.effects()[0]


def listed(reply):
    return [int(each) for each in re.findall(r'href="/admin/effects/(\d+)/"', reply.text)]


def called_in(text):
    return re.findall(r"(\w+) done", text.partition("Called by this run")[2].partition("If the")[0])


@pytest.mark.parametrize(
    ("button", "result", "log"),
    [
        ("It happened", '{"log": ["found"]}', ["found", "charge-2"]),
        ("It did not happen: run it", "", ["charge-2", "charge-3"]),
    ],
)
def test_settled_run_continues_by_itself_ahead_of_queued_runs(page, rig, button, result, log):
    thread = OnWorker(rig, "once", "hold, then lose").start()
    wait_for(thread.calls)
    queued = thread.start({"order": "B2"}).last
    thread.release()
    assert thread.ending().startswith("OutcomeUnknown")
    refusal = rig.http.post(f"/threads/{thread.id}/runs", json={"assistant_id": "once"})
    assert (refusal.status_code, queued.status()) == (409, "pending")

    page.goto("/admin/")
    expect(page.get_by_role("link", name=re.compile(r"Effects [1-9]"))).to_be_visible()
    page.get_by_role("link", name=re.compile(r"[1-9]\d* Unknown outcomes")).click()
    page.get_by_role("link", name="charge").first.click()
    expect(page.get_by_role("row", name="order A1")).to_be_visible()
    expect(page.get_by_text(thread.calls("key")[0]).first).to_be_visible()
    page.get_by_label("Result, as JSON").fill(result)
    page.get_by_label("How you know").fill("Saw the statement.")
    page.get_by_role("button", name=button).click()

    expect(page.get_by_role("row", name=re.compile("admin decided.*statement"))).to_be_visible()
    assert queued.join()["log"] == log


@pytest.mark.parametrize("graph", ["once", "inside"])
def test_bad_result_settles_nothing_and_is_kept_for_correction(rig, graph):
    thread, effect = unknown(rig, graph)
    causes = {
        '{"lgo": []}': "no field 'lgo'. The nearest is 'log'.",
        '{"log": "x"}': "'log' takes a value of type list",
        "[1]": "is not of type 'object'",
        "{oops": "Invalid JSON",
        "": "Give the result as JSON",
    }
    for typed, cause in causes.items():
        reply = rig.operator.post(effect.path, verdict="done", answer=typed)
        assert (reply.status_code, cause in text_of(reply)) == (422, True), typed
        assert f"Result, as JSON {typed}" in text_of(reply)

    assert thread.statuses() == ["unknown"]
    assert "<i>" not in reply.text and "No reply <b>⟨U+0000⟩" in text_of(reply)


def test_of_racing_verdicts_one_stands(rig):
    thread, effect = unknown(rig)
    verdicts = [{"verdict": "done", "answer": "null"}, {"verdict": "not_done"}] * 3

    replies = all_at_once(lambda fields: rig.operator.post(effect.path, **fields), verdicts)

    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 5
    assert (thread.ending(), len(rig.sdk.runs.list(thread.id))) == ("success", 2)


def test_verdict_from_a_stale_page_does_not_settle_a_later_try(page, rig):
    thread = OnWorker(rig, "once", "lose", "lose")
    thread.run()
    page.goto(thread.effects()[0].path)
    assert thread.settle(False).startswith("OutcomeUnknown")

    page.get_by_role("button", name="It did not happen").click()

    expect(page.get_by_role("alert")).to_contain_text("tried again since you opened this page")
    assert (thread.statuses(), len(thread.calls())) == (["unknown"], 2)


def test_viewing_and_settling_each_need_their_permission(rig):
    thread, effect = unknown(rig)
    outsider = Operator.with_permissions(rig, "outsider", "view_run")
    viewer = Operator.with_permissions(rig, "viewer", "view_effect")
    settler = Operator.with_permissions(rig, "settler", "view_effect", "settle_effect")

    for path in (LEDGER, effect.path):
        replies = [httpx.get(rig.url + path), outsider.http.get(path), viewer.http.get(path)]
        assert [reply.status_code for reply in replies] == [302, 403, 200]
    assert effect.path not in outsider.http.get(thread.run_page()).text
    assert viewer.post(effect.path, verdict="not_done").status_code == 403
    assert "Settled by settler" in text_of(settler.post(effect.path, verdict="done", answer="{}"))
    assert "effect.settled effect" in rig.operator.read("/admin/audit/?q=settler")


def test_ledger_pages_through_unknown_outcomes_first_and_is_searchable(rig):
    thread, other = OnWorker(rig, "once"), OnWorker(rig, "once")
    thread.run(), other.run()
    (effect,) = thread.effects()
    copies = rig.sql(COPIES, "copy", 2, 130, other.effects()[0].id)
    found, link = [], ["?q=copy"]
    while link:
        reply = rig.operator.http.get(LEDGER + link[0].replace("&amp;", "&"))
        found += listed(reply)
        link = re.findall(r'href="([^"]*)">Next page', reply.text)

    def search(**params):
        return rig.operator.http.get(LEDGER, params=params)

    assert found == [row.id for row in sorted(copies, key=lambda r: (r.status, r.id), reverse=True)]
    for params in ({"q": thread.id}, {"q": effect.provider_key}, {"run": effect.run_id}):
        assert listed(search(**params)) == [effect.id]
    assert listed(search(q=thread.id, status="unknown")) == []
    assert [search(before="x").status_code, search(q="\0").status_code] == [400, 400]
    assert search(before=10**30, run=10**30).status_code in (200, 400)
    rig.sql("DELETE FROM consistency_effect WHERE name = 'copy'")


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_ledger_finds_an_old_effect_among_a_million(rig):
    (thread, effect), busy = unknown(rig), OnWorker(rig, "once")
    busy.run()
    rig.sql(COPIES.partition("RETURNING")[0], "many", 10**7, 10**6, busy.effects()[0].id)
    rig.sql("ANALYZE consistency_effect")
    searches = ["charge", thread.id, str(effect.provider_key)]

    for query in ["", "status=unknown", f"run={effect.run_id}", *(f"q={q}" for q in searches)]:
        started = time.monotonic()
        assert effect.id in listed(rig.operator.http.get(f"{LEDGER}?{query}"))
        print(f"measured: ?{query}: {time.monotonic() - started:.3f} s")
    rig.sql("DELETE FROM consistency_effect WHERE name = 'many'")


def test_retry_shows_what_the_run_called_and_erases_nothing(rig):
    thread = OnWorker(rig, "failing")
    assert thread.run().startswith("FileNotFoundError")
    chosen = {"action": "retry", "_selected_action": thread.last.row().id}
    confirmation = text_of(rig.operator.post(RUNS, index=0, **chosen))
    assert len(rig.sdk.runs.list(thread.id)) == 1
    for text in (confirmation, rig.operator.read(thread.run_page())):
        assert called_in(text) == ["charge", "pay", "ship"]
    thread.release()

    assert "1 run retried." in text_of(rig.operator.post(RUNS, is_confirmed="yes", **chosen))

    assert (thread.ending(), thread.calls()) == ("success", ["charge", "pay", "ship"])
    assert thread.statuses() == ["done"] * 3


def test_rolled_back_turn_is_replayed_and_erases_nothing(page, rig):
    thread = OnWorker(rig, "waiting").start()
    thread.reaches("waiting")
    page.goto(thread.run_page())
    page.get_by_text("Delete its steps as well").click()
    called = page.get_by_role("table", name="Called by this run")
    expect(called.get_by_role("row")).to_contain_text(["charge", "ship"])

    page.get_by_role("button", name="Cancel and roll back").click()

    expect(page.get_by_text("1 run rolled back.")).to_be_visible()
    assert (thread.ending(), thread.statuses()) == ("interrupted", ["done"] * 2)
    thread.release()
    assert (thread.run(), thread.log()) == ("success", ["charge-1", "ship-2"])


def test_rolled_back_answer_is_replayed(page, rig):
    thread = OnWorker(rig, "asks_then_waits")
    thread.run()
    thread.start(command={"resume": "yes"}).reaches("waiting")
    page.goto(f"{RUNS}?q={thread.last.id}")
    page.locator("input.action-select").check()
    page.locator("select[name=action]").select_option("roll_back")
    page.locator("button[name=index]").click()
    expect(page.get_by_role("row", name="charge done")).to_be_visible()

    page.get_by_role("button", name="Cancel and roll back").click()

    assert (thread.ending(), thread.log()) == ("interrupted", [])
    thread.release()
    assert (thread.resume(), thread.log(), thread.calls()) == ("success", ["charge-1"], ["charge"])


def test_fork_page_states_what_was_called_and_sends_again_only_what_is_ticked(page, rig):
    thread = OnWorker(rig, "booked_and_charged")
    for order in ("A1", "B2"):
        thread.run({"order": order})
    first = rig.sdk.threads.get_history(thread.id, limit=100)[-2]["checkpoint_id"]
    page.goto(f"/admin/threads/{thread.row().id}/fork/?checkpoint={first}")
    rows = page.get_by_role("table", name="Called after this step").get_by_role("row")
    expect(rows).to_have_text(
        [
            re.compile(rf'{name}\s+done\s+in turn {turn},.*order "{order}"', re.DOTALL)
            for turn, order in ((1, "A1"), (2, "B2"))
            for name in ("book", "charge")
        ]
    )

    page.get_by_label("Send charge again").first.check()
    page.get_by_role("button", name="Fork").click()

    expect(page.get_by_text("The thread was forked")).to_be_visible()
    assert thread.ending() == "success"
    assert thread.calls()[4:] == ["charge"]


@pytest.mark.parametrize("is_ticked", [False, True])
def test_continuing_after_an_edit_charges_again_only_if_that_is_ticked(page, rig, is_ticked):
    thread = OnWorker(rig, "booked_and_charged")
    thread.run()
    rig.sdk.threads.update_state(thread.id, {"note": "checked"}, as_node="book")
    page.goto(f"/admin/consistency/thread/{thread.row().id}/change/")

    page.get_by_label("Send charge again").set_checked(is_ticked)
    page.get_by_role("button", name="Continue").click()

    expect(page.get_by_text("The thread goes on")).to_be_visible()
    assert (thread.ending(), thread.calls()[2:]) == ("success", ["charge"] * is_ticked)


def test_repeating_effects_needs_the_right_to_steer(rig):
    thread = OnWorker(rig, "booked_and_charged")
    thread.run()
    rig.sdk.threads.update_state(thread.id, {"note": "checked"}, as_node="book")
    body, path = (
        {"assistant_id": thread.graph, "repeat_effects": True},
        f"/threads/{thread.id}/runs",
    )
    runner = Operator.with_permissions(rig, "runner", "view_thread", "change_run")
    key = {"x-api-key": rig.new_key("default", "run", "read")}

    ticked = runner.post(f"/admin/threads/{thread.row().id}/continue/", repeat="1")
    refused = rig.http.post(path, json=body, headers=key)

    assert (ticked.status_code, refused.status_code) == (403, 403)
    assert "repeat_effects" in refused.text
    rig.http.post(f"{path}/wait", json=body | {"config": thread.config}).raise_for_status()
    assert thread.calls() == ["book", "charge", "charge"]


def test_going_back_as_the_manual_shows(rig):
    thread = OnWorker(rig, "booked_and_charged")
    thread.run()
    shop = rig.sdk.assistants.create(thread.graph, thread.config)["assistant_id"]
    (code,) = code_in("docs/how-to/protect-effects.md", under="Send an effect again")
    exec(code.replace('"shop"', repr(shop)).replace('"quote"', '"book"'), manual := {})

    assert manual["correct_note"](rig.sdk, thread.id)["note"] == "Leave at the door"
    assert thread.calls() == ["book", "charge"]
    manual["charge_again"](rig.sdk, thread.id)
    assert thread.calls() == ["book", "charge", "charge"]
