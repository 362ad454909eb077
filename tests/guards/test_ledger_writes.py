"""What the ledger and the checkpointer refuse to write, and what an unknown outcome stops."""

import asyncio
import uuid
from dataclasses import replace

import pytest

from consistency import NotPerformed, idempotent_node
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Stale
from consistency.base.langgraph_internals.names import ERROR
from consistency.base.locks.errors import FencedOut
from consistency.effects import store as store_module
from consistency.effects import tries
from consistency.effects.records import (
    EffectEventKind,
    EffectKind,
    EffectRecord,
    Intent,
    Slot,
    Status,
)
from consistency.effects.store import PostgresStore
from consistency.operations.runs.cancel import cancel_run
from consistency.operations.runs.deleting import delete_run
from consistency.operations.runs.retry import retry_run
from consistency.operations.runs.takeover import take_over
from consistency.operations.settle_effect import LATE, settle
from consistency.queue import status
from consistency.records.runs.models import Stop
from consistency.storage.checkpoints import commit
from consistency.storage.checkpoints.saver import FencedSaver
from tests.guards.test_claiming import (
    INPUT,
    LOG,
    SUCCESS,
    claim_all,
    noting,
    restored_copy,
    row_of,
    started,
    tidy_database,  # noqa: F401
    uncommitted,
    until_waiting,
)
from tests.support.holds import TAKE, put, sql, take
from tests.versions.deploys import Thread, graph_of

pytestmark = pytest.mark.usefixtures("tidy_database")

CHARGE = Intent(
    slot=Slot("position", "charge", "digest", 0),
    kind=EffectKind.CALL,
    name="charge",
    node="note",
    arguments=payloads.dump({}),
    business_key=None,
    likeness="charge",
    is_global=False,
    ttl=None,
    result_schema=None,
)
OTHER_SLOT = CHARGE.slot._replace(ordinal=1)


class Running:
    """A claimed run, whose ledger the test writes to in its worker's place."""

    thread_id = "thread"

    @classmethod
    async def start(cls):
        self = cls()
        self.thread = noting()
        self.run, claim = await started(self.thread)
        self.fence = claim.fence
        self.store = PostgresStore(claim.fence, claim.principal.client, claim.id, None, self)
        return self

    async def turn_digest(self):
        return "turn"

    def begin(self, intent=CHARGE):
        return self.store.claim(intent, uuid.uuid4())

    def try_again(self, record):
        return self.store.take(record, CHARGE, uuid.uuid4(), EffectEventKind.SENT, False)

    def conclude(self, record):
        result = payloads.dump("receipt")
        return self.store.conclude(record, EffectEventKind.RETURNED, result, Status.DONE, False)

    def finish(self):
        return status.finish(self.fence, self.run.id, replace(SUCCESS))

    def statuses(self):
        return [effect.status for effect in self.thread.stored.rows("consistency_effect")]


@pytest.fixture
async def running(tidy_database):  # noqa: F811
    return await Running.start()


@pytest.mark.parametrize("cause", ["fenced_out", "cancelled"])
async def test_run_that_must_stop_begins_repeats_and_links_no_effect(running, cause):
    record = await running.begin()
    await running.conclude(record)
    record = replace(record, status=Status.DONE)
    if cause == "cancelled":
        await cancel_run(running.run, Stop.INTERRUPT)
    else:
        take(running.thread.key)

    with pytest.raises(FencedOut):
        await running.begin(replace(CHARGE, slot=OTHER_SLOT))
    with pytest.raises(FencedOut):
        await running.try_again(record)
    with pytest.raises(FencedOut):
        await running.store.link(record, OTHER_SLOT)

    assert (running.statuses(), running.thread.count("effectuse")) == (["done"], 1)


async def test_past_call_is_spent_once_it_has_answered_a_later_one(running):
    record = await running.begin()
    await running.conclude(record)
    uses = [use.id for use in running.thread.stored.rows("consistency_effectuse")]
    assert len(await running.store.past_calls(uses)) == 1

    await running.store.link(record, OTHER_SLOT)

    assert await running.store.past_calls(uses) == []


async def test_task_keeps_its_first_result_and_stores_no_cancel_as_an_error(running):
    saver = FencedSaver({"t": running.fence})
    step = await put(saver)

    for result in ("first", "second"):
        await saver.aput_writes(step, [("log", result)], "task")
    await saver.aput_writes(step, [(ERROR, asyncio.CancelledError())], "stopped")

    assert (await saver.aget_tuple(step)).pending_writes == [("task", "log", "first")]


async def test_effect_that_meets_an_uncommitted_takeover_is_not_begun(running):
    with uncommitted(TAKE, running.thread.key):
        begun = asyncio.gather(running.begin(), return_exceptions=True)
        await until_waiting()

    assert isinstance((await begun)[0], FencedOut)
    assert running.statuses() == []


