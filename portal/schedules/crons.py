"""Creating, finding, changing and deleting a client's crons."""

import asyncio
import uuid
from dataclasses import replace
from typing import Any

from consistency.approvals import guards
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.encrypted_columns import seal_terms
from consistency.base.errors import Conflict, Invalid, NotFound
from consistency.records.principal import Principal
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.request_keys import RequestKey
from consistency.records.threads.rows import find_thread
from portal.assistants.changes import lock_assistant
from portal.assistants.presets import apply_preset, find_preset
from portal.assistants.rows import canonical_id
from portal.protocol.bodies import RunCreate
from portal.schedules.timing import Timing
from portal.searching import as_jsonb
from portal.submission.runs import prepare_run

CRONS = """
SELECT * FROM (
    SELECT cron.id, cron.client_id, cron_id, key_id, cron.assistant_id, thread.thread_id, schedule,
        timezone, end_time, enabled, payload, cron.searchable_metadata, is_paused, next_run_date,
        cron.shape_id, last_run_id, last_error, cron.created_at, cron.updated_at, now() AS now
    FROM portal_cron AS cron LEFT JOIN consistency_thread AS thread ON thread.id = cron.thread_id
) AS crons
"""
BY_ID = f"{CRONS} WHERE client_id = %(client)s AND cron_id = %(cron_id)s"
MATCHING = f"""{CRONS}
WHERE client_id = %(client)s AND searchable_metadata @> ANY(%(metadata)s::jsonb[])
    AND assistant_id = coalesce(%(assistant_id)s, assistant_id)
    AND enabled = coalesce(%(enabled)s, enabled)
    AND (%(thread_id)s::text IS NULL OR thread_id = %(thread_id)s)"""
CREATE = """
INSERT INTO portal_cron (client_id, cron_id, key_id, assistant_id, own_assistant_id, thread_id,
    schedule, timezone, end_time, enabled, payload, searchable_metadata, next_run_date, shape_id)
VALUES (%(client)s, %(cron_id)s, %(key)s, %(assistant_id)s, %(own_assistant)s, %(thread)s,
    %(schedule)s, %(timezone)s, %(end_time)s, %(enabled)s, %(payload)s, %(searchable)s::jsonb,
    %(next)s, %(shape)s)
ON CONFLICT DO NOTHING
"""
# A firing that is due, and still wanted, stays due.
UPDATE = """
UPDATE portal_cron
SET key_id = %(key)s, schedule = %(schedule)s, timezone = %(timezone)s, end_time = %(end_time)s,
    enabled = %(enabled)s, payload = %(payload)s, searchable_metadata = %(searchable)s::jsonb,
    next_run_date = CASE WHEN %(is_retimed)s THEN %(next)s ELSE next_run_date END,
    shape_id = %(shape)s, claimed_until = NULL, updated_at = clock_timestamp()
WHERE id = %(id)s AND updated_at = %(seen)s RETURNING id
"""
DELETE = """
DELETE FROM portal_cron WHERE client_id = %(client)s AND cron_id = %(cron_id)s RETURNING id
"""
UNPINNED = f"{CRONS} WHERE shape_id IS NULL AND id > %(after)s ORDER BY id LIMIT 100"
PIN = """
UPDATE portal_cron SET shape_id = %(shape)s
WHERE id = %(id)s AND shape_id IS NULL AND updated_at = %(seen)s
"""
NOW = "SELECT now()"
FACTORY_SECONDS = 30
MOST_TRIES = 10

# A row of `CRONS`.
CronRow = Any


def timing_of(cron: CronRow) -> Timing:
    return Timing(cron.schedule, cron.timezone, cron.end_time, cron.enabled)


async def find_cron(client: int, cron_id: uuid.UUID) -> CronRow:
    if cron := await postgres.fetch_one(BY_ID, client=client, cron_id=cron_id):
        return cron
    raise NotFound(f"Cron {cron_id} not found.")


