"""The ledger in Postgres. Each statement is safe to repeat, and so waits out an outage."""

import contextlib
import time
import uuid
from collections.abc import Collection
from functools import partial
from typing import Any, Protocol

from psycopg.errors import UniqueViolation

from consistency.base.connections import postgres
from consistency.base.locks.fence import HELD, RECEIPT, Fence
from consistency.effects.provider_keys import NEXT_KEY, series_of
from consistency.effects.records import (
    EffectEventKind,
    EffectRecord,
    Intent,
    PastCall,
    Slot,
    Status,
    Use,
)
from consistency.records.incidents.counting import stale_write
from consistency.storage.checkpoints.commit import SUSPICIOUS_WAIT

RECORD = """effect.id, provider_key, effect.status, sender, result, is_result_typed,
    effect.shape_id,
    effect.status = 'started' AND effect.thread_id = %(thread)s AND effect.fence <> %(fence)s
        AS is_abandoned,
    extract(epoch FROM now() - sent_at)::float AS seconds_since_sent"""
# A run that has been told to stop finishes the effects that it has begun, and begins no more. A run
# in a restored database begins none either: it returns to the queue and waits there.
MAY_BEGIN = f"""{HELD}, may_begin AS MATERIALIZED (
    SELECT now.name FROM held, consistency_era() AS now, consistency_run
    WHERE id = %(run)s AND stop = '' AND (held_since IS NULL OR %(label)s = '(model)')
)"""
FILL_SLOT = """
    INSERT INTO consistency_effectuse
        (thread_id, run_id, position, label, digest, ordinal, effect_id, is_open)
    SELECT %(thread)s, %(run)s, %(position)s, %(label)s, %(digest)s, %(ordinal)s, id,
        status IN ('started', 'unknown')
    FROM effect
    ON CONFLICT (thread_id, position, label, digest, ordinal) DO UPDATE
    SET effect_id = excluded.effect_id, run_id = excluded.run_id, is_open = excluded.is_open
"""
LOG = """
    INSERT INTO consistency_effectevent (effect_id, sender, what, provider_key)
    SELECT id, sender, %(what)s, provider_key FROM effect
"""
ANSWER = f"""
SELECT {RECORD}, (SELECT {RECEIPT} FROM effect) FROM may_begin LEFT JOIN effect ON true
"""

