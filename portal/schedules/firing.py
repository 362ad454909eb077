"""Starting the runs of crons that are due. Any worker may do it."""

import asyncio
import json
import logging
import uuid
from dataclasses import replace
from datetime import datetime, timedelta
from typing import cast

from django.db.models.functions import Now

from consistency.base.connections import orm, postgres
from consistency.base.encrypted_columns import seal_text
from consistency.base.eras import MAY_ACT
from consistency.base.errors import Conflict, Refused
from consistency.records.principal import Principal, Scope
from consistency.records.runs.outcome import origin_of
from consistency.records.threads.rows import create_thread
from portal.access.keys import principal_of_key
from portal.deployment import deployments
from portal.protocol.bodies import RunCreate
from portal.schedules.crons import all_crons, if_unchanged, payload_of, shape_of, timing_of
from portal.schedules.models import Cron
from portal.submission.limits import TooManyRequests
from portal.submission.runs import accept_prepared, prepare_run

logger = logging.getLogger(__name__)

# A firing that is due exactly at `end_time` always starts a little late, and still counts.
GRACE = timedelta(minutes=1)
CLAIM_SECONDS = 30
# A cron whose graph this worker lacks is left for one that has it.
CLAIM = f"""
UPDATE portal_cron SET claimed_until = now() + interval '{CLAIM_SECONDS} seconds' WHERE id = (
    SELECT id FROM portal_cron AS cron
    WHERE next_run_date <= now() AND (claimed_until IS NULL OR claimed_until < now())
        AND {MAY_ACT}
        AND (assistant_id IN (SELECT value FROM json_each_text(%(defaults)s::json)) OR EXISTS (
            SELECT FROM portal_assistant AS assistant JOIN portal_assistantversion AS saved
                ON saved.assistant_id = assistant.id AND saved.version = assistant.version
            WHERE assistant.id = own_assistant_id AND %(defaults)s::json -> graph_id IS NOT NULL))
    ORDER BY next_run_date LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
) RETURNING id
"""
# This commits with the run, and matches only once, so a firing is neither lost nor doubled.
# `IS TRUE` keeps Postgres from looking for one cron among all that are due at the same time.
ADVANCE = """
UPDATE portal_cron
SET next_run_date = %(next)s, claimed_until = NULL, last_fired_at = now(),
    last_run_id = %(run_id)s, last_error = %(error)s
WHERE id = %(id)s AND (next_run_date = %(due)s) IS TRUE AND updated_at = %(seen)s RETURNING id
"""
REVOKED = "The cron's key was revoked. Enable the cron with another key to carry on."


class Overtaken(Exception):
    """The cron was fired, changed or deleted meanwhile. Raising this rolls back the new run."""


async def fire_due_crons() -> None:
    defaults = json.dumps({name: each.assistant_id for name, each in deployments().items()})
    while claimed := await postgres.fetch_one(CLAIM, defaults=defaults):
        cron = await orm.call(all_crons().defer("last_error").filter(id=claimed.id).first)
        if cron and cron.next_run_date and cron.next_run_date <= cron.now:
            await fire(cron)


async def fire(cron: Cron) -> None:
    """Start one run, however many firings were missed. The next firing is counted from now."""
    principal = await principal_of_key(cron.key_id)
    if principal is None:
        await orm.call(
            if_unchanged(cron).filter(next_run_date=cron.next_run_date).update,
            enabled=False,
            next_run_date=None,
            claimed_until=None,
            updated_at=Now(),
            last_error=REVOKED,
        )
        return
    try:
        await _start_run(cron, principal)
    except Overtaken:
        pass
    except postgres.DatabaseDown:
        raise
    except (Refused, TooManyRequests) as refusal:
        await _advance(cron, error=str(refusal))
    except Exception as error:
        # The error's message is left out, because it may hold a secret.
        logger.warning("Cron %s could not fire: %s.", cron.cron_id, origin_of(error))
        await _advance(cron, error=f"Starting the run raised {type(error).__name__}.")


async def _start_run(cron: Cron, principal: Principal) -> None:
    if cron.is_paused:
        raise Conflict("An admin has paused this cron.")
    if cron.end_time and cron.now - GRACE > cron.end_time:
        raise Conflict("No worker took this firing before the cron's end time.")
    principal.require(Scope.RUN, "A cron")
    payload = payload_of(cron)
    payload["metadata"] = payload.get("metadata", {}) | {"cron_id": str(cron.cron_id)}
    is_temporary = payload.pop("on_completion", "delete") == "delete"
    # If a failover loses this firing, the repeat gets the same thread id, so that its effects get
    # the same idempotency keys.
    firing = uuid.uuid5(cron.cron_id, str(cast(datetime, cron.next_run_date).timestamp()))
    body, thread_id = RunCreate.model_validate(payload), cron.thread_name or str(firing)
    # A factory that hangs must not hold up every other cron.
    async with asyncio.timeout(CLAIM_SECONDS):
        new = await prepare_run(principal, thread_id, body, shape=await shape_of(cron))
    new = replace(new, request_id=firing)
    async with postgres.transaction():
        if cron.thread_name is None:
            await create_thread(principal.client, thread_id, {}, is_temporary=is_temporary)
        run = await accept_prepared(principal, thread_id, body, new)
        if not await _advance(cron, run_id=run.run_id):
            raise Overtaken


async def _advance(cron: Cron, *, run_id: uuid.UUID | None = None, error: str = "") -> bool:
    advanced = await postgres.fetch(
        ADVANCE,
        id=cron.id,
        due=cron.next_run_date,
        seen=cron.updated_at,
        next=timing_of(cron).next_after(cron.now),
        run_id=run_id,
        error=seal_text(error.replace("\0", "")),
    )
    return bool(advanced)
