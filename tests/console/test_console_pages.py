"""What the pages of threads, runs and graphs say, and what their forms do."""

import json
import re
import signal

import pytest

from tests.console.cases import CARD, RUNS, field_in
from tests.notices.receivers import receiving
from tests.support.browser import Operator, text_of
from tests.support.waiting import wait_for


def submit(admin, path, **fields):
    return admin.post(path, revision=field_in(admin.http.get(path), "revision"), **fields)


def test_sentence_says_what_the_thread_waits_for(admin, cases):
    asking, delayed = cases.start("interrupted", order="B-1"), cases.start("busy", after_seconds=99)
    admin.post("/admin/graphs/", pause="governed")
    paused = cases.start("busy", "governed")

    assert "It waits for someone to decide refund." in admin.read(asking.page)
    assert "when its run is due" in admin.read(delayed.page)
    assert "It waits for the graph governed to be resumed." in admin.read(paused.page)
    for case in delayed, paused:
        assert "1 run cancelled" in text_of(
            admin.post(case.page, action="cancel", run=case.run_key)
        )
    admin.post("/admin/graphs/", resume="governed")


def test_unknown_outcome_is_what_the_thread_waits_for_and_cannot_be_retried(admin, cases):
    (cases.world / "refunds").mkdir()
    case = cases.start("error")

    said = admin.read(case.page)

    assert "find out whether refund happened. Nothing is sent again" in said
    assert ("Settle it" in said, "Retry" in said) == (True, False)
    assert "Settle the effects" in admin.read("/admin/failures/")


def test_frozen_worker_is_named_and_its_tokens_so_far_are_shown_masked(admin, console, cases):
    (cases.world / "slow").touch()
    case = cases.start("busy", stream_mode=["messages-tuple", "updates"])
    wait_for(lambda: "refund wrote messages" in admin.read(case.page))
    assert "send_receipt Your card ********** is refunded" in wait_for(
        lambda: "is refunded" in (said := admin.read(case.page)) and said
    )

    console.workers[0].send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: "It is stuck at send_receipt: its worker" in admin.read(case.page))
        link = re.search(r'href="([^"]*)">Take it over now', admin.http.get(case.page).text)[1]
        assert "Take over?" in admin.read(link)
    finally:
        console.workers[0].send_signal(signal.SIGCONT)
        (cases.world / "slow").unlink()
    cases.wait(case, "idle")


def test_checkpoint_shows_its_state_its_diff_and_each_fields_writer(admin, cases):
    case = cases.start("idle")

    then = admin.read(f"{case.page}?checkpoint={cases.checkpoint_before(case, 'refund')}")

    assert "amount added by look_up 84" in then
    assert 'order by the input "A-1042"' in then
    assert '+ "content": "Delivered damaged. Paid 84 EUR."' in then
    assert "I have refunded" not in then
    assert "messages changed by send_receipt" in admin.read(case.page)
    assert admin.http.get(f"{case.page}?checkpoint=none").status_code == 404
    assert admin.http.get(f"{case.page}?before=soon").status_code == 400


def test_timeline_pages_hold_each_step_once_and_each_link_opens(admin, console, cases):
    case = cases.start("idle", "nested")
    for _ in range(3):
        console.sdk.runs.wait(case.thread, "nested", input={"order": "A-2"})
    links, query, pages = [], "", 0
    while query is not None:
        timeline = admin.http.get(case.page + query).text.partition('id="timeline"')[2]
        links += re.findall(r'href="\?[^"]*(checkpoint=[^"]*)#state', timeline)
        older = re.search(r'href="(\?[^"]*)#timeline">Older', timeline)
        query, pages = older and older[1], pages + 1

    stored = """SELECT 1 FROM consistency_checkpoint
        WHERE thread_id = %s AND (ns = '' OR source <> 'input')"""
    assert pages > 1
    assert len(links) == len(set(links)) == len(console.sql(stored, case.key))
    inner = next(each for each in links if "ns=" in each).replace("&amp;", "&")
    assert "by send_receipt" in admin.read(f"{case.page}?{inner}")


def test_edit_is_checked_and_the_thread_then_continues(admin, cases):
    case = cases.start("error", order="none")
    path = f"/admin/threads/{case.key}/edit/"
    seen = field_in(admin.http.get(path), "revision")
    for typed, why in [
        ("{order: 1}", "JSON"),
        ('{"ordre": "A-7"}', "ordre"),
        ('{"amount": "84"}', "amount must be of type int"),
        ('{"card_number": "**********"}', "its mask"),
    ]:
        refused = submit(admin, path, values=typed)
        assert refused.status_code == 422
        assert why in re.search(r'role="alert">(.*?)</p>', refused.text, re.DOTALL)[1]

    edited = submit(admin, path, values='{"order": "A-7"}')
    stale = admin.post(path, values='{"order": "A-8"}', revision=seen)

    assert "order changed by an edit" in text_of(edited)
    assert (stale.status_code, "A-8" in stale.text) == (409, True)
    admin.post(f"/admin/threads/{case.key}/continue/", revision=field_in(edited, "revision"))
    cases.wait(case, "idle")
    assert cases.values(case)["messages"][-1]["content"] == "The receipt is on its way."
    assert (cases.values(case)["order"], cases.refunds()) == ("A-7", ["84"])
    assert cases.audited(case)[-2:] == [
        ("admin", "thread.edit_requested"),
        ("admin", "thread.continued"),
    ]


