"""Archiving and restoring, with the worker's code in this process."""

import asyncio
import contextlib
import uuid
from datetime import timedelta
from typing import Annotated

import pytest
from asgiref.sync import sync_to_async
from django.db import connections
from langgraph.channels.delta import DeltaChannel
from langgraph.types import interrupt
from werkzeug.wrappers import Response

from consistency import ConvertField, CorruptObject, versioned
from consistency.base.connections.loops import run_sync
from consistency.base.encryption_keys import SETTING, keyring
from consistency.base.errors import Unavailable
from consistency.operations.runs.accept import fork_thread
from consistency.operations.threads.archiving import (
    archive_idle_threads,
    archive_thread,
    reseal_archives,
)
from consistency.operations.threads.copying import copy_thread
from consistency.operations.threads.erasing import erase_thread
from consistency.operations.threads.pruning import prune_thread
from consistency.records.graph_schemas import record_schema
from consistency.records.installation import restores
from consistency.records.principal import Principal, Scope
from consistency.records.threads.rows import thread_by_key
from consistency.state.thread_state import revision_of
from consistency.storage.archives.store import discard_due_archives
from consistency.storage.objects.errors import StoreUnavailable
from consistency.versions import rewrite
from consistency.versions.sweep import next_batch
from consistency.versions.undo import Selection, undo
from tests.objects.s3 import refusal
from tests.support.holds import TABLES, extend, noise, sql
from tests.support.waiting import wait_for
from tests.versions.deploys import Thread, graph_of, state

NOW = timedelta(0)
TEXT = noise("archived")
SCHEMA = state(n=int, text=str, log=Annotated[list, DeltaChannel(extend)])
DONE = {"n": 2, "text": TEXT, "log": [1, 2]}
TIME_PASSES = "UPDATE consistency_archive SET discard_at = discard_at - %s WHERE former_thread = %s"


def diary():
    inner = graph_of(state(n=int, text=str), {"write": lambda _: {"text": TEXT}})
    return graph_of(SCHEMA, {"inner": inner, "note": lambda s: {"log": [s["n"]]}})


def all_rows(thread):
    return [sorted(map(repr, thread.stored.rows(table))) for table in TABLES]


def reseal():
    with contextlib.closing(connections["default"]):
        return reseal_archives()


@pytest.fixture
async def thread(archive):
    thread = Thread(diary())
    for n in (1, 2):
        assert await thread.run({"n": n}) is None
    return thread


@pytest.fixture
async def archived(thread):
    thread.rows_before, thread.revision = all_rows(thread), await revision_of(thread.key)
    thread.first_turn = (await thread.reading.history("", None, 9, None, None))[4]
    assert await archive_thread(thread.key, NOW)
    assert all_rows(thread) == [[], [], []]
    return thread


async def test_read_restores_every_row_and_the_archive_goes_after_its_grace(s3, archive, archived):
    as_saved = {"configurable": {"thread_id": str(archived.row.archive)}}
    graph = diary()
    graph.checkpointer = s3.saver(archive)
    assert graph.get_state(as_saved).values == DONE
    updated_at = archived.row.updated_at

    assert await asyncio.gather(*(archived.values() for _ in range(4))) == [DONE] * 4
    assert all_rows(archived) == archived.rows_before
    assert archived.row.updated_at == updated_at
    for days, is_kept in ((34, True), (2, False)):
        sql(TIME_PASSES, timedelta(days), archived.key)
        await discard_due_archives()
        assert bool(s3.objects(archive)) == is_kept


async def test_erasing_deletes_archives_in_their_grace_period_too(s3, archive, archived):
    await archived.values()
    assert await archive_thread(archived.key, NOW)

    await erase_thread(archived.key, "test")

    await asyncio.to_thread(wait_for, lambda: not s3.objects(archive))


async def test_restored_copy_changes_no_archive_until_it_is_confirmed(s3, archive, archived):
    stored = s3.objects(archive)
    sql("UPDATE consistency_archive SET sealed_with = 'old' WHERE thread = %s", archived.key)
    await restores.hold("test")
    try:
        with pytest.raises(Unavailable, match="restored copy"):
            await sync_to_async(reseal)()
        assert await archived.values() == DONE
        assert not await archive_thread(archived.key, NOW)
        await erase_thread(archived.key, "test")
        await discard_due_archives()
        assert s3.objects(archive) == stored
    finally:
        await restores.confirm("test")

    await discard_due_archives()
    await asyncio.to_thread(wait_for, lambda: not s3.objects(archive))


