"""Secrets that are hard to find, and what finding them costs a list."""

import html
import re

import psycopg
import pytest

from consistency.base.values.codec import encode
from consistency.base.values.errors import UnstorableValue
from portal.masking import MASKED, Mask
from tests.console.cases import RUNS
from tests.support.browser import text_of
from tests.support.waiting import wait_for

# The starts and ends of the cards in `graphs/console.py` that no input holds.
PART_OF_A_CARD = re.compile("5500-6|7-1234|3400-8|9-0005")


def leaks(admin, *paths):
    pages = {path: admin.http.get(path).raise_for_status().text for path in paths}
    return [path for path, text in pages.items() if PART_OF_A_CARD.search(text)]


@pytest.fixture
def start(console, cases):
    """Its threads are deleted afterwards, since the lists are shared with other tests."""
    started = []

    def start(*arguments):
        started.append(cases.start(*arguments))
        return started[-1]

    yield start
    for case in started:
        console.sdk.threads.delete(case.thread)


@pytest.fixture
def reads_of_state(console):
    """Counts, in Postgres's own log, the statements about checkpoints that a request makes."""
    log = console.servers.postgres.log

    def log_statements(which):
        with psycopg.connect(console.database_url, autocommit=True) as connection:
            connection.execute(f"ALTER SYSTEM SET log_statement = '{which}'")
            connection.execute("SELECT pg_reload_conf()")
        wait_for(lambda: console.sql("SHOW log_statement") == [(which,)])

    def count(request):
        before = log.stat().st_size
        request()
        statements = log.read_bytes()[before:].split(b" LOG: ")
        # The sweep for lost runs comes twice a second, and so might be in every count.
        own = [each for each in statements if b"lone_crashes" not in each]
        return sum(bool(re.search(rb"consistency_(checkpoint|blob)", each)) for each in own)

    log_statements("all")
    # A worker's rarer upkeep may add some of its own.
    yield lambda request: min(count(request) for _ in range(3))
    log_statements("none")


def test_secret_in_an_answers_schema_is_masked_and_can_still_be_chosen(admin, cases, start):
    case = start("interrupted", "choosing")
    (action,) = admin.waiting(case.thread)

    assert leaks(admin, action.path, "/admin/inbox/", case.page) == []
    page = admin.http.get(action.path)
    assert '"card_number": { "type": "string", "default": "**********" }' in text_of(page)
    refused = admin.post(
        action.path, verdict="approve", answer='{"pay_to": 1}', answer_format="json"
    )
    assert "does not fit" in refused.text
    assert not PART_OF_A_CARD.search(refused.text)
    _, second, _ = map(html.unescape, re.findall(r'<option value="([^"]+)"', page.text))
    values = admin.decide(case.thread, "approve", **{"answer-0": second})
    assert values["payee"] == {"pay_to": "5500-6666-7777-1234"}


def test_secret_that_an_error_cuts_short_as_a_key_is_masked():
    mask, token = Mask(["token"]), "tok_" + "0123456789" * 8
    mask.learn({"token": token})

    with pytest.raises(UnstorableValue, match="tok_0123") as refused:
        encode({token: object()})

    assert "tok_0123" not in mask.text(str(refused.value))


def test_short_secret_is_masked_where_it_is_a_whole_word():
    mask = Mask(["pin", "cvv", "note"])
    mask.learn({"pin": "4711", "cvv": 123, "note": None})

    shown = mask.text("PIN '4711', code 123: None of order 47112")

    assert shown == f"PIN '{MASKED}', code {MASKED}: None of order 47112"


def test_secret_at_the_cut_of_a_long_name_is_masked(admin, start):
    case = start("interrupted", "choosing", "long name")
    (action,) = admin.waiting(case.thread)

    assert action.name.endswith("x5500-6666-")
    assert leaks(admin, action.path, "/admin/inbox/", case.page) == []


@pytest.mark.parametrize("order", ["long message", "long traceback"])
def test_secret_at_the_cut_of_a_long_error_is_masked(admin, start, order):
    case = start("error", "stored", order)
    run_page = f"{RUNS}{case.run_key}/change/"

    assert leaks(admin, case.page, run_page, "/admin/failures/") == []
    assert re.search(r"x\*{10} Traceback|Traceback \*{10}x", admin.read(run_page))


@pytest.mark.parametrize("field", ["log", "snapshotted"])
def test_secret_that_only_a_delta_channel_holds_is_masked(admin, start, field):
    case = start("error", "logged", field)
    run_page = f"{RUNS}{case.run_key}/change/"

    assert leaks(admin, case.page, run_page, "/admin/failures/") == []
    assert "The bank refused **********." in admin.read(run_page)


@pytest.mark.parametrize(("graph", "order"), [("stored", "long"), ("logged", "log")])
def test_longer_list_takes_no_more_statements(admin, start, reads_of_state, graph, order):
    counts = []
    for _ in range(2):
        start("error", graph, order)
        counts.append(reads_of_state(lambda: admin.read("/admin/failures/")))

    assert counts[0] == counts[1] > 0
    assert leaks(admin, "/admin/failures/") == []


def test_rolling_back_more_runs_takes_no_more_statements_to_confirm(admin, cases, reads_of_state):
    (cases.world / "slow").touch()
    running = [cases.start("busy") for _ in range(2)]
    wait_for(lambda: all("at send_receipt" in admin.read(case.page) for case in running))

    def confirm(chosen):
        reply = admin.post(RUNS, action="roll_back", _selected_action=[c.run_key for c in chosen])
        assert text_of(reply).count("refund done") == len(chosen)

    counts = reads_of_state(lambda: confirm(running[:1])), reads_of_state(lambda: confirm(running))
    (cases.world / "slow").unlink()
    for case in running:
        cases.wait(case, "idle")

    assert counts[0] == counts[1] > 0