def test_fork_shows_what_was_called_after_its_step_and_repeats_none_of_it(admin, cases):
    case = cases.start("idle")
    fork = f"/admin/threads/{case.key}/fork/?checkpoint="
    early, late = (fork + cases.checkpoint_before(case, n) for n in ("refund", "send_receipt"))
    shown = admin.http.get(early)
    assert "Called after this step refund done in turn 1" in text_of(shown)
    assert "Called after this step" not in admin.read(late)

    admin.post(early, revision=field_in(shown, "revision"))
    cases.wait(case, "idle")

    assert admin.post(early, revision=field_in(shown, "revision")).status_code == 409
    assert (cases.refunds(), cases.audited(case)) == (["84"], [("admin", "thread.forked")])


def test_even_a_superuser_cannot_edit_or_fork_round_a_policy(admin, console, cases):
    case = cases.start("interrupted", "governed", order="B-1")
    seen = console.http.get(f"/threads/{case.thread}/state").headers["etag"].strip('"')
    fork = f"fork/?checkpoint={cases.checkpoint_before(case, 'look_up')}"

    for path in "edit/", fork, "continue/":
        path = f"/admin/threads/{case.key}/{path}"
        reply = admin.post(path, revision=seen, values='{"amount": 1}', as_node="review")
        assert "polic" in text_of(reply)

    assert len(console.sql("SELECT 1 FROM consistency_run WHERE thread_id = %s", case.key)) == 1


def test_viewer_changes_nothing(console, cases):
    case, viewer = cases.failed(), Operator.in_groups(console, "watcher", "Viewer")
    paths = [f"/admin/threads/{case.key}/{page}/" for page in ("edit", "fork", "continue")]

    assert "Retry" not in viewer.read(case.page)
    for path in [*paths, case.page, "/admin/failures/", "/admin/graphs/support/"]:
        assert viewer.post(path, action="retry", run=case.run_key).status_code == 403, path


def test_runs_are_found_by_id_thread_and_metadata(admin, cases):
    case = cases.start("idle", metadata={"ticket": 4711, "desk": "north side", "card_number": CARD})
    other = cases.start("idle")

    def found(text):
        return set(
            map(
                int, re.findall(r"/run/(\d+)/change", admin.http.get(RUNS, params={"q": text}).text)
            )
        )

    texts = [case.run_id, f" {case.run_id[:8].upper()} ", case.thread[:13], "ticket=4711"]
    for text in [*texts, 'desk: "north side"']:
        assert found(text) == {case.run_key}, text
    assert found(other.thread) == {other.run_key}
    assert found("ticket=1") == found(f"card_number={CARD}") == found("x=NaN") == set()
    assert admin.http.get(RUNS, params={"graph": "\0"}).status_code == 400


def test_graph_page_has_figures_and_starts_one_run(admin, console, cases):
    cases.failed(graph="governed")
    cases.mend()
    path = "/admin/graphs/governed/"
    shown = admin.http.get(path)
    assert re.search(r"send_receipt \d+ [^A-Za-z]*(m?s [^A-Za-z]*m?s )?1 From its", text_of(shown))
    assert re.search(r"look_up [1-9]\d* [\d.]+ m?s", text_of(shown))
    names = {label: name for name, label in re.findall(r'for="id_(input-\d+)">(\w+)', shown.text)}
    form = {"client": 1, "thread_id": (thread := field_in(shown, "thread_id"))}
    typed = {"order": " B-9 ", "amount": "1200", "world": str(cases.world)}
    form |= {names[label]: text for label, text in typed.items()}

    assert admin.post(path, **form | {names["amount"]: "lots"}).status_code == 422
    assert "Started a run" in text_of(admin.post(path, **form))
    assert "No second one" in text_of(admin.post(path, **form))

    (run,) = console.sdk.runs.list(thread)
    assert console.sdk.runs.join(thread, run["run_id"])["order"] == "B-9"
    assert "run.started" in admin.read(f"/admin/audit/?q={thread}")
    (action,) = admin.waiting(thread)
    assert admin.post(action.path, verdict="approve").status_code == 403  # They asked for it.


