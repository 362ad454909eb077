"""The audit log's hash chain and its exports."""

import asyncio
import csv
import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection, transaction

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.models import AuditEntry, AuditLink
from consistency.records.audit import chain, log
from consistency.records.audit.chain import BrokenChain, current_head, verify
from tests.support.holds import new_thread, sql

ENTRY, DETAIL, LINK = (f"consistency_audit{name}" for name in ("entry", "detail", "link"))


@pytest.fixture
def links(database, monkeypatch):
    """The three newest links, which are read in more than one batch."""
    monkeypatch.setattr(chain, "BATCH", 2)
    for amount in (1, 2, 3):
        log.record_with_orm("ann", "action.approved", f"action {amount}", amount=amount)
    return list(AuditLink.objects.order_by("-position")[:3])[::-1]


@contextmanager
def tampering(*statements):
    """As someone who can switch the triggers off. It is undone afterwards."""
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL session_replication_role = replica")
        for statement in statements:
            cursor.execute(statement)
        yield
        transaction.set_rollback(True)


def removal(link):
    return [
        f"DELETE FROM {table} WHERE {'id' if table == ENTRY else 'entry_id'} = {link.entry_id}"
        for table in (LINK, DETAIL, ENTRY)
    ]


def auditlog(*arguments):
    printed = io.StringIO(newline="")
    call_command("auditlog", *arguments, stdout=printed)
    return printed.getvalue()


@pytest.fixture(autouse=True)
def _commands_find_the_database(settings):
    settings.DATABASE_URL = "already connected"


@pytest.mark.parametrize("table", [ENTRY, LINK])
@pytest.mark.parametrize("verb", ["DELETE FROM {}", "TRUNCATE {} CASCADE", "UPDATE {} SET {} = ''"])
def test_database_refuses_to_change_the_log(links, table, verb):
    with pytest.raises(IntegrityError, match="immutable"), connection.cursor() as cursor:
        cursor.execute(verb.format(table, "actor" if table == ENTRY else "hash"))


@pytest.mark.parametrize(
    ("table", "change"),
    [
        *((ENTRY, f"{column} = 'x'") for column in ("actor", "event", "subject", "client")),
        *((ENTRY, f"{column} = 'x'") for column in ("thread_id", "detail_digest", "digest")),
        (ENTRY, "at = at + interval '1 microsecond'"),
        (LINK, "hash = sha256('')"),
        (DETAIL, "salt = 'x'"),
        (DETAIL, "data = 'unreadable'"),
        (DETAIL, f"data = '\\x{payloads.dump(b'{}').hex()}'"),
    ],
)
def test_any_altered_column_is_found_and_its_entry_named(links, table, change):
    key, link = "id" if table == ENTRY else "entry_id", links[1]
    with (
        tampering(f"UPDATE {table} SET {change} WHERE {key} = {link.entry_id}"),
        pytest.raises(CommandError, match=f"ntry {link.position} has been altered"),
    ):
        auditlog("verify")
    assert f"Head: {current_head()}" in auditlog("verify")


def test_removed_entry_is_found(links):
    for statements in (removal(links[1]), removal(links[1])[1:]):
        with tampering(*statements), pytest.raises(BrokenChain, match=f"{links[1].position} is m"):
            verify()
    with tampering(removal(links[2])[0]), pytest.raises(BrokenChain, match="not in the chain"):
        verify()


def test_cut_or_rewritten_end_is_found_only_with_a_head_kept_elsewhere(links):
    head = current_head()
    with tampering(*removal(links[2]), "SET LOCAL session_replication_role = origin"):
        assert verify()[0].position == head.position - 1
        with pytest.raises(CommandError, match=f"Entry {head.position} is missing"):
            auditlog("verify", "--head", str(head))
        log.record_with_orm("bob", "action.approved", "action 3")
        connection.check_constraints()  # Links it, as a commit would.
        assert verify()[0].position == head.position
        with pytest.raises(BrokenChain, match="rewritten"):
            verify(head)
    log.record_with_orm("bob", "action.approved", "action 4")
    assert "intact" in auditlog("verify", "--head", str(head))