USES = """
SELECT use.id, position, label, digest, ordinal, effect_id, effect.status,
    coalesce(effect.ttl > '0', true) AS is_keyed,
    coalesce(effect.finished_at < max(effect.sent_at) FILTER (
        WHERE effect.status <> 'not_performed' AND kind <> 'model'
    ) OVER (PARTITION BY position), false) AS is_followed {more}
FROM consistency_effectuse AS use JOIN consistency_effect AS effect ON effect.id = effect_id
WHERE use.thread_id = %(thread)s AND {chosen} ORDER BY use.id
"""
USES_AT = USES.format(more="", chosen="position = %(position)s")
# `is_spent`: the effect has answered another call. With key fields, only later calls count.
PAST_CALLS = USES.format(
    more=""", effect.shape_id, effect.arguments, EXISTS (
        SELECT FROM consistency_effectuse AS other
        WHERE other.effect_id = effect.id AND other.thread_id = use.thread_id
            AND other.id <> ALL(%(uses)s::bigint[]) AND (other.id > use.id OR effect.ttl = '0')
    ) AS is_spent""",
    chosen="use.id = ANY(%(uses)s::bigint[]) AND kind <> 'model'",
)
GET = f"SELECT {RECORD} FROM consistency_effect AS effect WHERE id = %(effect)s"
INSERT = f"""
WITH {MAY_BEGIN}, wanted AS (
    SELECT name FROM may_begin WHERE %(kind)s <> 'model' AND NOT EXISTS (
        SELECT FROM consistency_effect
        WHERE client_id = %(client)s AND business_key = %(business_key)s
    )
), {NEXT_KEY}, effect AS (
    INSERT INTO consistency_effect (client_id, thread_id, run_id, fence, kind, name, node,
        provider_key, arguments, business_key, ttl, result_schema, sender, status, result,
        finished_at, shape_id, key_shape_id)
    SELECT %(client)s, %(thread)s, %(run)s, %(fence)s, %(kind)s, %(name)s, %(node)s,
        key, %(arguments)s, %(business_key)s, make_interval(secs => %(ttl)s::float),
        %(result_schema)s::jsonb, %(sender)s, %(status)s, %(result)s::bytea,
        CASE WHEN %(status)s = 'done' THEN now() END, %(shape)s, %(shape)s
    FROM (
        SELECT key FROM next_key UNION ALL SELECT %(sender)s FROM may_begin WHERE %(kind)s = 'model'
    ) AS keys
    ON CONFLICT DO NOTHING RETURNING *
), use AS ({FILL_SLOT}), event AS ({LOG})
{ANSWER}
"""
# The `ttl` that is declared now counts, whatever it was when the effect was recorded.
HAS_EXPIRED = """coalesce(
    effect.status = 'done' AND finished_at + make_interval(secs => %(ttl)s::float) < now(), false
)"""
# Why an insert did nothing: it had succeeded and its reply was lost, or the business key is taken.
CONFLICTS = f"""
SELECT {RECORD}, {HAS_EXPIRED} AS has_expired FROM consistency_effect AS effect
WHERE id IN (
    SELECT effect_id FROM consistency_effectevent WHERE sender = %(sender)s UNION ALL
    SELECT id FROM consistency_effect WHERE client_id = %(client)s AND business_key = %(key)s
)
"""
FREE_KEY = "UPDATE consistency_effect SET business_key = NULL WHERE id = %(effect)s"
# Release 0.1.0 did not set `is_key_spent`, so `is_spent` also looks at the status.
TAKE = f"""
WITH {MAY_BEGIN}, taken AS MATERIALIZED (
    SELECT is_key_spent OR (status = 'not_performed' AND settled_by = '') AS is_spent
    FROM consistency_effect WHERE id = %(effect)s AND EXISTS (SELECT FROM may_begin)
        AND sender = %(seen_sender)s AND status = %(seen_status)s
    FOR UPDATE
), wanted AS (
    SELECT name FROM may_begin, taken WHERE is_spent AND %(is_undone)s
), {NEXT_KEY}, effect AS (
    UPDATE consistency_effect
    SET status = 'started', sender = %(sender)s, thread_id = %(thread)s, run_id = %(run)s,
        fence = %(fence)s, settled_by = '', result = NULL, finished_at = NULL,
        is_result_typed = true, arguments = %(arguments)s, node = %(node)s,
        shape_id = %(shape)s, key_shape_id = coalesce(key_shape_id, %(shape)s),
        ttl = make_interval(secs => %(ttl)s::float),
        provider_key = coalesce((SELECT key FROM next_key), provider_key),
        is_key_spent = is_key_spent AND %(what)s <> 'sent',
        sent_at = CASE WHEN status = 'not_performed' OR EXISTS (SELECT FROM wanted) THEN now()
            ELSE sent_at END
    WHERE id = %(effect)s AND EXISTS (SELECT FROM taken)
    RETURNING *
), use AS ({FILL_SLOT}), event AS ({LOG})
{ANSWER}
"""
# FOR SHARE keeps an operator from settling the effect between reading it and filling the slot.
LINK = f"""
WITH {MAY_BEGIN}, current AS (
    SELECT * FROM consistency_effect WHERE id = %(effect)s AND EXISTS (SELECT FROM may_begin)
    FOR SHARE
), effect AS (SELECT * FROM current WHERE status IN ('done', 'unknown')), use AS ({FILL_SLOT})
SELECT {RECORD}, (SELECT {RECEIPT} FROM effect)
FROM may_begin LEFT JOIN current AS effect ON true
"""
# No era check: a result is worth storing even after a restore, which may have lost its intent.
CONCLUDE = f"""
WITH {HELD}, effect AS (
    UPDATE consistency_effect
    SET status = %(status)s, result = %(detail)s, finished_at = now(),
        expires_at = CASE WHEN %(status)s = 'done' THEN now() + ttl END,
        is_key_spent = %(spends_key)s
    WHERE id = %(effect)s AND sender = %(sender)s AND %(status)s <> 'started'
        AND EXISTS (SELECT FROM held)
    RETURNING id
), spent AS (
    UPDATE consistency_effect SET is_key_spent = true
    WHERE id = %(effect)s AND sender = %(sender)s AND %(status)s = 'started' AND %(spends_key)s
), use AS (
    UPDATE consistency_effectuse SET is_open = false
    WHERE effect_id = (SELECT id FROM effect) AND is_open
), event AS (
    INSERT INTO consistency_effectevent (effect_id, sender, what, detail, is_late)
    SELECT id, %(sender)s, %(what)s,
        CASE WHEN NOT EXISTS (SELECT FROM effect) THEN %(detail)s::bytea END,
        NOT EXISTS (SELECT FROM held)
    FROM consistency_effect WHERE id = %(effect)s AND EXISTS (
        SELECT FROM consistency_effectevent WHERE sender = %(sender)s
    ) ON CONFLICT DO NOTHING
)
SELECT FROM held
"""


class Origin(Protocol):
    """What would still identify a run if the database lost it and its client sent it again."""

    thread_id: str

    async def turn_digest(self) -> str: ...

    async def repeats_effects(self) -> bool: ...