def test_secret_is_on_no_page_and_survives_an_edited_approval(admin, console, cases):
    (cases.world / "down").touch()
    case = cases.start("interrupted", order="B-1", metadata={"card_number": CARD})
    (action,) = admin.waiting(case.thread)
    asking = admin.http.get(action.path)
    seen = {path: admin.http.get(path).text for path in (action.path, "/admin/inbox/", case.page)}
    assert action.path not in admin.http.get("/admin/inbox/?q=3333-98").text
    assert action.path in admin.http.get("/admin/inbox/?q=refund").text
    name = re.search(r'for="id_(edit-0-\d+)">payee.name', asking.text)[1]
    review = admin.post(action.path, verdict="approve", **{name: "Sam"})
    admin.post(
        action.path, verdict="approve", reviewed=field_in(review, "reviewed"), **{name: "Sam"}
    )
    cases.wait(case, "error")
    ((effect, run),) = console.sql(
        "SELECT id, run_id FROM consistency_effect WHERE thread_id = %s", case.key
    )
    entry = re.search(r"/admin/audit/\d+/", admin.http.get(f"/admin/audit/?q={case.thread}").text)[
        0
    ]
    checkpoint = f"?checkpoint={cases.checkpoint_before(case, 'send_receipt')}"

    for path in [
        *(action.path, case.page, case.page + checkpoint, "/admin/failures/", entry),
        *(f"/admin/effects/{effect}/", f"{RUNS}{run}/change/", f"{RUNS}{case.run_key}/change/"),
        *(f"/admin/threads/{case.key}/edit/", f"/admin/threads/{case.key}/fork/{checkpoint}"),
    ]:
        seen[f"later {path}"] = admin.http.get(path).text

    for path, text in (seen | {"review": review.text}).items():
        assert (CARD in text, "**********" in text) == (False, True), path
    exported = admin.post(f"/admin/audit/?q={case.thread}", export="jsonl").text
    assert [json.loads(line)["detail"] for line in exported.splitlines()] == [None]
    assert cases.values(case)["payee"] == {"name": "Sam", "card_number": CARD}


def test_result_that_outlives_its_thread_stays_masked_until_it_is_erased(admin, console, cases):
    first, second = cases.start("idle", "keyed"), cases.start("idle", "keyed")
    ((effect,),) = console.sql("SELECT id FROM consistency_effect WHERE thread_id = %s", first.key)

    console.sdk.threads.delete(first.thread)
    shared = admin.read(f"/admin/effects/{effect}/")
    console.sdk.threads.delete(second.thread)

    assert CARD not in shared
    assert "Refunded to **********." in shared
    assert "Result Erased with its thread." in admin.read(f"/admin/effects/{effect}/")


def test_secret_in_an_actions_name_is_masked_on_pages_and_in_notices(admin, cases):
    with receiving() as receiver:
        hook = {"name": "names", "channel": "webhook", "is_active": "on", "graph_id": "by_card"}
        hook |= {"new_url": receiver.url, "events": "action.opened"}
        admin.post("/admin/portal/destination/add/", **hook)
        case = cases.start("interrupted", "by_card", order="B-1")
        wait_for(lambda: receiver.posts)
    (action,) = admin.waiting(case.thread)
    seen = {path: admin.http.get(path).text for path in (action.path, "/admin/inbox/", case.page)}
    seen["notice"] = str(receiver.posts)
    chosen = f"{action.path.split('/')[-2]}.0"
    seen["claimed"] = admin.post("/admin/inbox/bulk/", verdict="claim", chosen=chosen).text
    seen["edited"] = admin.post(action.path, verdict="approve", **{"edit-0-0": "80"}).text
    seen["decided"] = admin.post(action.path, verdict="approve").text

    assert [place for place, text in seen.items() if CARD in text] == []
    assert all("refund **********" in text for text in seen.values())


def test_conversation_beside_an_unreadable_question_is_masked(admin, console, cases):
    case = cases.start("interrupted", order="B-1")
    (action,) = admin.waiting(case.thread)
    damage = "UPDATE consistency_pendingaction SET question = %s WHERE thread_id = %s"
    console.sql(damage, b"\xff\xff", case.key)

    shown = admin.read(action.path)

    assert "This question cannot be read" in shown
    assert (CARD in shown, "My card is **********." in shown) == (False, True)


@pytest.mark.parametrize(
    ("graph", "order"),
    [("stored", "long"), ("stored", "wrapped"), ("stored", "cut"), ("stored_inside", "A-1")],
)
def test_error_that_quotes_a_secret_which_a_node_fetched_is_masked(
    admin, console, cases, graph, order
):
    case, other = (cases.start("error", graph, order) for _ in range(2))
    paths = case.page, f"{RUNS}{case.run_key}/change/", "/admin/failures/"
    seen = {path: admin.read(path) for path in paths}
    for each in case, other:
        console.sdk.threads.delete(each.thread)

    assert all("in charge" in text for text in seen.values())
    assert [path for path, text in seen.items() if re.search("5500-6|7-1234", text)] == []


def test_secret_that_is_half_streamed_is_masked(admin, cases):
    for name in "slow", "stammer":
        (cases.world / name).touch()
    case = cases.start("busy", stream_mode=["messages-tuple"])
    said = wait_for(lambda: re.search(r"Your card (\S{10,})", admin.read(case.page)))
    (cases.world / "slow").unlink()
    cases.wait(case, "idle")

    assert said[1] == "**********"
