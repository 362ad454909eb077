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
