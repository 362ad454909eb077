"""The store's filters with encryption on, against the same items stored in the clear."""

import asyncio
import itertools
import json
import tracemalloc

import pytest

from consistency.base import encrypted_columns
from consistency.base.encryption_keys import SETTING, keyring
from consistency.records.principal import Principal
from portal.store.client_store import ClientStore
from tests.support.holds import new_connection, sql
from tests.support.waiting import wait_for

KEY, OTHER_KEY = "k" * 32, "o" * 32
VALUES = [None, True, False, 0, 1, 1.0, 2.5, 10**22, 1e22, "", "1", "apple", "Banana", "é\0"]
VALUES += [[], [1], [1, 2], [True], {"x": 1}, {"x": "1", "y": None}]
OPERATORS = ["$eq", "$ne", "$gt", "$lte"]
REWRITE = """
UPDATE portal_storeitem AS item
SET value = source.value, searchable_value = source.searchable_value, updated_at = now()
FROM portal_storeitem AS source
WHERE (item.client_id, item.key) = (%(client)s, %(key)s)
    AND (source.client_id, source.key) = (%(client)s, %(source)s)
"""


@pytest.fixture
def use_keys(monkeypatch):
    def use(setting):
        monkeypatch.setenv(SETTING, setting)
        keyring.cache_clear()

    yield use
    keyring.cache_clear()


@pytest.fixture
async def store(database):
    new = "INSERT INTO consistency_client (name) VALUES (gen_random_uuid()) RETURNING id"
    ((client,),) = sql(new)
    store = ClientStore(Principal(client), {})
    store.client = client
    yield store
    sql("DELETE FROM portal_storeitem WHERE client_id = %s", client)


async def keys(store, label, **options):
    return [item.key for item in await store.asearch((label,), **options)]


async def test_filters_find_the_same_with_any_mix_of_keys(store, use_keys):
    for number, (value, key) in enumerate(zip(VALUES, itertools.cycle([KEY, OTHER_KEY, ""]))):
        for label, setting in {"clear": "", "mixed": key}.items():
            use_keys(setting)
            await store.aput((label,), str(number), {"v": value, "odd\0": number % 2})
    searches = [{"filter": {"v": {op: value}}, "limit": 99} for op in OPERATORS for value in VALUES]
    searches += [{"filter": each} for each in ({"v": {"x": 1}}, {"v": {"0": 1}}, {"gone": None})]
    searches += [{"filter": {"odd\0": 1}, "limit": 3, "offset": n} for n in (0, 2, 9, 2**31 - 1)]
    use_keys("")
    expected = [await keys(store, "clear", **search) for search in searches]
    assert len(set(map(tuple, expected))) > 40

    use_keys(f"{KEY},{OTHER_KEY}")
    for search, found in zip(searches, expected, strict=True):
        assert await keys(store, "mixed", **search) == found, search
    stored = "SELECT 1 FROM portal_storeitem WHERE client_id = %s AND searchable_value ? 'v'"
    assert len(sql(f"{stored} AND namespace = '.mixed.'", store.client)) == len(VALUES) // 3


async def test_filter_reads_many_and_large_items_in_little_memory(store, use_keys):
    use_keys(KEY)
    for number in range(100, 140):
        await store.aput(("a", "large"), str(number), {"n": number, "text": "x" * 2**19})
    await store.aput(("small",), "k", {"n": 1})
    sql(
        """INSERT INTO portal_storeitem
            (client_id, namespace, key, value, searchable_value, updated_at)
        SELECT client_id, '.a.', n, value, searchable_value, now() - n * interval '1 s'
        FROM portal_storeitem, generate_series(1, 1200) AS n
        WHERE client_id = %s AND namespace = '.small.'""",
        store.client,
    )

    tracemalloc.start()
    found = await keys(store, "a", filter={"n": 139})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert (found, peak < 15 * 2**20) == (["139"], True), peak
    assert await keys(store, "a", filter={"n": 1}, offset=1100, limit=2) == ["1101", "1102"]


async def test_only_the_items_of_a_page_live_longer(store, use_keys):
    use_keys(KEY)
    for name, number in {"older": 1, "found": 1, "other": 2, "expired": 1}.items():
        await store.aput(("a",), name, {"n": number}, ttl=60)
    age = "UPDATE portal_storeitem SET expires_at = now() + %s::interval WHERE client_id = %s"
    sql(age, "1 minute", store.client)
    sql(f"{age} AND key = 'expired'", "0", store.client)

    assert await keys(store, "a", filter={"n": 1}, limit=1) == ["found"]
    later = "SELECT key FROM portal_storeitem WHERE expires_at > now() + '5 min' AND client_id = %s"
    assert sql(later, store.client) == [("found",)]


async def test_items_rewritten_during_a_search_are_judged_as_they_now_are(store, use_keys):
    use_keys(KEY)
    for name, number in {"oldest": 1, "still": 1, "no longer": 1, "other": 2}.items():
        await store.aput(("a",), name, {"n": number})

    with new_connection() as writer, writer.transaction():
        # The scan does not need this table. The statement that then reads the page does.
        writer.execute("LOCK consistency_thread")
        search = asyncio.create_task(keys(store, "a", filter={"n": 1}, limit=2))
        await asyncio.to_thread(wait_for, lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        for name, source in {"no longer": "other", "still": "oldest"}.items():
            writer.execute(REWRITE, {"client": store.client, "key": name, "source": source})

    assert await search == ["still", "oldest"]


@pytest.mark.parametrize("setting", ["", KEY])
def test_text_that_only_looks_sealed_is_kept(use_keys, setting):
    use_keys(setting)
    for text in (
        encrypted_columns.MARK,
        f"{encrypted_columns.MARK}02 and more",
        f"{encrypted_columns.MARK}0200000000AAAA",
    ):
        assert encrypted_columns.unseal_text(encrypted_columns.seal_text(text)) == text
        document = json.dumps({text: [text, 1.5, None]})
        assert encrypted_columns.unseal_terms(encrypted_columns.seal_terms(document)) == document
