from datetime import UTC, datetime

import pytest
from langgraph.store.memory import InMemoryStore
from langgraph_sdk.errors import UnprocessableEntityError

from consistency.base.locks.errors import FencedOut
from consistency.records.principal import Principal
from portal.store.client_store import ClientStore
from tests.support.holds import new_thread, sql, take
from tests.support.waiting import wait_for

MINE = "client_id = (SELECT id FROM consistency_client WHERE name = %s)"


def keys(user, *prefix, **options):
    return [item["key"] for item in user.store.search_items(prefix, **options)["items"]]


def test_item_is_kept_exactly_and_for_its_client_alone(me, stranger):
    value = {"text": "a\0b", "big": 2**62 + 1, "inner": {"list": [1.5, None]}}
    me.store.put_item(["users", "änn"], "k/1", {"old": 1})
    me.store.put_item(["users", "änn"], "k/1", value, index=False)

    assert stranger.store.get_item(["users", "änn"], "k/1") is None
    assert (keys(stranger), stranger.store.list_namespaces()) == ([], {"namespaces": []})
    stranger.store.delete_item(["users", "änn"], "k/1")
    item = me.store.get_item(["users", "änn"], "k/1")
    assert (item["value"], item["namespace"]) == (value, ["users", "änn"])
    assert item["created_at"] < item["updated_at"]
    assert keys(me, filter={"text": "a\0b"}) == ["k/1"]
    me.store.delete_item(["users", "änn"], "k/1")
    assert keys(me) == []


def test_search_takes_whole_labels_and_filters(me):
    me.store.put_item(["user"], "a", {"n": 2, "at": {"city": "Oslo"}, "tags": [1]})
    me.store.put_item(["user", "x"], "b", {"n": 10, "tags": [1, 2]})
    me.store.put_item(["users"], "c", {"n": "many"})

    assert keys(me, "user") == ["b", "a"]
    assert keys(me, limit=1, offset=1) == ["b"]
    for wanted, found in [
        ({"n": {"$gt": 2}}, ["b"]),
        ({"n": {"$gte": 2, "$lt": 10}}, ["a"]),
        ({"n": {"$lte": 10}}, ["b", "a"]),
        ({"n": {"$ne": 2.0}}, ["c", "b"]),
        ({"at": {"city": "Oslo"}}, ["a"]),
        ({"at": None}, ["c", "b"]),
        ({"tags": [1]}, ["a"]),
    ]:
        assert keys(me, filter=wanted) == found, wanted


def test_namespaces_are_listed_as_langgraphs_own_store_lists_them(me):
    reference = InMemoryStore()
    for labels in ["a", "a b", "a b c", "a x c", "a-b c", "(é\\ c", "ab"]:
        me.store.put_item(labels.split(), "k", {})
        reference.put(tuple(labels.split()), "k", {})

    for options in [
        {},
        {"prefix": ["a"], "limit": 2, "offset": 1},
        {"prefix": ["a", "*", "c"]},
        {"prefix": ["(é\\"]},
        {"suffix": ["*", "c"], "max_depth": 1},
    ]:
        found = me.store.list_namespaces(**options)["namespaces"]
        assert list(map(tuple, found)) == reference.list_namespaces(**options), options


def test_item_expires_unless_it_is_read(me, cluster):
    me.store.put_item(["a"], "default", {})
    me.store.put_item(["a"], "short", {}, ttl=5)

    def minutes_left():
        left = "round(extract(epoch FROM expires_at - now()) / 60)"
        return dict(cluster.sql(f"SELECT key, {left} FROM portal_storeitem WHERE {MINE}", me.name))

    def age(minutes):
        older = f"expires_at - interval '{minutes} minutes'"
        cluster.sql(f"UPDATE portal_storeitem SET expires_at = {older} WHERE {MINE}", me.name)

    age(2)
    keys(me, refresh_ttl=False)
    assert minutes_left() == {"default": 598, "short": 3}
    me.store.get_item(["a"], "short")
    assert minutes_left() == {"default": 598, "short": 5}
    age(6)
    assert keys(me) == ["default"]
    wait_for(lambda: minutes_left() == {"default": 600}, 20, "the item is swept")


def test_what_the_store_cannot_do_is_refused_by_name(me):
    for name, call in {
        "query": lambda: keys(me, query="cats"),
        "index": lambda: me.store.put_item(["a"], "k", {}, index=["text"]),
        "ttl": lambda: me.store.put_item(["a"], "k", {}, ttl=0),
        "key": lambda: me.store.put_item(["a"], "k" * 2000, {}),
        "Namespace": lambda: me.store.put_item([], "k", {}),
        "regex": lambda: keys(me, filter={"a": {"$regex": "b"}}),
        "limit": lambda: keys(me, limit=1001),
    }.items():
        with pytest.raises(UnprocessableEntityError, match=name):
            call()
    assert keys(me) == []


def test_nodes_subgraphs_and_factories_get_their_clients_store(me, stranger):
    me.store.put_item(["notes"], "api", {})
    me.store.put_item(["factory"], "node", {"name": "stored"})

    assert me.run("remember")["seen"] == ["api", "own loop", "sync"]
    assert stranger.run("remember", input={"text": "other"})["seen"] == ["own loop", "sync"]
    assert me.store.get_item(["notes"], "sync")["value"] == {"text": "hello"}
    assert (me.run("tailored")["seen"], stranger.run("tailored")["seen"]) == ("stored", "plain")
    assert me.assistants.get_graph("tailored")["nodes"][1]["id"] == "stored"


async def test_fenced_out_worker_cannot_write(database):
    thread = new_thread()
    (row,) = sql("SELECT client_id FROM consistency_thread WHERE id = %s", thread)
    store, value = (
        ClientStore(Principal(row.client_id), {}, take(thread)),
        {"at": datetime.now(UTC)},
    )
    await store.aput(("a",), "k", value)

    take(thread)
    with pytest.raises(FencedOut):
        await store.aput(("a",), "k", {"late": True})
    with pytest.raises(FencedOut):
        store.delete(("a",), "k")
    assert (await store.aget(("a",), "k")).value == value
