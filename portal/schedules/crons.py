"""Creating, finding, changing and deleting a client's crons."""

import asyncio
import uuid
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.db.models import F, QuerySet
from django.db.models.functions import Now

from consistency.approvals import guards
from consistency.base import payloads
from consistency.base.connections import orm
from consistency.base.errors import Conflict, Invalid, NotFound
from consistency.models import Client, Thread
from consistency.records.principal import Principal
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.orm_request_keys import reserve_with_orm
from consistency.records.threads.request_keys import RequestKey
from consistency.records.threads.rows import find_thread
from portal.assistants.changes import lock_assistant
from portal.assistants.presets import apply_preset, find_preset
from portal.assistants.rows import canonical_id
from portal.protocol.bodies import RunCreate
from portal.schedules.models import Cron
from portal.schedules.timing import Timing
from portal.searching import searchable
from portal.submission.runs import prepare_run

FACTORY_SECONDS = 30
MOST_TRIES = 10


def all_crons() -> QuerySet[Cron]:
    """With `now` and `thread_name` filled in."""
    crons = Cron.objects.defer("searchable_metadata")
    return crons.annotate(now=Now(), thread_name=F("thread__thread_id"))  # type: ignore[no-redef]


def timing_of(cron: Cron) -> Timing:
    return Timing(cron.schedule, cron.timezone, cron.end_time, cron.enabled)


def payload_of(cron: Cron) -> dict[str, Any]:
    return dict(payloads.load(bytes(cron.payload)))


async def find_cron(principal: Principal, cron_id: uuid.UUID) -> Cron:
    if cron := await orm.call(all_crons().filter(principal.visible, cron_id=cron_id).first):
        return cron
    raise NotFound(f"Cron {cron_id} not found.")


async def create_cron(
    principal: Principal,
    cron_id: uuid.UUID,
    thread_id: str | None,
    timing: Timing,
    payload: dict[str, Any],
    key: RequestKey | None,
) -> Cron:
    if thread_id:
        await find_thread(principal, thread_id)
    spec = await _check_run(principal, thread_id, payload)

    @orm.atomic
    def create() -> Cron:
        is_repeat = key and reserve_with_orm(key)
        now = Client.objects.values_list(Now(), flat=True).get(id=principal.client)
        columns, name = _columns(principal, timing, payload, now), payload["assistant_id"]
        if timing.end_time and timing.enabled and not (columns["next_run_date"] or is_repeat):
            raise Invalid("end_time: it comes before the first firing.")
        columns |= {
            "assistant_id": canonical_id(name),
            "own_assistant": lock_assistant(principal, name) if spec.assistant_id else None,
            "thread_id": _lock_thread(principal, thread_id) if thread_id else None,
            "shape_id": spec.shape,
        }
        cron, _ = Cron.objects.get_or_create(columns, client_id=principal.client, cron_id=cron_id)
        return all_crons().get(id=cron.id)

    return await create()


async def update_cron(
    principal: Principal, cron_id: uuid.UUID, times: dict[str, Any], changes: dict[str, Any]
) -> Cron:
    """From now on the cron fires with this principal's key.

    Otherwise a key with few scopes could have its own input run with another key's scopes.
    """
    for _ in range(MOST_TRIES):
        cron = await find_cron(principal, cron_id)
        timing, old = replace(timing_of(cron), **times), payload_of(cron)
        payload = old | changes
        if "metadata" in changes:
            payload["metadata"] = old.get("metadata", {}) | changes["metadata"]
        shape = None if "input" in changes else await shape_of(cron)
        # Disabling a cron must work even if its run would now be refused.
        if timing.enabled or changes:
            spec = await _check_run(principal, cron.thread_name, payload, shape)
            shape = shape or spec.shape
        columns = _columns(principal, timing, payload, cron.now)
        if timing == timing_of(cron):
            del columns["next_run_date"]  # A firing that is due stays due.
        columns |= {"shape_id": shape, "claimed_until": None, "updated_at": Now()}
        if await orm.call(if_unchanged(cron).update, **columns):
            return await find_cron(principal, cron_id)
    raise Conflict("Other requests keep changing this cron. Try again.")


async def delete_cron(principal: Principal, cron_id: uuid.UUID) -> None:
    deleted, _ = await orm.call(Cron.objects.filter(principal.visible, cron_id=cron_id).delete)
    if not deleted:
        raise NotFound(f"Cron {cron_id} not found.")


async def shape_of(cron: Cron) -> int | None:
    """The id of the graph schema that the cron's input was written for.

    Release 0.1.0 stored none. Such a cron is given the deployed graph's schema, and keeps it.
    """
    if cron.shape_id:
        return cron.shape_id
    payload, owner = payload_of(cron), Principal(cron.client_id, key=cron.key_id)
    spec = RunSpec(input={}, config=payload.get("config") or {}, context=payload.get("context"))
    try:
        deployment, preset = await find_preset(owner, payload["assistant_id"])
        apply_preset(preset, spec)
        async with asyncio.timeout(FACTORY_SECONDS):
            await deployment.stamp(cron.thread_name or "", spec, payload.get("metadata", {}))
    except (NotFound, TimeoutError):
        return None
    await orm.call(if_unchanged(cron).filter(shape=None).update, shape_id=spec.shape)
    return spec.shape


async def pin_schemas() -> None:
    """A worker calls this at its start: a migration may be deployed before a cron next fires."""
    unpinned, after = all_crons().filter(shape=None).defer("last_error").order_by("id"), 0
    while crons := await orm.call(list[Cron], unpinned.filter(id__gt=after)[:100]):
        for cron in crons:
            await shape_of(cron)
        after = crons[-1].id


async def _check_run(
    principal: Principal, thread_id: str | None, payload: dict[str, Any], shape: int | None = None
) -> RunSpec:
    """Refuse the cron now if each of its firings would be refused."""
    if thread_id and "on_completion" in payload:
        raise Invalid("on_run_completed: a cron on a thread always keeps that thread.")
    body = RunCreate.model_validate(payload | {"on_completion": None})
    new = await prepare_run(principal, thread_id or "", body, shape=shape)
    await guards.refuse_steering(new)
    return new.spec


def _columns(
    principal: Principal, timing: Timing, payload: dict[str, Any], now: datetime
) -> dict[str, Any]:
    return vars(timing) | {
        "key_id": principal.key,
        "payload": payloads.dump(payload),
        "searchable_metadata": searchable(payload.get("metadata", {})),
        "next_run_date": timing.next_after(now),
    }


def if_unchanged(cron: Cron) -> QuerySet[Cron]:
    return Cron.objects.filter(id=cron.id, updated_at=cron.updated_at)


def _lock_thread(principal: Principal, thread_id: str) -> int:
    threads = Thread.objects.filter(principal.visible, thread_id=thread_id)
    for key in threads.select_for_update(no_key=True).values_list("id", flat=True):
        return key
    raise NotFound(f"Thread {thread_id} not found.")
