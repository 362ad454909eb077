"""Writing to the audit log, in the transaction of the change that is recorded."""

import hashlib
import json
import secrets
from collections.abc import Iterable
from typing import Any

from django.db import connection

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.values.jsonform import to_json

SALT_SIZE = 16

RECORD = """
WITH entry AS (
    INSERT INTO consistency_auditentry (actor, event, subject, client, thread_id,
        detail_digest, digest)
    VALUES (%(actor)s, %(event)s, %(subject)s, %(client)s, %(thread_id)s,
        %(detail_digest)s, %(digest)s)
    RETURNING id
)
INSERT INTO consistency_auditdetail (entry_id, salt, data) SELECT id, %(salt)s, %(data)s FROM entry
"""
NAMES = """
SELECT id, (SELECT name FROM consistency_client WHERE id = client_id) AS client, thread_id
FROM consistency_thread WHERE id = ANY(%(threads)s::bigint[])
"""
# By subject, because the client that an entry names may have been renamed since.
ERASE_DETAILS = """
DELETE FROM consistency_auditdetail WHERE entry_id = ANY(ARRAY(
    SELECT id FROM consistency_auditentry WHERE subject = ANY(%(subjects)s::text[])
))
"""


async def record(
    actor: str, event: str, subject: str, *, thread: int | None = None, **detail: Any
) -> None:
    names = (await names_of([thread]))[thread] if thread else ("", "")
    await record_named(actor, event, subject, names, detail)


async def names_of(threads: Iterable[int]) -> dict[int, tuple[str, str]]:
    """The client's name and the public id of each thread."""
    rows = await postgres.fetch(NAMES, threads=list(threads))
    return {row.id: (row.client, row.thread_id) for row in rows}


async def record_named(
    actor: str, event: str, subject: str, names: tuple[str, str], detail: dict[str, Any]
) -> None:
    """For a caller that has already read the `names` of the client and the thread."""
    await postgres.fetch(RECORD, **_columns([actor, event, subject, *names], detail))


def record_with_orm(actor: str, event: str, subject: str, **detail: Any) -> None:
    """For a change made through the ORM: call it inside that change's `atomic` block."""
    with connection.cursor() as cursor:
        cursor.execute(RECORD, _columns([actor, event, subject, "", ""], detail))


async def erase_details(subjects: list[str]) -> None:
    await postgres.fetch(ERASE_DETAILS, subjects=subjects)


def detail_digest(salt: bytes, detail_json: bytes) -> bytes:
    return hashlib.sha256(salt + detail_json).digest()


def entry_digest(fields: list[str], of_detail: bytes) -> bytes:
    """`fields` are the actor, event, subject, client and thread id."""
    return hashlib.sha256(json.dumps(fields).encode() + of_detail).digest()


def _columns(fields: list[str], detail: dict[str, Any]) -> dict[str, Any]:
    # The detail is stored as JSON, so that reading it never needs the graph's classes.
    salt, detail_json = secrets.token_bytes(SALT_SIZE), to_json(detail)
    of_detail = detail_digest(salt, detail_json)
    return {
        **dict(zip(("actor", "event", "subject", "client", "thread_id"), fields, strict=True)),
        "salt": salt,
        "data": payloads.dump(detail_json),
        "detail_digest": of_detail,
        "digest": entry_digest(fields, of_detail),
    }
