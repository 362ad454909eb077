"""Keeps track of the keys in use, and rewrites what is stored under the first one."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.db import connection, models, transaction

from consistency import payloads
from consistency.archive.archiving import reseal_archives
from consistency.encryption.keys import SETTING, keyring
from consistency.encryption.models import KeyInUse
from consistency.refusals import Conflict

# Binary columns that hold a hash, and no payload.
HASHES = {"digest", "detail_digest", "salt", "hash", "fingerprint"}
# What a migration replaced is a payload made of payloads, which may be under other keys than it.
NESTED = "original"
PAGES = 32

STALE = """
SELECT ctid::text, {column} FROM {table}
WHERE ctid >= %(first)s::tid AND ctid < %(end)s::tid
    AND (%(is_nested)s OR substring({column} FOR length(%(prefix)s::bytea)) <> %(prefix)s)
"""
# A row that has changed since it was read is found again by the next pass.
REPLACE = "UPDATE {table} SET {column} = %s WHERE ctid = %s::tid AND {column} = %s"
FORGET_SEARCH_COPIES = [
    "UPDATE consistency_thread SET searchable_values = '{}' WHERE searchable_values <> '{}'",
    "UPDATE consistency_pendingaction SET search_text = lower(name)",
]


def check_keys() -> None:
    """Without a key, a process would fail its runs and store new data in the clear."""
    keys = keyring()
    known = [key_id.hex() for key_id in keys.by_id]
    if missing := KeyInUse.objects.exclude(id__in=known).first():
        raise Conflict(f"Stored data is encrypted with key {missing.id}, which {SETTING} lacks.")
    if keys.writing:
        KeyInUse.objects.get_or_create(id=keys.writing.id.hex())


def rewrite_all() -> Iterator[int]:
    """Yield how many values each batch rewrote. It ends after a pass that finds none."""
    writing, has_found = keyring().writing, True
    while has_found:
        has_found = False
        for table, column in _payload_columns():
            for count in _rewrite(table, column):
                has_found = True
                yield count
    yield reseal_archives()
    with connection.cursor() as cursor:
        for statement in FORGET_SEARCH_COPIES if writing else ():
            cursor.execute(statement)
    KeyInUse.objects.exclude(id=writing.id.hex() if writing else "").delete()


def _payload_columns() -> list[tuple[str, str]]:
    return [
        (model._meta.db_table, str(field.column))
        for model in apps.get_models()
        for field in model._meta.fields
        if isinstance(field, models.BinaryField) and field.name not in HASHES
    ]


def _rewrite(table: str, column: str) -> Iterator[int]:
    names = {"table": table, "column": f'"{column}"'}
    wanted: dict[str, Any] = {"prefix": payloads.prefix(), "is_nested": column == NESTED}
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_relation_size(%s) / current_setting('block_size')::int", [table])
        for page in range(0, cursor.fetchone()[0], PAGES):
            pages = {"first": f"({page},0)", "end": f"({page + PAGES},0)"}
            cursor.execute(STALE.format(**names), pages | wanted)
            rows = [
                (sealed, place, stored)
                for place, stored in cursor.fetchall()
                if (sealed := _sealed(column, stored)) != stored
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
