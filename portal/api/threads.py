"""Routes that create, read, change and delete threads."""

import uuid
from collections.abc import Mapping
from typing import Any

from django.http import HttpResponse
from ninja import Router

from consistency.approvals.bare_answers import note_sent
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Forbidden, Invalid, NotFound, Unavailable
from consistency.operations.runs.accept import accept_run
from consistency.operations.threads.copying import copy_thread
from consistency.operations.threads.erasing import erase_thread
from consistency.operations.threads.pruning import prune_thread
from consistency.records.principal import Principal, Scope
from consistency.records.runs.rows import run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import (
    ThreadRow,
    create_thread,
    find_thread,
    patch_thread,
    thread_by_key,
)
from portal.api import headers, states, thread_bodies
from portal.api.handler import ApiRequest
from portal.api.responses import respond
from portal.deployment import deployments
from portal.protocol import bodies, replies
from portal.submission.edits import prepare_edit, wait_for_edit

router = Router(tags=["Threads"])

NO_OPTIONS = thread_bodies.ThreadCreate()


@router.post("/threads", response=replies.Thread)
async def create(
    request: ApiRequest, body: thread_bodies.ThreadCreate = NO_OPTIONS
) -> HttpResponse:
    thread_id = str(uuid.uuid4()) if body.thread_id is None else body.thread_id
    bodies.check_thread_id(thread_id)
    if body.supersteps:
        return await _thread_response(request, await _create_with_state(request, thread_id, body))
    thread = await create_thread(
        request.principal.client,
        thread_id,
        body.metadata,
        exist_ok=body.if_exists == "do_nothing",
        key=headers.request_key(request),
        ttl=body.ttl.stored() if body.ttl else None,
    )
    return await _thread_response(request, thread)


@router.post("/threads/prune")
async def prune(request: ApiRequest, body: thread_bodies.Prune) -> HttpResponse:
    """Unknown ids are not counted. A thread that refuses does not hold up the others."""
    principal, count, refusals = request.principal, 0, []
    for thread_id in dict.fromkeys(body.thread_ids):
        try:
            thread = await find_thread(principal, thread_id)
            if body.strategy == "delete":
                await _erase(principal, thread)
            else:
                await prune_thread(thread.id, principal.name)
            count += 1
        except NotFound:
            continue
        except (Conflict, Forbidden) as refusal:
            refusals.append(f"{thread_id}: {refusal}")
    if refusals:
        raise Conflict(f"{count} pruned, and {len(refusals)} not. {' '.join(refusals[:5])}")
    return respond({"pruned_count": count})


@router.get("/threads/{thread_id}", response=replies.Thread)
async def get(request: ApiRequest, thread_id: str, include: str = "") -> HttpResponse:
    included = {name.strip() for name in include.split(",")} - {""}
    if unknown := included - {"ttl"}:
        raise Invalid(f"include: {min(unknown)!r} is not supported. There is only 'ttl'.")
    thread = await find_thread(request.principal, thread_id)
    return await _thread_response(
        request, thread, {"ttl": replies.ttl_json(thread)} if included else {}
    )


@router.patch("/threads/{thread_id}", response=replies.Thread)
async def patch(
    request: ApiRequest, thread_id: str, body: thread_bodies.ThreadPatch
) -> HttpResponse:
    """Merges top-level keys into the metadata."""
    ttl = body.ttl.stored() if body.ttl else None
    thread = await patch_thread(request.principal, thread_id, body.metadata, ttl)
    if "return=minimal" in request.META.get("HTTP_PREFER", ""):
        return HttpResponse(status=204)
    return await _thread_response(request, thread)


@router.delete("/threads/{thread_id}", response={204: None})
async def delete(request: ApiRequest, thread_id: str) -> HttpResponse:
    """Erases its content everywhere, and ends its runs."""
    await _erase(request.principal, await find_thread(request.principal, thread_id))
    return HttpResponse(status=204)


@router.post("/threads/{thread_id}/copy", response=replies.Thread)
async def copy(request: ApiRequest, thread_id: str) -> HttpResponse:
    """A paused thread's copy is busy for a moment, until it has asked its own question."""
    source = await find_thread(request.principal, thread_id)
    deployment = deployments().get(source.graph_id)
    if source.graph_id and not deployment:
        raise Conflict(f"The thread's graph {source.graph_id!r} is no longer deployed.")
    copied = await copy_thread(
        source.id,
        request.principal.name,
        has_policy=bool(deployment and deployment.has_policy),
        key=headers.request_key(request),
    )
    return await _thread_response(request, copied)


async def _erase(principal: Principal, thread: ThreadRow) -> None:
    await erase_thread(thread.id, principal.name, may_erase_verdicts=principal.may(Scope.STEER))


async def _create_with_state(
    request: ApiRequest, thread_id: str, body: thread_bodies.ThreadCreate
) -> ThreadRow:
    """Create a thread from supersteps. If they cannot be applied, the thread is erased again."""
    principal, key = request.principal, headers.request_key(request)
    principal.require(Scope.STEER, "Creating a thread with supersteps")
    graph_id = body.metadata.get("graph_id")
    if not isinstance(graph_id, str) or graph_id not in deployments():
        raise Invalid("supersteps: metadata.graph_id must name a deployed graph.")
    steps = [[(each.update, each.as_node) for each in step.updates] for step in body.supersteps]
    spec = RunSpec(edit={"values": None, "as_node": None, "supersteps": steps})
    new = await prepare_edit(graph_id, thread_id, spec)
    async with postgres.transaction():
        if key and (earlier := await key.earlier_use()):
            thread = await thread_by_key(earlier.thread_id)
            run = earlier.run_id and await run_by_key(earlier.run_id)
        else:
            try:
                ttl = body.ttl.stored() if body.ttl else None
                thread = await create_thread(principal.client, thread_id, body.metadata, ttl=ttl)
            except Conflict:
                if body.if_exists == "raise":
                    raise
                thread, run = await find_thread(principal, thread_id), None
            else:
                run = await accept_run(principal, thread_id, new)
            if key:
                await key.record(thread.id, run and run.id)
    if not run:
        return thread
    try:
        await wait_for_edit(run)
    except (Invalid, Unavailable):
        async with postgres.transaction():
            if key:
                await key.forget()
            await erase_thread(thread.id, None)
        raise
    return await find_thread(principal, thread.thread_id)


async def _thread_response(
    request: ApiRequest, thread: ThreadRow, more: Mapping[str, Any] = {}
) -> HttpResponse:
    found = await states.current_state(thread) if request.may_read else None
    await note_sent(found.questions if found else ())
    return respond({**replies.thread_json(thread, found.state if found else None), **more})
