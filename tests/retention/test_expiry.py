"""Retention, with the worker's code in this process. Time passes by moving a thread's rows back."""

import asyncio
import operator
import uuid
from datetime import timedelta
from typing import Annotated

import pytest
from asgiref.sync import sync_to_async
from django.core.management import call_command
from django.db import connections
from langgraph.channels.delta import DeltaChannel
from pydantic import ValidationError

from consistency import AddField, ConvertField, idempotent_node, versioned
from consistency.approvals.actions import open_actions
from consistency.base import payloads
from consistency.base.errors import Conflict
from consistency.operations.decide import Operator, approve
from consistency.records.threads.request_keys import RequestKey
from portal.access.models import ApiKey
from portal.graphs.catalog import Catalog
from portal.graphs.options import Options
from portal.management import output
from portal.management.commands import expire as expire_command
from portal.retention import sweep
from portal.schedules.models import Cron
from tests.graphs import pauses
from tests.support.holds import extend, new_connection, noise, sql
from tests.threads.test_erasing import DESTINATION, tables_with, verified
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

ALL_BUT_THREADS = {"history_days": 1, "run_days": 1, "effect_days": 1, "migration_days": 1}
EVERYTHING = ALL_BUT_THREADS | {"thread_days": 1}
TIMES = {
    "run": ["finished_at"],
    "effect": ["created_at", "finished_at", "expires_at"],
    "statemigration": ["created_at"],
    "requestkey": ["created_at"],
}
TABLES = [*TIMES, "checkpoint", "pendingwrite", "blob", "effectuse", "pendingaction", "quarantine"]


def age(thread, days=10):
    own = ["created_at", "updated_at", "state_updated_at", "pruned_at"]
    for table, columns in (TIMES | {"thread": own}).items():
        moves = ", ".join(f"{each} = {each} - interval '{days} days'" for each in columns)
        key = "id" if table == "thread" else "thread_id"
        sql(f"UPDATE consistency_{table} SET {moves} WHERE {key} = %s", thread.key)
    return thread


def counts(thread):
    return {table: thread.count(table) for table in TABLES}


def exists(thread):
    return bool(sql("SELECT 1 FROM consistency_thread WHERE id = %s", thread.key))


def set_ttl(thread, days, strategy="delete"):
    statement = "UPDATE consistency_thread SET ttl = %s, ttl_strategy = %s WHERE id = %s"
    sql(statement, timedelta(days), strategy, thread.key)


async def add_key(thread):
    key = RequestKey(thread.row.client_id, str(uuid.uuid4()), b"digest")
    await key.earlier_use()
    await key.record(thread.key, thread.last.id)
    return key


async def expire(*threads, dry_run=False, request_key_days=None, **limits):
    """Limits for these threads' graphs only, since other tests share the database."""
    options = Options.model_validate(
        {
            "retention": {"request_key_days": request_key_days},
            "graphs": {thread.name: {"retention": limits} for thread in threads},
        }
    )
    report = await sweep.expire(options, dry_run=dry_run)
    assert not report.failures
    return dict(+report.counts)


def pay(state):
    return {"done": ["paid"]}


def paying(*more, node=pay, **options):
    return pauses.chain(("pay", idempotent_node(["given"], **options)(node)), *more)


async def finished(turns=2, graph=None):
    thread = Thread(graph or paying())
    for turn in range(turns):
        assert await thread.run({"given": turn}) is None
    return age(thread)


async def test_nothing_goes_unless_configured_due_and_for_real():
    thread, other = await finished(), await finished()
    before = counts(thread)

    assert await expire(thread) == {}
    assert await expire(thread, **dict.fromkeys(EVERYTHING, 11)) == {}
    due = await expire(thread, dry_run=True, **EVERYTHING)
    assert due == {"threads": 1, "histories": 1, "effect records": 2}
    assert counts(thread) == before

    assert await expire(thread, **EVERYTHING) == {"threads": 1, "effect records": 2}
    assert (exists(thread), exists(other)) == (False, True)


