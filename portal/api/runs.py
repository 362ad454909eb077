"""Routes for runs."""

import contextlib
import uuid
from typing import Annotated, Any, Literal

from django.http import HttpResponse
from ninja import Query, Router
from pydantic import Field

from consistency.base.errors import Conflict, Forbidden, Invalid, Stale
from consistency.operations.runs.cancel import cancel_all, cancel_run
from consistency.operations.runs.deleting import delete_run
from consistency.operations.runs.retry import retry_run
from consistency.records.principal import Scope
from consistency.records.runs.models import RunStatus, Stop
from consistency.records.runs.rows import RunRow, find_run, list_runs, run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import find_thread
from portal import reading
from portal.api import headers, selecting
from portal.api.following import modes_in, position_of, run_path, stream_response, wait_response
from portal.api.handler import ApiRequest
from portal.api.responses import LiveResponse, respond
from portal.api.withholding import RESULT_NEEDS_READ
from portal.protocol import bodies, replies
from portal.submission.runs import accept_prepared, prepare_run

router = Router(tags=["Runs"])

CancelAction = Literal["interrupt", "rollback"]


@router.post("/threads/{thread_id}/runs/stream")
async def stream(request: ApiRequest, thread_id: str, body: bodies.RunCreate) -> LiveResponse:
    """Start a run and follow it as server-sent events."""
    run = await _start_followed(request, thread_id, body)
    return stream_response(run, thread_id, spec_in(body), cancels=body.on_disconnect == "cancel")


@router.post("/threads/{thread_id}/runs/wait")
async def wait(request: ApiRequest, thread_id: str, body: bodies.RunCreate) -> LiveResponse:
    """Start a run and return its result. A failure is a 200 with `__error__` in the body."""
    has_events = "stream_mode" in body.model_fields_set
    run = await _start_followed(request, thread_id, body, has_events=has_events)
    return wait_response(run, thread_id, cancels=body.on_disconnect == "cancel")


@router.post("/threads/{thread_id}/runs", response=replies.Run)
async def create_run(request: ApiRequest, thread_id: str, body: bodies.RunCreate) -> HttpResponse:
    start = _start_followed if body.webhook else start_run
    return run_response(await start(request, thread_id, body), thread_id)


@router.get("/threads/{thread_id}/runs", response=list[replies.Run])
async def get_runs(
    request: ApiRequest,
    thread_id: str,
    limit: Annotated[int, Field(ge=1, le=bodies.LARGEST_PAGE)] = 10,
    offset: Annotated[int, Field(ge=0, le=2**31)] = 0,
    status: RunStatus | None = None,
    select: Query[list[str]] = [],  # noqa: B006
) -> HttpResponse:
    """Newest first."""
    thread = await find_thread(request.principal, thread_id)
    runs = await list_runs(thread.id, status and status.value, limit, offset)
    if not (fields := [name for name in select if name]):
        return respond([replies.run_json(run, thread_id) for run in runs])
    selecting.check_fields(fields, [*replies.Run.__annotations__, "kwargs"])
    found = []
    for run in runs:
        whole: dict[str, Any] = {**replies.run_json(run, thread_id)}
        if "kwargs" in fields:
            spec = reading.spec_of(await find_run(thread.id, run.run_id))
            whole["kwargs"] = replies.kwargs_json(spec)
        found.append({name: whole[name] for name in fields})
    return respond(found)


@router.get("/threads/{thread_id}/runs/{run_id}", response=replies.Run)
async def get_run(request: ApiRequest, thread_id: str, run_id: uuid.UUID) -> HttpResponse:
    return respond(replies.run_json(await _find(request, thread_id, run_id), thread_id))


@router.delete("/threads/{thread_id}/runs/{run_id}", response={204: None})
async def remove_run(request: ApiRequest, thread_id: str, run_id: uuid.UUID) -> HttpResponse:
    """Deletes a finished run with its input. What it wrote stays in the thread."""
    await delete_run(await _find(request, thread_id, run_id), request.principal.name)
    return HttpResponse(status=204)


@router.get("/threads/{thread_id}/runs/{run_id}/join")
async def join(
    request: ApiRequest, thread_id: str, run_id: uuid.UUID, cancel_on_disconnect: bool = False
) -> LiveResponse:
    """Wait for a run and return its result."""
    run = await _find(request, thread_id, run_id)
    if cancel_on_disconnect:
        request.principal.require(Scope.RUN, "cancel_on_disconnect")
    return wait_response(run, thread_id, cancels=cancel_on_disconnect)


