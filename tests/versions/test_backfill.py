"""Backfills, undo, check and rehearse, with the worker's code in this process."""

import asyncio
import io
import json

import pytest
from django.core.management import call_command

from consistency import AddField, ConvertField, RenameNode, idempotent_node, versioned
from consistency.base.errors import Invalid, Unavailable
from consistency.versions.backfill import pause_backfill, retry_thread, start_backfill
from consistency.versions.batches import do_next_batch
from consistency.versions.undo import Selection, undo
from portal import deployment, masking
from portal.management import output
from portal.management.state import checking, report
from tests.support.holds import sql, take
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_effects import start_afresh
from tests.versions.test_migrating import LIST, TO_CENTS, nested, one_node, paying, siblings

pytestmark = pytest.mark.usefixtures("database")

RENAME = RenameNode("review", "confirm")
V2 = versioned(one_node("cents", "confirm"), {1: [*TO_CENTS, RENAME]})
# It fails on the amounts 1 and 2.
PICKY = versioned(one_node("amount"), {1: ConvertField("amount", lambda n: 60 // (n // 3))})


class Fleet:
    """Paused threads of one graph."""

    async def fill(self, amounts, graph=None):
        self.first = Thread(graph or one_node("amount"))
        self.name = self.first.name
        self.threads = [self.first, *(Thread(self.first.graph, self.name) for _ in amounts[1:])]
        for thread, amount in zip(self.threads, amounts, strict=True):
            await thread.send({"amount": amount})
        await self.first.work()
        return self

    def deploy(self, graph):
        for thread in self.threads:
            thread.deploy(graph)
        self.code = self.first.deployment
        sql("DELETE FROM consistency_worker WHERE host = %s", self.name)
        sql(
            """INSERT INTO consistency_worker (id, host, pid, graphs, shapes, is_spare,
                is_consuming, heartbeat_at)
            VALUES (gen_random_uuid(), %s, 0, %s, %s, false, true, now() + interval '1 h')""",
            *(self.name, [self.name], json.dumps({self.name: self.code.fixed_schema_id})),
        )

    async def batch(self, code=None):
        sql("UPDATE consistency_backfill SET due_at = now() WHERE graph_id = %s", self.name)
        return await do_next_batch({self.name: code or self.code})

    async def backfill(self):
        await start_backfill(self.code, "test")
        while await self.batch() is not None:
            pass
        return self.progress

    @property
    def progress(self):
        row = sql("SELECT * FROM consistency_backfill WHERE graph_id = %s ORDER BY id", self.name)
        return row[-1].status, row[-1].migrated, row[-1].unchanged, row[-1].quarantined

    async def undo(self):
        undone = await undo(Selection(self.name, above_version=1), "test")
        return undone.restored, undone.moved, undone.busy

    def events(self):
        query = "SELECT event FROM consistency_auditentry WHERE subject = %s ORDER BY id"
        return [row.event for row in sql(query, f"graph {self.name}")]


@pytest.fixture
def command(monkeypatch):
    """`interlock state`, with the fleet's graph as the only one configured."""

    async def run(fleet, *arguments):
        for module in (deployment, masking, report, checking):
            monkeypatch.setattr(module, "deployments", lambda: {fleet.name: fleet.code})
        monkeypatch.setattr(output, "catalog", lambda: None)
        monkeypatch.setattr("django.conf.settings.DATABASE_URL", "set")
        out, code = io.StringIO(), 0
        try:
            await asyncio.to_thread(call_command, "state", *arguments, fleet.name, stdout=out)
        except SystemExit as stop:
            code = stop.code
        text = out.getvalue()
        return code, json.loads(text)["graphs"][0] if "--json" in arguments else text

    return run


def rows_of(thread):
    tables = ("checkpoint", "pendingwrite")
    rows = [sorted(map(repr, thread.stored.rows(f"consistency_{each}"))) for each in tables]
    questions = [row.question for row in thread.stored.rows("consistency_pendingaction")]
    return rows, sorted(questions), thread.row.shape_id, thread.row.searchable_values


async def test_backfill_is_throttled_pausable_and_only_for_workers_with_its_code():
    fleet = await Fleet().fill([1, 2, 3, 4, 5])
    old = fleet.first.deployment
    fleet.deploy(V2)
    with pytest.raises(Unavailable, match="No live worker has this code"):
        await start_backfill(old, "test")
    with pytest.raises(Invalid):
        await start_backfill(fleet.code, "test", rate=0)
    await start_backfill(fleet.code, "test", rate=8)
    assert await fleet.batch(old) is None
    assert await fleet.batch() <= 2 / 8
    assert fleet.progress == ("running", 2, 0, 0)
    await pause_backfill(fleet.name, "test")
    assert await fleet.batch() is None
    assert await fleet.backfill() == ("finished", 5, 0, 0)

    events = ["started", "paused", "resumed", "finished"]
    assert fleet.events() == [f"backfill.{each}" for each in events]
    assert await fleet.first.run(resume="yes") is None
    assert (await fleet.first.values())["paid"] == [("yes", 100)]
    assert [each.count("statemigration") for each in fleet.threads] == [1] * 5


async def test_backfill_comes_back_to_a_thread_that_a_run_held():
    fleet = await Fleet().fill([1, 2])
    fleet.deploy(V2)
    take(fleet.first.key)
    await start_backfill(fleet.code, "test")
    for _ in range(4):
        await fleet.batch()
    assert fleet.progress == ("running", 1, 0, 0)
    sql("UPDATE consistency_thread SET fence = NULL WHERE id = %s", fleet.first.key)
    assert await fleet.backfill() == ("finished", 2, 0, 0)


async def test_batch_that_a_pause_overtakes_does_not_land():
    def pausing(amount):
        sql("UPDATE consistency_backfill SET status = 'paused' WHERE graph_id = %s", fleet.name)
        return amount

    fleet = await Fleet().fill([1])
    fleet.deploy(versioned(one_node("amount"), {1: ConvertField("amount", pausing)}))
    assert await fleet.backfill() == ("paused", 0, 0, 0)
    assert fleet.first.count("statemigration") == 0


async def test_failing_thread_is_quarantined_alone_and_can_be_retried():
    fleet = await Fleet().fill([1, 3, 6])
    before = rows_of(fleet.first)
    fleet.deploy(PICKY)
    assert await fleet.backfill() == ("finished", 2, 0, 1)
    assert rows_of(fleet.first) == before
    assert "ZeroDivisionError" in str(await retry_thread(fleet.code, fleet.first.key, "test"))
    assert await fleet.backfill() == ("finished", 0, 0, 1)

    fleet.deploy(versioned(one_node("amount"), {1: []}))
    assert await retry_thread(fleet.code, fleet.first.key, "test") is None
    assert (fleet.first.count("quarantine"), fleet.first.count("statemigration")) == (0, 1)


async def test_factory_is_called_for_each_thread():
    fleet = await Fleet().fill([1, 2])
    called_for = set()

    def factory(config):
        called_for.add(config["configurable"]["thread_id"])
        return V2

    fleet.deploy(factory)
    assert await fleet.backfill() == ("finished", 2, 0, 0)
    assert await fleet.backfill() == ("finished", 0, 0, 0)
    assert called_for == {"thread"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (one_node("amount"), one_node("cents", "confirm")),
        (nested("amount", "review"), nested("cents", "confirm")),
        (siblings("amount", "review", "b", 1), siblings("cents", "confirm", "b", 100)),
    ],
)
async def test_undo_restores_every_row_through_two_migrations_and_a_rollback(old, new, command):
    fleet = await Fleet().fill([5], old)
    thread, before = fleet.first, rows_of(fleet.first)
    steps = {1: [*TO_CENTS, RENAME, RenameNode("review_outer", "confirm_outer")]}
    for migrations in (steps, steps | {2: ConvertField("cents", lambda n: n + 1)}):
        fleet.deploy(versioned(new, migrations))
        assert await fleet.backfill() == ("finished", 1, 0, 0)
    fleet.deploy(old)
    code, undone = await command(fleet, "undo", "--json")
    assert (code, undone["restored"], rows_of(thread)) == (0, 1, before)
    assert (await command(fleet, "undo", "--json"))[1]["restored"] == 0

    assert await thread.run(resume={q.interrupt_id: 1 for q in await thread.questions()}) is None
    assert (1, 5) in (await thread.values())["paid"]
    assert "state.undone" in fleet.events()


async def test_undo_leaves_threads_that_moved_or_have_an_answer_on_its_way():
    fleet = await Fleet().fill([1, 2, 3, 4])
    moved, answered, refused, _ = fleet.threads
    fleet.deploy(V2)
    await fleet.backfill()
    await moved.run(resume="yes")
    fleet.deploy(one_node("amount"))
    assert "StateTooNew" in await refused.run(resume="yes")
    await answered.send(resume="yes")
    assert await fleet.undo() == (2, 1, 1)
    assert await refused.run(resume="yes") is None
    assert (await refused.values())["paid"] == [("yes", 3)]


async def test_undo_leaves_a_thread_whose_only_move_is_an_effect():
    calls = []

    def build(node):
        charge = idempotent_node()(lambda _: calls.append(node))

        def pay(state):
            if node == "confirm":
                charge(state)
            raise ConnectionError

        return graph_of(state(amount=int), {node: pay})

    fleet = await Fleet().fill([1], build("review"))
    thread = fleet.first
    fleet.deploy(versioned(build("confirm"), {1: RENAME}))
    await fleet.backfill()
    await thread.run(None)
    # As if its worker had died before it stored anything.
    sql("DELETE FROM consistency_pendingwrite WHERE run_id = %s", str(thread.last.run_id))
    assert (calls, await fleet.undo()) == (["confirm"], (0, 1, 0))


async def test_migrate_follows_the_backfill_and_fails_if_threads_do(command):
    fleet = await Fleet().fill([1, 3])
    fleet.deploy(PICKY)
    following = asyncio.create_task(command(fleet, "migrate"))
    while not following.done():
        await fleet.batch()
    code, text = following.result()
    assert (code, "finished. 1 migrated, 0 fit as they were, 1 quarantined" in text) == (1, True)


async def test_check_names_the_change_counts_its_victims_and_changes_nothing(command):
    fleet = await Fleet().fill([1, 2, 3])
    await fleet.first.run(resume="yes")
    before = [rows_of(each) for each in fleet.threads]
    fleet.deploy(one_node("amount", "confirm"))
    code, text = await command(fleet, "check")
    assert code == 1
    assert """Node 'review' is removed. Add RenameNode("review", "confirm")""" in text
    assert "2 threads would be refused" in text

    wider = graph_of(state(amount=int | str, paid=LIST, note=str | None), {"review": paying("n")})
    fleet.deploy(wider)
    code, found = await command(fleet, "check", "--json")
    assert (code, [each["verdict"] for each in found["shapes"][0]["changes"]]) == (
        0,
        ["harmless"] * 2,
    )
    assert [rows_of(each) for each in fleet.threads] == before


async def test_check_says_which_migrations_nothing_needs(command):
    async def needed():
        _, found = await command(fleet, "check", "--json")
        return [(each["threads"], each["runs"], each["effects"]) for each in found["migrations"]]

    charge = idempotent_node(key_fields=["amount"])(lambda _: None)
    graph = graph_of(state(amount=int, note=str | None), {"charge": charge})
    fleet = await Fleet().fill([1], graph)
    await Thread(graph, fleet.name).send({"amount": 2})
    fleet.deploy(versioned(graph, {1: AddField("note", None)}))
    assert await needed() == [(1, 1, 1)]
    await fleet.backfill()
    await fleet.first.work()
    assert await needed() == [(0, 0, 1)]
    sql("UPDATE consistency_effect SET expires_at = now() WHERE thread_id = %s", fleet.first.key)
    assert "Migration 1 is not needed any more" in (await command(fleet, "check"))[1]


async def test_check_names_erased_threads_global_keys_and_accepting_them_lets_calls_by(command):
    charge = idempotent_node(key_fields=["amount"], scope="global")(lambda _: None)
    graph = graph_of(state(amount=int), {"charge": charge})
    fleet = await Fleet().fill([1, 2], graph)
    await start_afresh(fleet.first)
    fleet.deploy(versioned(graph, {1: ConvertField("amount", lambda amount: amount * 100)}))

    assert "1 effect of erased threads" in (await command(fleet, "check"))[1]
    for effect, count in (("other", 0), ("<lambda>", 1)):
        assert "nothing was sent" in await fleet.first.run({"amount": 7})
        _, said = await command(fleet, "accept-erased", "--json", "--effect", effect)
        assert said["accepted"] == count
    assert await fleet.first.run({"amount": 7}) is None
    assert fleet.events() == ["effects.erased_accepted"]


async def test_rehearsal_groups_failures_and_shows_a_diff(command):
    fleet = await Fleet().fill([1, 2, 3, 6, 9])
    before = [rows_of(each) for each in fleet.threads]
    fleet.deploy(PICKY)
    code, text = await command(fleet, "rehearse")
    assert code == 1
    for line in ("3 fine, 2 fail", "- amount: 3", "+ amount: 60", "2 threads: MigrationFailed"):
        assert line in text
    (cause,) = (await command(fleet, "rehearse", "--json"))[1]["causes"]
    assert cause["samples"][0]["before"]["amount"] == 1
    assert [rows_of(each) for each in fleet.threads] == before
    assert fleet.first.count("quarantine") == 0