async def test_every_way_in_restores(archived):
    thread, key = archived, archived.key
    first = thread.first_turn.config["configurable"]["checkpoint_id"]

    async def archive_again():
        assert await archive_thread(key, NOW)

    assert await revision_of(key) == thread.revision
    await archive_again()
    assert (await thread.reading.at(first)).values["log"] == [1]
    await archive_again()
    assert len(await thread.reading.history("", None, 9, first, None)) == 3
    await archive_again()
    copy = await copy_thread(key, "test", has_policy=False)
    assert await revision_of(copy.id) != "empty"
    await archive_again()
    assert await thread.run({"n": 3}) is None
    await archive_again()
    assert await thread.run(edit={"values": {"log": [4]}, "as_node": "note"}) is None
    assert (await thread.values())["log"] == [1, 2, 3, 4]
    await archive_again()
    caller = Principal(thread.row.client_id, "test", [Scope.ANSWER])
    fork = await fork_thread(caller, await thread_by_key(key), first, has_policy=False)
    assert await thread.error_of(fork) is None
    await archive_again()
    await prune_thread(key, "test")
    assert [
        each.values["log"] for each in await thread.reading.history("", None, 9, None, None)
    ] == [[1]]


async def test_backfill_and_undo_restore(archived):
    old = archived.row.shape_id
    archived.deploy(versioned(diary(), {1: ConvertField("n", lambda n: n * 100)}))
    await record_schema(archived.deployment.schema)

    (trial,) = await next_batch(archived.deployment, [old], 0)
    assert await rewrite.apply([trial.result]) == {archived.key}
    assert await archive_thread(archived.key, NOW)
    assert (await undo(Selection(archived.name, above_version=1), "test")).restored == 1
    assert all_rows(archived)[0] == archived.rows_before[0]


async def test_only_idle_threads_go(thread):
    paused = Thread(graph_of(SCHEMA, {"ask": lambda _: {"text": interrupt("?")}}))
    await paused.run({"n": 1})
    sql("UPDATE consistency_thread SET updated_at = '1990-01-01' WHERE id = %s", paused.key)
    decades = timedelta(days=9000)
    assert await archive_idle_threads(decades) == 0

    sql("UPDATE consistency_thread SET updated_at = '1990-01-01' WHERE id = %s", thread.key)
    assert await archive_idle_threads(decades) == 1
    assert await thread.values() == DONE
    assert await archive_idle_threads(decades) == 0


async def test_state_stays_unless_the_archive_reads_back(s3, archive, thread):
    def truncate(request, serve):
        if request.method == "GET" and "-1-" in request.path.rpartition("/")[2]:
            return Response(serve().get_data()[:-1], headers={"ETag": '"short"'})
        return None

    s3.meddler, before = truncate, all_rows(thread)
    with pytest.raises(CorruptObject):
        await archive_thread(thread.key, NOW)
    assert all_rows(thread) == before

    sql("UPDATE consistency_archive SET discard_at = now() WHERE thread = %s", thread.key)
    await discard_due_archives()
    s3.meddler = None
    assert s3.objects(archive) == {}


async def test_run_during_the_upload_is_kept(s3, archive, thread):
    def run_once(request, serve):
        s3.meddler = None
        run_sync(thread.run({"n": 3}))

    s3.meddler = run_once
    assert not await archive_thread(thread.key, NOW)
    assert (await thread.values())["log"] == [1, 2, 3]
    assert s3.objects(archive) == {}


async def test_unreachable_archive_is_an_error_and_loses_nothing(s3, archived):
    s3.meddler = lambda *_: refusal(403, "AccessDenied")
    with pytest.raises(StoreUnavailable):
        await archived.values()
    assert "AccessDenied" in await archived.run({"n": 3})

    s3.meddler = None
    assert await archived.retry() is None
    assert (await archived.values())["log"] == [1, 2, 3]


async def test_erasing_deletes_the_archive_also_after_an_outage(s3, archive, archived):
    name = archived.row.archive
    s3.meddler = lambda *_: refusal(403, "AccessDenied")
    assert await erase_thread(archived.key, "test")
    put_off = "SELECT 1 FROM consistency_archive WHERE id = %s AND discard_at > now()"
    await asyncio.to_thread(wait_for, lambda: sql(put_off, name))

    s3.meddler = None
    sql("UPDATE consistency_archive SET discard_at = now() WHERE id = %s", name)
    await discard_due_archives()
    assert s3.objects(archive) == {}


async def test_archives_follow_a_change_of_key(s3, archive, archived, monkeypatch):
    assert TEXT.encode() in b"".join(s3.objects(archive).values())
    try:
        monkeypatch.setenv(SETTING, uuid.uuid4().hex)
        keyring.cache_clear()
        assert await sync_to_async(reseal)() == 1
        assert TEXT.encode() not in b"".join(s3.objects(archive).values())
        assert await archived.values() == DONE
        assert TEXT.encode() not in archived.stored.stored_bytes()
    finally:
        # With no audit entry: nothing under this key may stay in the shared database.
        await erase_thread(archived.key, None)
        keyring.cache_clear()
