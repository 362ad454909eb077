"""A migration must not make a done effect look new, nor replay its result in the old shape."""

import pytest

from consistency import (
    ConvertField,
    RenameField,
    RenameNode,
    idempotent_call,
    idempotent_node,
    versioned,
)
from consistency.operations.threads.erasing import erase_thread
from consistency.records.threads.rows import create_thread
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

MIGRATIONS = {
    1: [RenameField("amount", "cents"), ConvertField("cents", lambda amount: amount * 100)],
    2: [RenameField("charged", "receipt"), RenameNode("charge", "pay")],
}


def build(is_new, calls, fails=False, **options):
    field, result, node = ("cents", "receipt", "pay") if is_new else ("amount", "charged", "charge")
    if options.pop("is_keyed"):
        options["key_fields"] = [field]

    @idempotent_node(**options)
    def charge(state):
        calls.append(state[field])
        return {result: f"charge {len(calls)}"}

    def then_fail(state):
        charged = charge(state)
        if fails:
            raise ConnectionError
        return charged

    graph = graph_of(state(**{field: int, result: str}), {node: then_fail})
    return versioned(graph, MIGRATIONS) if is_new else graph


@pytest.mark.parametrize("is_keyed", [False, True])
async def test_effect_of_an_unfinished_step_is_replayed_however_old(is_keyed):
    calls = []
    thread = Thread(build(False, calls, fails=True, is_keyed=is_keyed))
    assert "ConnectionError" in await thread.run({"amount": 5})
    sql("UPDATE consistency_effect SET expires_at = '2000-01-01' WHERE thread_id = %s", thread.key)
    thread.deploy(build(True, calls, is_keyed=is_keyed))
    assert await thread.retry() is None
    assert (calls, await thread.values()) == ([5], {"cents": 500, "receipt": "charge 1"})


@pytest.mark.parametrize("scope", ["thread", "global"])
async def test_business_key_holds_across_the_migration(scope):
    calls = []
    thread = Thread(build(False, calls, is_keyed=True, scope=scope))
    await thread.run({"amount": 5})
    thread.deploy(build(True, calls, is_keyed=True, scope=scope))
    for cents in (600, 500, 5):
        assert await thread.run({"cents": cents}) is None
    assert calls == [5, 600, 5]


def payer(calls, field="invoice", migrations=None):
    def pay(state):
        calls.append(state[field])

    graph = graph_of(state(**{field: str}), {"pay": idempotent_node([field], scope="global")(pay)})
    return versioned(graph, migrations) if migrations else graph


async def start_afresh(thread):
    """Erase the thread, and go on with another of its client's."""
    client = thread.row.client_id
    await erase_thread(thread.key, None)
    thread.key = (await create_thread(client, "thread", {})).id


async def test_erased_threads_key_follows_a_rename():
    thread = Thread(payer(calls := []))
    await thread.run({"invoice": "a"})
    await start_afresh(thread)
    thread.deploy(payer(calls, "bill", {1: RenameField("invoice", "bill")}))

    assert "has already happened" in await thread.run({"bill": "a"})
    assert (await thread.run({"bill": "b"}), calls) == (None, ["a", "b"])


@pytest.mark.parametrize(
    "migration",
    [ConvertField("invoice", str.upper), lambda old: {"invoice": old["invoice"].upper()}],
)
async def test_erased_threads_key_that_cannot_follow_stops_calls_until_one_is_chosen(migration):
    thread = Thread(payer(calls := []))
    await thread.run({"invoice": "a"})
    await start_afresh(thread)
    thread.deploy(payer(calls, migrations={1: migration}))

    for invoice in ("A", "B"):
        assert "in a thread that has been erased" in await thread.run({"invoice": invoice})
    assert (await thread.run(repeat_effects=True), calls) == (None, ["a", "B"])
    assert await thread.run({"invoice": "B"}) is None
    assert "state accept-erased" in await thread.run({"invoice": "A"})
    assert calls == ["a", "B"]


async def test_key_that_was_converted_before_its_thread_was_erased_stops_no_other():
    thread = Thread(payer(calls := []))
    await thread.run({"invoice": "a"})
    migrations = {1: ConvertField("invoice", str.upper)}
    thread.deploy(payer(calls, migrations=migrations))
    await thread.run({"invoice": "B"})
    await start_afresh(thread)
    thread.deploy(payer(calls, "bill", migrations | {2: RenameField("invoice", "bill")}))

    assert "has already happened" in await thread.run({"bill": "A"})
    assert (await thread.run({"bill": "C"}), calls) == (None, ["a", "B", "C"])


async def test_call_whose_key_changed_with_the_migration_stops_the_run():
    calls = []

    @idempotent_call(key_fields=["sum"])
    def send(sum):
        calls.append(sum)

    def old(state):
        send(state["amount"])
        raise ConnectionError

    thread = Thread(graph_of(state(amount=int), {"charge": old}))
    await thread.run({"amount": 5})
    graph = graph_of(state(cents=int), {"pay": lambda state: send(state["cents"])})
    thread.deploy(versioned(graph, MIGRATIONS))
    assert "with other arguments" in await thread.retry()
    assert calls == [5]