async def test_command_counts_and_then_deletes(tmp_path, monkeypatch, settings, capsys):
    thread = await finished()
    options = Options.model_validate({"graphs": {thread.name: {"retention": {"thread_days": 1}}}})
    for module in (expire_command, output):
        monkeypatch.setattr(
            module, "catalog", lambda: Catalog(path=tmp_path, graphs={}, options=options)
        )
    settings.DATABASE_URL = "set by the fixture"

    await asyncio.to_thread(call_command, "expire", "--dry-run")
    assert exists(thread) and " 1  threads\n" in capsys.readouterr().out
    await asyncio.to_thread(call_command, "expire")
    assert not exists(thread) and " 1  threads\n" in capsys.readouterr().out


async def test_graph_replaces_only_the_limits_that_it_names():
    exempt, other = age(await finished(), 20_000), age(await finished(), 20_000)
    given = {
        "retention": {"thread_days": 15_000, "history_days": 15_000},
        "graphs": {exempt.name: {"retention": {"thread_days": None}}},
    }
    await sweep.expire(Options.model_validate(given))
    assert (exempt.count("checkpoint"), exists(other)) == (1, False)


@pytest.mark.parametrize("days", [0, -1, "7", True, float("nan"), 1e9])
def test_limit_that_is_no_number_of_days_is_refused(days):
    with pytest.raises(ValidationError, match="run_days"):
        Options.model_validate({"retention": {"run_days": days}})


async def test_threads_in_use_keep_everything_and_carry_on():
    started, release = asyncio.Event(), asyncio.Event()

    async def waits(state):
        if state["given"] == "wait":
            started.set()
            await release.wait()

    def lost(state):
        if state["given"] == "lost":
            raise TimeoutError

    running = await finished(graph=paying(waits))
    await running.send({"given": "wait"})
    work = asyncio.create_task(running.work())
    await started.wait()
    queued, quarantined, asked, gated = [await finished() for _ in range(4)]
    await queued.send({"given": "later"})
    unsettled = await finished(graph=paying(node=lost))
    assert (await unsettled.run({"given": "lost"})).startswith("OutcomeUnknown")
    quarantined.deploy(graph_of(state(other=int), {"pay": pay}))
    assert await quarantined.run({"other": 1}) and quarantined.count("quarantine")
    asked.deploy(versioned(paying(pauses.review), {1: []}))
    await asked.run({"given": 5})
    await gated.run({"given": 5}, interrupt_after=["pay"], interrupt_before=["pay"])
    threads = [running, queued, unsettled, quarantined, asked, gated]
    for thread in threads:
        await add_key(thread)
        age(thread)
    before = list(map(counts, threads))

    assert await expire(*threads, request_key_days=1, **EVERYTHING) == {}
    for strategy in ("delete", "keep_latest"):
        for thread in threads:
            set_ttl(thread, 1, strategy)
        assert await expire() == {}

    assert list(map(counts, threads)) == before
    for thread in threads:
        sql("UPDATE consistency_thread SET ttl = NULL WHERE id = %s", thread.key)
    release.set()
    await work
    assert await gated.run() is None
    assert (await gated.values())["done"] == ["paid"] * 3


async def test_failed_turn_keeps_what_its_retry_needs():
    calls = []

    def fragile(state):
        calls.append(state["given"])
        assert calls != [0, 1]

    thread = await finished(1, paying(fragile))
    assert await thread.run({"given": 1})

    assert await expire(age(thread), **ALL_BUT_THREADS) == {}
    assert await thread.retry() is None


async def test_thread_that_is_used_after_it_was_found_stays(monkeypatch):
    thread, remove = await finished(), sweep._remove

    async def overtaken(*arguments):
        await thread.run({"given": "just now"})
        return await remove(*arguments)

    monkeypatch.setattr(sweep, "_remove", overtaken)
    assert await expire(thread, thread_days=1) == {}
    assert exists(thread)