class PostgresStore:
    def __init__(
        self, fence: Fence, client: int, run: int, shape: int | None, origin: Origin
    ) -> None:
        self.fence, self._origin = fence, origin
        self._holder = {"thread": fence.thread, "fence": fence.number, "client": client, "run": run}
        self._holder["shape"] = shape

    async def uses_at(self, position: str) -> list[Use]:
        return list(map(_use, await self._fetch(USES_AT, position=position)))

    async def past_calls(self, uses: Collection[int]) -> list[PastCall]:
        rows = await self._fetch(PAST_CALLS, uses=list(uses))
        return [
            PastCall(row.id, _use(row), row.shape_id, row.arguments)
            for row in rows
            if not row.is_spent
        ]

    async def get(self, effect: int) -> EffectRecord:
        return _record((await self._fetch(GET, effect=effect))[0])

    async def may_repeat_unrecorded(self, intent: Intent) -> bool:
        rows = await self._fetch(CONFLICTS, sender=None, key=intent.business_key, ttl=intent.ttl)
        is_known = any(row.status != Status.NOT_PERFORMED and not row.has_expired for row in rows)
        return is_known or await self._origin.repeats_effects()

    async def claim(self, intent: Intent, sender: uuid.UUID) -> EffectRecord:
        while not (record := await self._insert(intent, sender, None)):
            rows = await self._fetch(
                CONFLICTS, sender=sender, key=intent.business_key, ttl=intent.ttl
            )
            if rows and not rows[0].has_expired:
                return _record(rows[0])
            for row in rows:
                await self._fetch(FREE_KEY, effect=row.id)
        return record

    async def take(
        self,
        record: EffectRecord,
        intent: Intent,
        sender: uuid.UUID,
        why: EffectEventKind,
        is_undone: bool,
    ) -> EffectRecord:
        taken = await self._write(
            TAKE,
            effect=record.id,
            sender=sender,
            seen_sender=record.sender,
            seen_status=record.status,
            what=why.value,
            is_undone=is_undone,
            series=await self._series_of(intent),
            arguments=intent.arguments,
            node=intent.node,
            ttl=intent.ttl,
            **intent.slot._asdict(),
        )
        return taken or await self.get(record.id)

    async def link(self, record: EffectRecord, slot: Slot) -> EffectRecord:
        return await self._write(LINK, effect=record.id, **slot._asdict()) or record

    async def conclude(
        self,
        record: EffectRecord,
        what: EffectEventKind,
        detail: bytes,
        status: Status,
        spends_key: bool,
    ) -> None:
        ending = {"what": what.value, "detail": detail, "status": status.value}
        which = {"effect": record.id, "sender": record.sender, "era": None}
        if not await self._fetch(CONCLUDE, spends_key=spends_key, **which, **ending):
            raise stale_write()

    async def remember(self, intent: Intent, result: bytes) -> None:
        await self._insert(intent, uuid.uuid4(), result)

    async def _insert(
        self, intent: Intent, sender: uuid.UUID, result: bytes | None
    ) -> EffectRecord | None:
        status = Status.DONE if result else Status.STARTED
        what = EffectEventKind.RETURNED if result else EffectEventKind.SENT
        fields = vars(intent) | intent.slot._asdict() | {"kind": intent.kind.value}
        fields |= {"status": status.value, "what": what.value, "result": result}
        fields["series"] = None if result else await self._series_of(intent)
        # A violation means that this statement succeeded before, and its reply was lost.
        with contextlib.suppress(UniqueViolation):
            return await self._write(INSERT, sender=sender, **fields)
        return None

    async def _series_of(self, intent: Intent) -> uuid.UUID:
        thread = None if intent.is_global else self._origin.thread_id
        turn = None if intent.business_key else await self._origin.turn_digest()
        return series_of(self._holder["client"], thread, turn, intent.likeness)

    async def _write(self, statement: str, **params: Any) -> EffectRecord | None:
        asked_at = time.monotonic()
        write = partial(self.fence.fetch, statement, **self._holder, **params)
        rows = await postgres.until_it_answers(write)
        may_be_stale = time.monotonic() - asked_at > SUSPICIOUS_WAIT
        if not rows or (may_be_stale and not await self.fence.is_current()):
            raise stale_write()
        return _record(rows[0]) if rows[0].id else None

    async def _fetch(self, statement: str, **params: Any) -> list[Any]:
        return await postgres.until_it_answers(
            lambda: postgres.fetch(statement, **self._holder, **params)
        )


def _use(row: Any) -> Use:
    slot = Slot(row.position, row.label, row.digest, row.ordinal)
    return Use(slot, row.effect_id, row.status, row.is_keyed, row.is_followed)


def _record(row: Any) -> EffectRecord:
    return EffectRecord(**{name: getattr(row, name) for name in EffectRecord.__dataclass_fields__})
