"""Changes to the ledger other than a call's own: settling, migrating, erasing and expiring."""

import json
import uuid
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.effects.records import ERASED, EffectEventKind, Status
from consistency.records.graph_schemas import GraphSchema

SETTLE = """
WITH effect AS (
    UPDATE consistency_effect
    SET status = %(status)s, result = %(result)s, settled_by = %(by)s, finished_at = now(),
        is_result_typed = %(is_typed)s,
        expires_at = CASE WHEN %(status)s = 'done' THEN now() + ttl END
    WHERE id = %(effect)s
), event AS (
    INSERT INTO consistency_effectevent (effect_id, sender, what, detail, by)
    VALUES (%(effect)s, %(sender)s, %(what)s, %(detail)s, %(by)s)
), use AS (
    UPDATE consistency_effectuse SET is_open = false WHERE effect_id = %(effect)s AND is_open
    RETURNING thread_id
)
SELECT DISTINCT thread_id FROM use ORDER BY 1
"""
REKEY = """
UPDATE consistency_effect AS effect SET migrated_key = new.key, key_shape_id = %(shape)s
FROM json_to_recordset(%(keys)s::json) AS new(id bigint, key text)
WHERE effect.id = new.id AND thread_id IS NOT NULL
"""
REPLACE_POSITIONS = """
UPDATE consistency_effectuse AS use SET position = new.position
FROM json_to_recordset(%(rows)s::json) AS new(id bigint, position text) WHERE use.id = new.id
"""
# These two match the index `erased_keys`. Release 0.1.0 did not note the schema at an erasure.
HOLDS_ERASED_KEY = (
    "thread_id IS NULL AND business_key IS NOT NULL AND kind = 'node' AND status = 'done'"
)
ERASED_KEY_SHAPE = "coalesce(erased_key_shape_id, shape_id)"
ACCEPT_ERASED_KEYS = f"""
WITH accepted AS (
    UPDATE consistency_effect SET erased_key_shape_id = %(shape)s
    WHERE {HOLDS_ERASED_KEY} AND name = %(name)s AND {ERASED_KEY_SHAPE} IN (
        SELECT id FROM consistency_graphshape
        WHERE graph_id = %(graph_id)s AND generation < %(generation)s
    ) RETURNING id
)
SELECT count(*) AS effects FROM accepted
"""
# The thread's own effects, and the effects of erased threads that were replayed to it. They are
# locked, so that no other thread starts to use one meanwhile.
LOCK_OF_THREAD = """
SELECT id FROM consistency_effect WHERE id = ANY(ARRAY(
    SELECT id FROM consistency_effect WHERE thread_id = %(thread)s
    UNION SELECT effect_id FROM consistency_effectuse WHERE thread_id = %(thread)s
)) AND coalesce(thread_id = %(thread)s, true) ORDER BY id FOR NO KEY UPDATE
"""
# The business key stays, since it is only a digest. So does a result that another thread uses.
BLANK = """
WITH own AS (
    SELECT id, EXISTS (
        SELECT FROM consistency_effectuse WHERE effect_id = effect.id AND thread_id <> %(thread)s
    ) AS is_shared
    FROM consistency_effect AS effect WHERE id = ANY(%(effects)s::bigint[])
), events AS (
    UPDATE consistency_effectevent SET detail = NULL WHERE effect_id = ANY(%(effects)s::bigint[])
)
UPDATE consistency_effect AS effect
SET thread_id = NULL, run_id = NULL, key_shape_id = NULL, arguments = %(nothing)s,
    erased_key_shape_id = coalesce(key_shape_id, erased_key_shape_id),
    result = CASE WHEN is_shared THEN result WHEN status = 'done' THEN %(erased)s END
FROM own WHERE effect.id = own.id
"""
DELETE_USES = "DELETE FROM consistency_effectuse WHERE thread_id = %(thread)s"
DELETE = """
WITH uses AS (DELETE FROM consistency_effectuse WHERE effect_id = ANY(%(ids)s::bigint[])),
    events AS (DELETE FROM consistency_effectevent WHERE effect_id = ANY(%(ids)s::bigint[]))
DELETE FROM consistency_effect WHERE id = ANY(%(ids)s::bigint[])
RETURNING 'effect ' || id AS subject
"""


async def settle(
    effect: int, result: bytes | None, *, happened: bool, is_typed: bool, by: str, comment: str
) -> list[int]:
    """Return the threads that waited for the effect's outcome."""
    rows = await postgres.fetch(
        SETTLE,
        effect=effect,
        status=(Status.DONE if happened else Status.NOT_PERFORMED).value,
        result=result,
        is_typed=is_typed,
        by=by,
        sender=uuid.uuid4(),
        what=(EffectEventKind.SETTLED_DONE if happened else EffectEventKind.SETTLED_NOT_DONE).value,
        detail=payloads.dump({"message": comment}),
    )
    return [row.thread_id for row in rows]


async def store_migrated_keys(keys: list[dict[str, Any]], shape: int) -> None:
    await postgres.fetch(REKEY, keys=json.dumps(keys), shape=shape)


async def replace_positions(rows_json: str) -> None:
    await postgres.fetch(REPLACE_POSITIONS, rows=rows_json)


async def accept_erased_keys(schema: GraphSchema, name: str) -> int:
    deployed = {"shape": schema.id, "graph_id": schema.graph_id, "generation": schema.generation}
    return int((await postgres.fetch_one(ACCEPT_ERASED_KEYS, name=name, **deployed)).effects)


async def erase_effects_of(thread: int) -> None:
    effects = [row.id for row in await postgres.fetch(LOCK_OF_THREAD, thread=thread)]
    blanks = {"nothing": payloads.dump({}), "erased": payloads.dump(ERASED)}
    await postgres.fetch(BLANK, thread=thread, effects=effects, **blanks)
    await postgres.fetch(DELETE_USES, thread=thread)


async def delete_effects(ids: list[int]) -> list[str]:
    """Delete the effects, and return their subjects in the audit log."""
    return [row.subject for row in await postgres.fetch(DELETE, ids=ids)]
