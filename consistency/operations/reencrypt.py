"""Checks that this process has every key in use, and re-encrypts data with the first key."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from django.apps import apps
from django.db import connection, models, transaction

from consistency.approvals import updates as action_updates
from consistency.base import payloads
from consistency.base.encrypted_columns import MARK
from consistency.base.encrypted_fields import Sealed
from consistency.base.encryption_keys import SETTING, keyring
from consistency.base.errors import Conflict
from consistency.operations.threads.archiving import reseal_archives
from consistency.records.encryption_keys import KeyInUse
from consistency.records.threads import updates as thread_updates

# Binary columns that hold a hash, and no payload.
HASHES = {"digest", "detail_digest", "salt", "hash", "fingerprint"}
# A migration's copy of the original state nests payloads, which may each have another key.
NESTED = "original"
PAGES = 32

PAGE_COUNT = "SELECT pg_relation_size(%s) / current_setting('block_size')::int"
STALE = """
SELECT ctid::text, {name}::{read_as} FROM {table}
WHERE ctid >= %(first)s::tid AND ctid < %(end)s::tid AND {is_stale}
"""
OTHER_PREFIX = "substring({0} FOR length(%(prefix)s::bytea)) <> %(prefix)s"
# JSON puts a quote or a brace before the mark.
NOT_UNDER_KEY = "strpos(left({0}::text, 32), %(key_mark)s) = 0"
IS_SEALED = "strpos(left({0}::text, 32), %(mark)s) > 0"
# A row that has changed since it was read is found again by the next pass.
REPLACE = """
UPDATE {table} SET {name} = %(sealed)s::{kind}
WHERE ctid = %(place)s::tid AND {name}::{read_as} = %(stored)s
"""


class Column(NamedTuple):
    table: str
    name: str
    kind: str | None
    read_as: str
    # SQL that picks the values that may need rewriting.
    is_stale: str
    resealed: Callable[[Any], Any]


def check_keys() -> None:
    """Without a key, a process would fail its runs and store new data in the clear."""
    known = [key_id.hex() for key_id in keyring().by_id]
    if missing := KeyInUse.objects.exclude(id__in=known).first():
        raise Conflict(f"Stored data is encrypted with key {missing.id}, which {SETTING} lacks.")


def rewrite_all() -> Iterator[int]:
    """Yield how many values each batch rewrote, until a whole pass finds nothing to rewrite."""
    writing, has_found = keyring().writing, True
    while has_found:
        has_found = False
        for column in _columns():
            for count in _rewrite(column):
                has_found = True
                yield count
    yield reseal_archives()
    if writing:  # The copies that are kept for searching are not encrypted.
        thread_updates.clear_search_values()
        action_updates.clear_search_text()


def _columns() -> Iterator[Column]:
    for model in apps.get_models():
        for field in model._meta.fields:
            table, name, kind = model._meta.db_table, f'"{field.column}"', field.db_type(connection)
            if isinstance(field, Sealed):
                is_stale = NOT_UNDER_KEY if keyring().writing else IS_SEALED
                yield Column(table, name, kind, "text", is_stale.format(name), field.resealed)
            elif isinstance(field, models.BinaryField) and field.name not in HASHES:
                is_stale = "true" if field.column == NESTED else OTHER_PREFIX.format(name)
                yield Column(table, name, kind, "bytea", is_stale, partial(_sealed, field.column))


def _rewrite(column: Column) -> Iterator[int]:
    names = column._asdict()
    wanted: dict[str, Any] = {"prefix": payloads.prefix(), "mark": MARK + payloads.ENCRYPTED.hex()}
    wanted["key_mark"] = MARK + payloads.prefix().hex()
    with connection.cursor() as cursor:
        cursor.execute(PAGE_COUNT, [column.table])
        for page in range(0, cursor.fetchone()[0], PAGES):
            pages = {"first": f"({page},0)", "end": f"({page + PAGES},0)"}
            cursor.execute(STALE.format(**names), pages | wanted)
            rows = [
                {"sealed": sealed, "place": place, "stored": stored}
                for place, stored in cursor.fetchall()
                if (sealed := column.resealed(stored)) != stored
            ]
            # One row to a transaction, so that it cannot deadlock with a run.
            for row in rows:
                with transaction.atomic():
                    cursor.execute("SET LOCAL interlock.reencrypting = on")
                    cursor.execute("SET LOCAL synchronous_commit = off")
                    cursor.execute(REPLACE.format(**names), row)
            if rows:
                yield len(rows)


def _sealed(column: str, stored: bytes) -> bytes:
    if column != NESTED:
        return payloads.seal(payloads.unseal(stored))
    original: dict[str, Any] = payloads.load(stored)
    for rows in original.values():
        for row in rows if isinstance(rows, list) else ():
            row |= {k: _sealed(k, v) for k, v in row.items() if isinstance(v, bytes)}
    if keyring().writing:
        original["searchable"] = "{}"
    return payloads.dump(original)