def test_erased_detail_is_counted_and_breaks_nothing(links):
    head, erased = verify()
    with tampering(removal(links[1])[1]):
        assert verify() == (head, erased + 1)


def test_entry_outlives_its_thread(database):
    thread = new_thread()
    run_sync(log.record("ann", "action.rejected", "action 1", thread=thread))
    sql("DELETE FROM consistency_thread WHERE id = %s", thread)
    assert AuditEntry.objects.latest("id").thread_id == "thread"
    assert verify()[0] == current_head()


def test_concurrent_writers_leave_one_chain_with_no_trace_of_rollbacks(database):
    async def write(number):
        with suppress(ZeroDivisionError):
            async with postgres.transaction():
                await log.record("racer", "run.cancelled", f"run {number}")
                await log.record("racer", "run.retried", f"run {number}", ratio=1 / (number % 4))

    async def race():
        await asyncio.gather(*map(write, range(100)))

    def write_with_orm(_):
        for _ in range(25):
            log.record_with_orm("racer", "graph.paused", "graph")
        verify()  # While the others go on writing.
        connection.close()

    before = current_head()
    with ThreadPoolExecutor(4) as pool:
        others = pool.map(write_with_orm, range(4))
        run_sync(race())
        list(others)
    assert verify(before)[0].position == before.position + 75 * 2 + 100


def test_jsonl_export_can_be_verified_by_the_documented_recipe_and_is_itself_recorded(links):
    log.record_with_orm("zoë", "action.approved", "action 9", note="\0 \u2028 ü")
    head, hashed = current_head(), b""
    for row in map(json.loads, auditlog("export").splitlines()):
        of_detail = bytes.fromhex(row["detail_digest"])
        if row["detail"] is not None:  # Other tests erase threads.
            salted = bytes.fromhex(row["salt"]) + row["detail"].encode()
            assert hashlib.sha256(salted).digest() == of_detail
        fields = [row[name] for name in ("actor", "event", "subject", "client", "thread_id")]
        digest = hashlib.sha256(json.dumps(fields).encode() + of_detail).digest()
        since = datetime.fromisoformat(row["at"]) - datetime.fromtimestamp(0, UTC)
        time = (since // timedelta(microseconds=1)).to_bytes(8)
        hashed = hashlib.sha256(hashed + digest + time).digest()
        assert hashed.hex() == row["hash"]
    assert hashed == head.hash
    assert AuditEntry.objects.latest("id").event == "audit.exported"


def test_csv_export_holds_no_formula(database):
    shown = {
        "=1+1": "'=1+1",
        " @SUM(1)": "' @SUM(1)",
        "-2": "'-2",
        "\t+1": "'\t'+1",
        'a;"=1': "a;'\"=1",
        'a-b, "c"\nd': 'a-b, "c"\nd',
    }
    for text in shown:
        log.record_with_orm(text, "sheet.filled", text)
    exported = auditlog("export", "--format", "csv", "--event", "sheet")
    rows = list(csv.DictReader(io.StringIO(exported, newline="")))
    assert [row["actor"] for row in rows] == [row["subject"] for row in rows] == [*shown.values()]


def test_export_takes_whole_days(links):
    today = links[2].entry.at.date()
    found = ["export", "--search", " Action  3 "]
    assert auditlog(*found, "--since", str(today), "--until", str(today))
    assert not auditlog(*found, "--since", str(today + timedelta(1)))
    assert not auditlog(*found, "--until", "2020-01-01")


def test_account_commands_are_recorded(database, monkeypatch):
    monkeypatch.setattr("getpass.getpass", lambda **_: "a rare passphrase")
    quiet = {"stdout": io.StringIO()}
    call_command("createsuperuser", "--no-input", username="chief", email="c@shop.test", **quiet)
    call_command("changepassword", "chief", **quiet)
    with pytest.raises(CommandError, match="no user 'cheif'"):
        call_command("keys", "create", "shop", "--owner", "cheif")
    events = AuditEntry.objects.filter(subject="user chief").order_by("id")
    assert [each.event for each in events] == ["user.created", "user.password_changed"]