@router.get("/threads/{thread_id}/runs/{run_id}/stream")
async def join_stream(
    request: ApiRequest,
    thread_id: str,
    run_id: uuid.UUID,
    stream_mode: Query[list[str]] = [],  # noqa: B006
    cancel_on_disconnect: bool = False,
    checkpoint_id: str = "",
) -> LiveResponse:
    """Follow a run from its start, or from `Last-Event-ID`.

    `checkpoint_id` is a hint that earlier events may be left out. None are.
    """
    run = await _find(request, thread_id, run_id)
    modes, spec = modes_in(stream_mode), reading.spec_of(run)
    if missing := set(modes) - set(spec.stream_modes):
        raise Invalid(f"stream_mode: the run was not started with {min(missing)!r}.")
    if cancel_on_disconnect:
        request.principal.require(Scope.RUN, "cancel_on_disconnect")
    after = position_of(request.META.get("HTTP_LAST_EVENT_ID", ""))
    return stream_response(
        run, thread_id, spec, after=after, modes=modes, cancels=cancel_on_disconnect
    )


@router.post("/threads/{thread_id}/runs/{run_id}/cancel")
async def cancel(
    request: ApiRequest,
    thread_id: str,
    run_id: uuid.UUID,
    wait: bool = False,
    action: CancelAction = "interrupt",
) -> HttpResponse | LiveResponse:
    """`rollback` also deletes the run and what it wrote. A finished run is left as it is."""
    run = await _find(request, thread_id, run_id)
    if not await cancel_run(run, Stop(action), request.principal.name) and action == "rollback":
        raise Conflict("The run has already finished, so it can no longer be rolled back.")
    if wait:
        return wait_response(run, thread_id, has_result=request.may_read)
    return HttpResponse(status=202)


@router.post("/runs/cancel", response={204: None})
async def cancel_many(
    request: ApiRequest, body: bodies.BulkCancel, action: CancelAction = "interrupt"
) -> HttpResponse:
    thread = (await find_thread(request.principal, body.thread_id)).id if body.thread_id else None
    if body.status:
        statuses: list[str] = ["pending", "running"] if body.status == "all" else [body.status]
        await cancel_all(request.principal, statuses, Stop(action), thread)
    elif thread:
        runs = [await find_run(thread, run_id) for run_id in body.run_ids]
        for run in sorted(runs, key=lambda run: -run.id):
            await cancel_run(run, Stop(action), request.principal.name)
    return HttpResponse(status=204)


@router.post("/threads/{thread_id}/runs/{run_id}/retry", response=replies.Run)
async def retry(request: ApiRequest, thread_id: str, run_id: uuid.UUID) -> HttpResponse:
    """Start a new run that carries on a failed one from its last good step."""
    failed = await _find(request, thread_id, run_id)
    run = await retry_run(failed.id, request.principal.name, headers.request_key(request))
    return run_response(run, thread_id)


async def _start_followed(
    request: ApiRequest, thread_id: str, body: bodies.RunCreate, *, has_events: bool = True
) -> RunRow:
    """Start a run whose result goes to the caller, by a wait, a stream or a webhook.

    A key without the `read` scope may do so only on a new thread, where the result can hold nothing
    but what came from the caller's own input.
    """
    if request.may_read:
        return await start_run(request, thread_id, body, has_events=has_events)
    request.needs_new_thread = True
    if not body.after_seconds:
        with contextlib.suppress(Stale):
            return await start_run(request, thread_id, body, has_events=has_events)
    raise Forbidden(RESULT_NEEDS_READ)


def spec_in(body: bodies.RunCreate) -> RunSpec:
    """The part of the run's spec that a stream needs. Building it here saves a statement."""
    gates = body.interrupt_before or body.interrupt_after or None
    return RunSpec(input=body.input, interrupt_before=gates)


async def _find(request: ApiRequest, thread_id: str, run_id: uuid.UUID) -> RunRow:
    thread = await find_thread(request.principal, thread_id)
    return await find_run(thread.id, run_id)


def run_response(run: RunRow, thread_id: str) -> HttpResponse:
    location = {"Content-Location": run_path(run, thread_id)}
    return respond(replies.run_json(run, thread_id), headers=location)


async def start_run(
    request: ApiRequest, thread_id: str, body: bodies.RunCreate, *, has_events: bool = True
) -> RunRow:
    principal = request.principal
    if_match, key = headers.if_match(request), headers.request_key(request)
    if body.after_seconds and if_match:
        raise Invalid("If-Match cannot go with after_seconds: the state may change meanwhile.")
    try:
        new = await prepare_run(principal, thread_id, body, has_events=has_events)
    except Invalid:
        # A repeated request still gets its run, even if a deploy has since made the body invalid.
        if key and (earlier := await key.find()):
            return await run_by_key(earlier.run_id)
        raise
    return await accept_prepared(principal, thread_id, body, new, if_match=if_match, key=key)
