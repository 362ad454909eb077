"""An admin corrects the stored value on which a migration fails, on a graph with a policy."""

import html
import re

from playwright.sync_api import expect

from tests.support.browser import Operator, admin_page, chromium, settled, text_of
from tests.versions.served.payouts import (
    CARD,
    UNKNOWN_CARD,
    backfill_to_version_2,
    waiting_payout,
)

CORRECTIONS = """
SELECT position FROM consistency_auditlink JOIN consistency_auditentry AS entry
ON entry.id = entry_id WHERE event = 'state.corrected' AND thread_id = %s
"""


def form_of(admin, payout):
    """As a browser would send it, with each value's input by its label."""
    page = admin.http.get(f"{payout.page}correct/").raise_for_status().text
    inputs = re.findall(
        r'(?s)<label for="id_(value-\d+)">(.*?)</label>.*?>\n(.*?)</textarea>', page
    )
    sent = {name: html.unescape(text) for name, _, text in inputs}
    sent |= {"seen": re.search(r'name="seen" value="(\w+)"', page)[1], "reason": "A typing error"}

    def send(person=admin, **values):
        typed = {name: values[label] for name, label, _ in inputs if label in values}
        return person.post(f"{payout.page}correct/", **sent | typed)

    return send


def approve(cluster, person, payout):
    (action,) = person.waiting(payout.thread)
    revision = re.search(r'name="revision" value="(\d+)"', person.http.get(action.path).text)[1]
    reply = person.post(action.path, verdict="approve", revision=revision)
    assert reply.status_code == 200, text_of(reply)
    return settled(cluster, payout.thread)


def test_admin_corrects_a_value_and_the_action_starts_afresh(cluster, admin, tmp_path):
    payout = waiting_payout(cluster, "1O")
    colleague = Operator.in_groups(cluster, "colleague", "Operator")
    approve(cluster, colleague, payout)
    backfill_to_version_2(cluster, admin)

    with chromium() as browser, admin_page(browser, cluster, admin) as page:
        page.goto(payout.page)
        page.get_by_role("link", name="Correct a stored value").click()
        assert CARD not in page.content()
        page.get_by_label("amount").fill('"10"')
        page.get_by_label("Reason").fill("A letter for a digit")
        page.get_by_role("button", name="Save").click()
        expect(page.get_by_role("alert")).to_contain_text("amount: It must be of type int")
        page.screenshot(path=tmp_path / "correct.png", full_page=True)
        page.get_by_label("amount").fill("10")
        page.get_by_role("button", name="Save").click()
        expect(page.get_by_text("out of quarantine")).to_be_visible()
        page.screenshot(path=tmp_path / "thread.png", full_page=True)
        page.goto("/admin/audit/?event=state")
        page.get_by_role("link", name="state.corrected").first.click()
        expect(page.get_by_text("A letter for a digit").first).to_be_visible()
        page.screenshot(path=tmp_path / "audit.png", full_page=True)

    values = cluster.sdk.threads.get_state(payout.thread)["values"]
    assert values == {"amount": 1000, "card_number": CARD}
    page = admin.read(admin.waiting(payout.thread)[0].path)
    assert "because an admin has corrected" in page
    assert "colleague had approved it" in page
    # The colleague's approval is gone. Those of the old amount only make the node ask again.
    paid = [approve(cluster, person, payout).get("paid") for person in [admin, colleague] * 2]
    assert paid == [None, None, None, 1000]


def test_secret_is_replaced_unseen_and_a_refused_form_changes_nothing(cluster, admin):
    payout = waiting_payout(cluster, 5, UNKNOWN_CARD)
    backfill_to_version_2(cluster, admin)
    send, action = form_of(admin, payout), admin.waiting(payout.thread)
    operator = Operator.in_groups(cluster, "operator", "Operator")

    assert send(operator, card=f'"{CARD}"').status_code == 403
    for values, why in [
        ({}, "No value differs"),
        ({"amount": "6 euros"}, "Invalid JSON"),
        ({"card": '"**********1"'}, "its mask"),
        ({"amount": "6"}, "still would not fit"),
    ]:
        refused = send(**values)
        assert (refused.status_code, why in text_of(refused)) == (422, True)
        assert UNKNOWN_CARD not in refused.text
    assert cluster.sdk.threads.get_state(payout.thread)["values"]["amount"] == 5
    assert (admin.waiting(payout.thread), cluster.sql(CORRECTIONS, payout.thread)) == (action, [])

    assert "out of quarantine" in text_of(send(card=f'"{CARD}"'))
    assert "not quarantined" in text_of(send(card=f'"{CARD}"', amount="7"))
    values = cluster.sdk.threads.get_state(payout.thread)["values"]
    assert values == {"amount": 500, "card_number": CARD}
    (entry,) = cluster.sql(CORRECTIONS, payout.thread)
    audited = admin.read(f"/admin/audit/{entry.position}/")
    assert "A typing error" in audited and CARD not in audited and UNKNOWN_CARD not in audited
