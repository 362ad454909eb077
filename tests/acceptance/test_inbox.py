"""The inbox as a page: what it shows, and to whom."""

import re

from playwright.sync_api import expect

from tests.support.browser import Operator, admin_page, settled


def ask(pauses, operator, question):
    thread = pauses.new_thread()
    pauses.sdk.runs.wait(thread, "plain", input={"given": question})
    return thread, operator.waiting(thread)[0].path


def test_model_text_is_only_text_and_hidden_characters_are_spelt_out(browser, pauses, operator):
    markup = "<img src=x onerror=missing()>{{ 7 }}"
    question = {"action": f"pay\0{markup}", markup: "10\u202e00\0\x1b", "note": "café"}
    thread, path = ask(pauses, operator, question)

    with admin_page(browser, pauses, operator) as page:
        page.goto("/admin/inbox/?sort=newest")
        page.get_by_role("link", name=f"pay\N{SYMBOL FOR NULL}{markup}").click()
        row = page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=markup))
        expect(row).to_contain_text("10⟨U+202E⟩00⟨U+0000⟩⟨U+001B⟩")
        expect(page.get_by_role("row", name="note café")).to_be_visible()
        page.get_by_text("Raw JSON").click()
        expect(page.get_by_text(r'"10\u202e00\u0000\u001b"').first).to_be_visible()
        expect(page.locator("img")).to_have_count(0)

        page.get_by_label("Answer").fill("{oops")
        page.get_by_label("JSON").check()
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_role("alert")).to_contain_text("Invalid JSON")
        expect(page.get_by_label("Answer")).to_have_value("{oops")
        page.get_by_label("Text, exactly as typed").check()
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_text(f"Approved: pay\N{SYMBOL FOR NULL}{markup}")).to_be_visible()

    assert settled(pauses, thread)["done"] == ["{oops", "after"]
    assert 'What the graph was told "{oops"' in operator.read(path)


def test_unreadable_question_breaks_no_page_and_cannot_be_approved(pauses, operator):
    thread, path = ask(pauses, operator, "Soon unreadable")
    key = int(path.split("/")[-2])
    pauses.sql(r"UPDATE consistency_pendingaction SET question = '\x01c1' WHERE id = %s", key)

    assert "This question cannot be read" in operator.read("/admin/inbox/?sort=newest")
    assert "This question cannot be read" in operator.read(path)
    assert operator.post(path, verdict="approve").status_code == 409
    pauses.sdk.runs.wait(thread, "plain", input={"given": "Readable"})
    assert operator.decide(thread, "approve")["done"] == [True, "after"]


def test_pages_hold_every_open_action_once_oldest_first(pauses, operator):
    thread, path = ask(pauses, operator, "One of many")
    pauses.sql(
        """INSERT INTO consistency_pendingaction
            (thread_id, asked_by_id, interrupt_id, kind, name, question)
        SELECT thread_id, asked_by_id, n, kind, name, question
        FROM consistency_pendingaction, generate_series(1, 60) AS n WHERE id = %s""",
        int(path.split("/")[-2]),
    )
    waiting = pauses.sql("SELECT id FROM consistency_pendingaction WHERE status = 'pending'")

    listed, link = [], ""
    while link is not None:
        page = operator.http.get(f"/admin/inbox/{link}").text
        listed.append([int(key) for key in re.findall(r'href="/admin/inbox/(\d+)/"', page)])
        link = next(iter(re.findall(r'href="([^"]+)">Next page', page)), None)
    operator.post(path, verdict="reject")
    settled(pauses, thread)

    assert len(listed[0]) == 50
    assert [key for keys in listed for key in keys] == sorted(row.id for row in waiting)


def test_deciding_takes_only_the_inboxs_two_permissions(pauses, operator):
    thread, path = ask(pauses, operator, "Who may?")
    clerk = Operator.with_permissions(pauses, "clerk", "view_pendingaction", "decide_pendingaction")

    assert clerk.decide(thread, "approve", comment="Fine.")["done"] == [True, "after"]
    assert re.search("Approved by clerk .* Fine.", operator.read(path))