@pytest.mark.parametrize("module", [store_module, commit], ids=["effect", "checkpoint"])
async def test_slow_reply_is_not_trusted_after_a_takeover(running, monkeypatch, module):
    fetch = postgres.fetch

    async def frozen_before_the_reply(statement, **params):
        rows = await fetch(statement, **params)
        take(running.thread.key)
        return rows

    monkeypatch.setattr(module, "SUSPICIOUS_WAIT", 0)
    monkeypatch.setattr(postgres, "fetch", frozen_before_the_reply)
    writing = put(FencedSaver({"t": running.fence})) if module is commit else running.begin()

    with pytest.raises(FencedOut):
        await writing


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("write", ["effect", "checkpoint"])
async def test_write_in_a_new_era_needs_every_earlier_one(running, write, is_lost):
    saver = FencedSaver({"t": running.fence})
    await put(saver, n=1)
    sql("DELETE FROM consistency_era")
    if is_lost:
        sql("DELETE FROM consistency_checkpoint WHERE thread_id = %s", running.thread.key)

    writing = running.begin() if write == "effect" else put(saver, n=2)
    (result,) = await asyncio.gather(writing, return_exceptions=True)

    assert isinstance(result, FencedOut if is_lost else dict | EffectRecord)


async def test_result_is_kept_although_earlier_writes_were_lost(running):
    record = await running.begin()
    await put(FencedSaver({"t": running.fence}))
    sql("DELETE FROM consistency_era")
    sql("DELETE FROM consistency_checkpoint WHERE thread_id = %s", running.thread.key)

    await running.conclude(record)

    assert running.statuses() == ["done"]


async def test_restored_copy_begins_no_effect(running):
    async with restored_copy():
        with pytest.raises(FencedOut):
            await running.begin()


async def test_try_that_was_overtaken_neither_repeats_nor_concludes_the_effect(running):
    first = await running.begin()
    second = await running.try_again(first)

    assert (await running.try_again(first)).sender == second.sender
    await running.conclude(first)
    assert running.statuses() == ["started"]


async def test_effect_that_has_ended_since_it_was_read_is_not_repeated(running):
    record = await running.begin()
    await running.conclude(record)

    assert (await running.try_again(record)).status == "done"


async def test_link_sees_a_verdict_that_is_being_committed(running):
    record = await running.begin()
    verdict = "UPDATE consistency_effect SET status = %s WHERE id = %s"
    sql(verdict, "unknown", record.id)

    with uncommitted(verdict, "not_performed", record.id):
        linked = asyncio.create_task(running.store.link(record, OTHER_SLOT))
        await until_waiting()

    assert (await linked).status == "not_performed"
    assert running.thread.count("effectuse") == 1


async def test_takeover_is_refused_if_an_effect_has_begun_since_the_operator_looked(running):
    record = await running.begin()

    with pytest.raises(Stale, match="An effect has started"):
        await take_over(running.fence, "ann", "stuck")
    await take_over(running.fence, "ann", "stuck", [record.id])


async def test_open_effect_fails_its_run_and_holds_up_the_thread(running):
    thread = running.thread
    await running.begin()

    await running.finish()

    assert (row_of(running.run).status, running.statuses()) == ("error", ["unknown"])
    for refused in (
        lambda: thread.send(INPUT),
        lambda: retry_run(running.run.id, "ann"),
        lambda: delete_run(running.run, "ann"),
    ):
        with pytest.raises(Conflict, match="outcome of charge is unknown"):
            await refused()


async def test_queued_run_and_retry_wait_until_every_effect_is_settled(running):
    thread = running.thread
    first, second = await running.begin(), await running.begin(replace(CHARGE, slot=OTHER_SLOT))
    await thread.send(INPUT)
    await running.finish()

    await settle(first.id, happened=False, by="ann")
    assert (await claim_all(thread), thread.count("run")) == ([], 2)
    await settle(second.id, happened=False, by="ann")
    assert (len(await claim_all(thread)), thread.count("run")) == (1, 3)


async def test_settling_does_not_restart_a_cancelled_run(running):
    record = await running.begin()
    await cancel_run(running.run, Stop.INTERRUPT)
    await running.finish()

    with pytest.raises(Conflict, match="No worker has reported"):
        await settle(record.id, happened=True, by="ann", result=LATE)
    await settle(record.id, happened=False, by="ann")

    assert running.thread.count("run") == 1


async def test_late_result_is_only_evidence_and_rules_out_that_nothing_happened(running):
    record = await running.begin()
    await running.finish()

    with pytest.raises(FencedOut):
        await running.conclude(record)

    assert running.statuses() == ["unknown"]
    with pytest.raises(Conflict, match="did happen"):
        await settle(record.id, happened=False, by="ann")


async def test_effect_whose_result_could_not_be_stored_did_happen():
    thread = Thread(graph_of(LOG, {"charge": idempotent_node(lambda _: {"log": [object()]})}))
    await thread.run(INPUT)
    (effect,) = thread.stored.rows("consistency_effect")

    with pytest.raises(Conflict, match="did happen"):
        await settle(effect.id, happened=False, by="ann")


async def test_verdict_sees_one_that_is_being_committed(running):
    record = await running.begin()
    await running.finish()

    with uncommitted(
        "UPDATE consistency_effect SET status = 'not_performed' WHERE id = %s", record.id
    ):
        second = asyncio.create_task(settle(record.id, happened=True, by="bob", result="receipt"))
        await until_waiting()

    with pytest.raises(Conflict, match="not unknown"):
        await second


async def test_refusal_of_a_resend_does_not_show_that_the_first_try_did_nothing(monkeypatch):
    monkeypatch.setattr(tries, "RESEND_PAUSES", (0,))
    errors = [TimeoutError(), NotPerformed()]

    @idempotent_node(on_unknown="retry")
    def charge(_):
        raise errors.pop(0)

    error = await Thread(graph_of(LOG, {"charge": charge})).run(INPUT)

    assert (error.partition(":")[0], errors) == ("OutcomeUnknown", [])