async def create_cron(
    principal: Principal,
    cron_id: uuid.UUID,
    thread_id: str | None,
    timing: Timing,
    payload: dict[str, Any],
    key: RequestKey | None,
) -> CronRow:
    client, name = principal.client, payload["assistant_id"]
    if thread_id:
        await find_thread(principal, thread_id)
    spec = await _check_run(principal, thread_id, payload)
    async with postgres.transaction():
        is_repeat = key and await replace(key, is_for_thread=False).earlier_use()
        columns = _columns(timing, payload, (await postgres.fetch_one(NOW)).now)
        if timing.end_time and timing.enabled and not (columns["next"] or is_repeat):
            raise Invalid("end_time: it comes before the first firing.")
        await postgres.fetch(
            CREATE,
            client=client,
            cron_id=cron_id,
            key=principal.key,
            assistant_id=canonical_id(name),
            own_assistant=await lock_assistant(client, name) if spec.assistant_id else None,
            shape=spec.shape,
            thread=(await find_thread(principal, thread_id, lock=True)).id if thread_id else None,
            **columns,
        )
        return await find_cron(client, cron_id)


async def update_cron(
    principal: Principal, cron_id: uuid.UUID, times: dict[str, Any], changes: dict[str, Any]
) -> CronRow:
    """It passes to this key, or a weak key could put its own words in a strong key's mouth."""
    for _ in range(MOST_TRIES):
        cron = await find_cron(principal.client, cron_id)
        timing, old = replace(timing_of(cron), **times), payloads.load(cron.payload)
        payload = old | changes
        if "metadata" in changes:
            payload["metadata"] = old.get("metadata", {}) | changes["metadata"]
        shape = None if "input" in changes else await shape_of(cron)
        # Switching it off must work even if its run has since become impossible.
        if timing.enabled or changes:
            spec = await _check_run(principal, cron.thread_id, payload, shape)
            shape = shape or spec.shape
        if await postgres.fetch(
            UPDATE,
            id=cron.id,
            seen=cron.updated_at,
            key=principal.key,
            shape=shape,
            is_retimed=timing != timing_of(cron),
            **_columns(timing, payload, cron.now),
        ):
            return await find_cron(principal.client, cron_id)
    raise Conflict("Others keep changing this cron. Try again.")


async def delete_cron(client: int, cron_id: uuid.UUID) -> None:
    if not await postgres.fetch(DELETE, client=client, cron_id=cron_id):
        raise NotFound(f"Cron {cron_id} not found.")


async def shape_of(cron: CronRow) -> int | None:
    """That of its input. A cron that release 0.1.0 stored has none, and gets today's for good."""
    if cron.shape_id:
        return int(cron.shape_id)
    payload = payloads.load(cron.payload)
    spec = RunSpec(input={}, config=payload.get("config") or {}, context=payload.get("context"))
    try:
        deployment, preset = await find_preset(cron.client_id, payload["assistant_id"])
        apply_preset(preset, spec)
        async with asyncio.timeout(FACTORY_SECONDS):
            await deployment.stamp(cron.thread_id or "", spec, payload.get("metadata", {}))
    except (NotFound, TimeoutError):
        return None
    await postgres.fetch(PIN, id=cron.id, seen=cron.updated_at, shape=spec.shape)
    return spec.shape


async def pin_shapes() -> None:
    """For a worker that starts, since a migration may be deployed before a cron next fires."""
    after = 0
    while crons := await postgres.fetch(UNPINNED, after=after):
        for cron in crons:
            await shape_of(cron)
        after = crons[-1].id


async def _check_run(
    principal: Principal, thread_id: str | None, payload: dict[str, Any], shape: int | None = None
) -> RunSpec:
    """Refuse now what each firing would refuse."""
    if thread_id and "on_completion" in payload:
        raise Invalid("on_run_completed: a cron on a thread always keeps that thread.")
    body = RunCreate.model_validate(payload | {"on_completion": None})
    new = await prepare_run(principal, thread_id or "", body, shape=shape)
    await guards.refuse_steering(new)
    return new.spec


def _columns(timing: Timing, payload: dict[str, Any], now: Any) -> dict[str, Any]:
    return vars(timing) | {
        "payload": payloads.dump(payload),
        "searchable": seal_terms(as_jsonb(payload.get("metadata", {}))),
        "next": timing.next_after(now),
    }
