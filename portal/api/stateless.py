"""Routes for stateless runs. Each run gets a thread of its own, which no search finds."""

import uuid
from dataclasses import replace
from typing import Annotated

from django.http import HttpResponse
from ninja import Body, Router
from pydantic import Field

from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid
from consistency.records.principal import Principal
from consistency.records.runs.rows import NewRun, RunRow, run_by_key
from consistency.records.threads.request_keys import RequestKey
from consistency.records.threads.rows import create_thread, thread_by_key
from portal.api import headers
from portal.api.following import stream_response, wait_response
from portal.api.handler import ApiRequest
from portal.api.responses import LiveResponse, respond
from portal.api.runs import run_response, spec_in
from portal.protocol import bodies, replies
from portal.submission.runs import accept_prepared, prepare_run

router = Router(tags=["Stateless runs"])

LARGEST_BATCH = 100
Batch = Annotated[list[bodies.StatelessRun], Field(min_length=1, max_length=LARGEST_BATCH)]


@router.post("/runs", response=replies.Run)
async def create_stateless(request: ApiRequest, body: bodies.StatelessRun) -> HttpResponse:
    (started,) = await _start(request, [body])
    return run_response(*started)


@router.post("/runs/stream")
async def stream_stateless(request: ApiRequest, body: bodies.StatelessRun) -> LiveResponse:
    (started,) = await _start(request, [body])
    return stream_response(*started, spec_in(body), cancels=body.on_disconnect == "cancel")


@router.post("/runs/wait")
async def wait_stateless(request: ApiRequest, body: bodies.StatelessRun) -> LiveResponse:
    (started,) = await _start(request, [body], has_events="stream_mode" in body.model_fields_set)
    return wait_response(*started, cancels=body.on_disconnect == "cancel")


@router.post("/runs/batch", response=list[replies.Run])
async def create_batch(request: ApiRequest, body: Body[Batch]) -> HttpResponse:
    """All are accepted, or none."""
    return respond([replies.run_json(*started) for started in await _start(request, body)])


async def _start(
    request: ApiRequest, batch: list[bodies.StatelessRun], *, has_events: bool = True
) -> list[tuple[RunRow, str]]:
    """Start the runs, and return each with its thread's id."""
    if headers.if_match(request):
        raise Invalid("If-Match needs a thread, and a stateless run has none.")
    principal, key = request.principal, headers.request_key(request)
    prepared = []
    for number, body in enumerate(batch):
        # A header cannot hold a line break, so no other request can have this Idempotency-Key.
        own_key = replace(key, key=f"{key.key}\n{number}") if key and number else key
        # If a failover loses the run, the repeated request gets the same thread id, so that its
        # effects get the same idempotency keys.
        seed = own_key and f"{principal.client} {own_key.fingerprint.hex()} {own_key.key}"
        thread_id = str(uuid.uuid5(uuid.NAMESPACE_OID, seed) if seed else uuid.uuid4())
        new = await prepare_run(principal, thread_id, body, has_events=has_events)
        prepared.append((thread_id, body, new, own_key))
    async with postgres.transaction():
        return [await _accept(principal, *each) for each in prepared]


async def _accept(
    principal: Principal,
    thread_id: str,
    body: bodies.StatelessRun,
    new: NewRun,
    key: RequestKey | None,
) -> tuple[RunRow, str]:
    if key and (earlier := await key.earlier_use()):
        return await run_by_key(earlier.run_id), (await thread_by_key(earlier.thread_id)).thread_id
    is_temporary = body.on_completion == "delete"
    try:
        await create_thread(principal.client, thread_id, {}, is_temporary=is_temporary)
    except Conflict:  # The Idempotency-Key has expired, and its first thread still exists.
        thread_id = str(uuid.uuid4())
        await create_thread(principal.client, thread_id, {}, is_temporary=is_temporary)
    run = await accept_prepared(principal, thread_id, body, new)
    if key:
        await key.record(run.thread, run.id)
    return run, thread_id