async def test_locked_thread_is_passed_over_and_sweeps_share_the_work(monkeypatch):
    monkeypatch.setattr(sweep, "PAGE_SIZE", 3)
    threads = [await finished(3, pauses.chain(pay)) for _ in range(4)]
    with new_connection() as other, other.transaction():
        other.execute("SELECT FROM consistency_thread WHERE id = %s FOR SHARE", [threads[0].key])
        await asyncio.gather(*(expire(*threads, run_days=1) for _ in range(3)))
        await expire(*threads, run_days=1)
    assert [thread.count("run") for thread in threads] == [3, 1, 1, 1]


async def test_own_ttl_replaces_the_graphs_limits():
    short, long, pruned = threads = [await finished() for _ in range(3)]
    set_ttl(short, 1), set_ttl(long, 30), set_ttl(pruned, 1, "keep_latest")

    assert await expire() == {"threads by their ttl": 1, "histories by their ttl": 1}
    assert await expire(*threads, thread_days=1, history_days=1) == {}

    assert not exists(short)
    assert (long.count("checkpoint"), pruned.count("checkpoint")) == (6, 1)


async def test_decisions_outlive_run_expiry_and_a_clients_ttl():
    thread = Thread(pauses.refund)
    for _ in range(2):
        await thread.run({"given": "5"})
        (action,) = await open_actions(thread.key)
        await approve(action.id, Operator(1, "operator", frozenset()))
        await thread.work()
    set_ttl(age(thread), 1)

    assert await expire(thread, run_days=1) == {}
    assert await expire(thread, thread_days=1) == {"threads": 1}


async def test_effect_and_its_thread_stay_while_its_key_holds():
    calls = []
    graph = paying(node=lambda state: calls.append(1), ttl=timedelta(days=15))
    thread = await finished(1, graph)

    assert await expire(thread, thread_days=1, effect_days=1) == {}
    await thread.run({"given": 0})
    assert calls == [1]
    assert await expire(age(thread), effect_days=1) == {"effect records": 1}


async def test_shared_effect_stays_while_another_thread_is_paused_on_it():
    first = await finished(1, paying(scope="global", ttl=timedelta(days=15)))
    second = Thread(paying(pauses.ask, scope="global"), first.name)
    sql("UPDATE consistency_thread SET thread_id = 'first' WHERE id = %s", first.key)
    move = "UPDATE consistency_thread SET client_id = %s WHERE id = %s"
    sql(move, first.row.client_id, second.key)
    await second.run({"given": 0})
    assert (second.count("effect"), second.count("effectuse")) == (0, 1)

    assert await expire(age(first), effect_days=1) == {}
    await second.run(resume="yes")
    assert await expire(first, effect_days=1) == {"effect records": 1}


async def test_key_outlives_its_run_until_keys_expire_too():
    thread = await finished(1, pauses.chain(pay))
    key = await add_key(thread)
    await thread.run({"given": 1})

    assert await expire(age(thread), run_days=1) == {"runs": 1}
    with pytest.raises(Conflict, match="was carried out"):
        await key.find()
    await expire(request_key_days=5)
    assert await key.find() is None


async def test_run_and_its_thread_wait_for_a_webhook():
    thread = Thread(pauses.chain(pay))
    sql(DESTINATION, thread.name)
    await thread.run({"given": 0})
    sql("UPDATE consistency_run SET has_webhook = true WHERE id = %s", thread.last.id)
    (notice,) = sql(
        """INSERT INTO portal_notice (destination_id, event, subject, body, message_id)
        SELECT id, 'run.finished', %s, '\\x01c0', gen_random_uuid() FROM portal_destination
        WHERE graph_id = %s RETURNING id""",
        f"run {thread.last.run_id}",
        thread.name,
    )
    await thread.run({"given": 1})

    assert await expire(age(thread), thread_days=1, run_days=1) == {}
    delivered = "status = 'delivered', due_at = NULL, finished_at = now()"
    sql(f"UPDATE portal_notice SET {delivered} WHERE id = %s", notice.id)
    assert await expire(thread, run_days=1) == {"runs": 1}
    assert not sql("SELECT 1 FROM portal_notice WHERE id = %s", notice.id)


async def test_thread_stays_while_a_cron_is_tied_to_it():
    thread = await finished()
    client = thread.row.client_id
    key = await ApiKey.objects.acreate(client_id=client, digest=uuid.uuid4().hex)
    cron = await Cron.objects.acreate(
        client_id=client,
        key=key,
        thread_id=thread.key,
        cron_id=uuid.uuid4(),
        enabled=False,
        payload=payloads.dump({}),
        searchable_metadata={},
    )
    assert await expire(thread, thread_days=1) == {}

    await Cron.objects.filter(id=cron.id).aupdate(enabled=True)  # With no next firing: ended.
    assert await expire(thread, thread_days=1) == {"threads": 1}
    await sync_to_async(connections.close_all)()


async def test_old_content_leaves_no_trace_and_the_chain_verifies():
    secret, failures = noise(uuid.uuid4().int), [1]

    def build(**more):
        nodes = {
            "pay": idempotent_node(lambda state: {"text": state["text"]}),
            "fails_once": lambda state: (failures and failures.pop() / 0) or None,
        }
        return graph_of(state(text=str, **more), nodes)

    thread = Thread(build())
    assert await thread.run({"text": secret})
    first = thread.last
    await thread.retry()
    changes = [AddField("tip", 0), ConvertField("text", lambda text: "short")]
    thread.deploy(versioned(build(tip=int), {1: changes}))
    assert await thread.run({"tip": 1}) is None
    details = """SELECT 1 FROM consistency_auditdetail
        JOIN consistency_auditentry AS entry ON entry.id = entry_id WHERE subject = %s"""
    assert tables_with(secret) >= {"blob", "run", "effect"}
    assert sql(details, f"run {first.run_id}")

    removed = await expire(age(thread), history_days=1, effect_days=1, run_days=1)
    assert removed == {"histories": 1, "effect records": 2, "runs": 2}
    assert tables_with(secret) == {"blob"}  # The copy needs it.
    assert await expire(thread, migration_days=1) == {"pre-migration copies": 1}

    assert tables_with(secret) == set() == thread.stored.stray_blobs()
    assert not sql(details, f"run {first.run_id}")
    assert await thread.values() == {"text": "short", "tip": 1}
    assert (await sync_to_async(verified)())[1] > 0


async def test_damaged_thread_does_not_hold_up_the_others():
    damaged, sound = age(await finished()), await finished()
    sql("UPDATE consistency_checkpoint SET data = '\\x09' WHERE thread_id = %s", damaged.key)
    graphs = {each.name: {"retention": {"history_days": 1}} for each in (damaged, sound)}

    report = await sweep.expire(Options.model_validate({"graphs": graphs}))

    assert len(report.failures) == 1 and f"thread {damaged.key}" in report.failures[0]
    assert (damaged.count("checkpoint"), sound.count("checkpoint")) == (6, 1)


@pytest.mark.parametrize("turns", [30, pytest.param(500, marks=pytest.mark.soak)])
async def test_storage_is_bounded_with_a_large_constant_field_and_a_delta_channel(turns):
    document = noise("document", 100_000)
    schema = state(
        document=str,
        turn=Annotated[int, operator.add],
        log=Annotated[list, DeltaChannel(extend, snapshot_frequency=4)],
    )
    thread = Thread(graph_of(schema, {"note": lambda state: {"log": [state["turn"]]}}))
    for turn in range(turns):
        await thread.run({"turn": 1} | ({} if turn else {"document": document}))
        if turn % 10 == 9:
            assert thread.stored.stored_bytes().count(document.encode()) == 1
            assert (await expire(age(thread), **ALL_BUT_THREADS))["histories"] == 1
            assert await expire(thread, **ALL_BUT_THREADS) == {}
            assert thread.count("run") == 1 and thread.count("checkpoint") <= 8
            assert len(thread.stored.stored_bytes()) < 120_000
            assert not thread.stored.stray_blobs()

    log = list(range(1, turns + 1))
    assert await thread.values() == {"document": document, "turn": turns, "log": log}
