"""Routes for threads and their state."""

import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from django.http import HttpResponse
from langchain_core.runnables import RunnableConfig
from langgraph.types import StateSnapshot
from ninja import Router

from consistency import payloads
from consistency.approvals.actions import open_interrupt_ids
from consistency.checkpoints import steps
from consistency.checkpoints.reader import address
from consistency.refusals import Conflict, Invalid, NotFound, Unavailable
from consistency.runs.accept import accept_run
from consistency.runs.cancel import withdraw_if_waiting
from consistency.runs.follow import until_ended
from consistency.runs.order import Order
from consistency.runs.rows import NewRun, RunRow, run_by_key
from consistency.threads.rows import ThreadRow, create_thread, find_thread
from consistency.threads.state import NO_STATE, ThreadState, revision_of
from portal.access.models import Scope
from portal.api import bodies, shapes
from portal.api.handler import ApiRequest
from portal.api.responses import respond
from portal.deployment import deployments

router = Router(tags=["Threads"])

NO_OPTIONS = bodies.ThreadCreate()
FIRST_PAGE = bodies.HistoryQuery()
WAIT_FOR_WORKER = 9.0


@router.post("/threads", response=shapes.Thread)
async def create(request: ApiRequest, body: bodies.ThreadCreate = NO_OPTIONS) -> HttpResponse:
    thread = await create_thread(
        request.access.client,
        str(uuid.uuid4()) if body.thread_id is None else bodies.check_thread_id(body.thread_id),
        body.metadata,
        exist_ok=body.if_exists == "do_nothing",
        key=bodies.request_key(request),
    )
    return await _thread_response(thread)


@router.get("/threads/{thread_id}", response=shapes.Thread)
async def get(request: ApiRequest, thread_id: str) -> HttpResponse:
    return await _thread_response(await find_thread(request.access.client, thread_id))


@router.get("/threads/{thread_id}/state", response=shapes.State)
async def get_state(request: ApiRequest, thread_id: str, subgraphs: bool = False) -> HttpResponse:
    """The `ETag` can be sent as `If-Match` with a state update or a new run."""
    thread = await find_thread(request.access.client, thread_id)
    # The tag first: if the state then moves on, the tag is stale, which is the safe way round.
    tag = {"ETag": f'"{await revision_of(thread.id) if thread.graph_id else NO_STATE}"'}
    return respond(await _state(thread, bodies.CheckpointRef(), subgraphs), headers=tag)


@router.post("/threads/{thread_id}/state/checkpoint", response=shapes.State)
async def find_state(request: ApiRequest, thread_id: str, body: bodies.StateQuery) -> HttpResponse:
    thread = await find_thread(request.access.client, thread_id)
    return respond(await _state(thread, body.checkpoint, body.subgraphs))


@router.get("/threads/{thread_id}/state/{checkpoint_id}", response=shapes.State)
async def get_state_at(
    request: ApiRequest, thread_id: str, checkpoint_id: str, subgraphs: bool = False
) -> HttpResponse:
    thread = await find_thread(request.access.client, thread_id)
    place = bodies.CheckpointRef.model_construct(checkpoint_id=checkpoint_id)
    return respond(await _state(thread, place, subgraphs))


@router.post("/threads/{thread_id}/state")
async def update_state(
    request: ApiRequest, thread_id: str, body: bodies.StateUpdate
) -> HttpResponse:
    """A worker makes the edit under the thread's lock. It is refused while the thread is busy."""
    request.access.require(Scope.STEER, "Editing state")
    thread = await find_thread(request.access.client, thread_id)
    graph_id = thread.graph_id or payloads.load(thread.metadata).get("graph_id")
    if not isinstance(graph_id, str) or graph_id not in deployments():
        raise Conflict("The thread has no graph. Run one on it, or create it with a graph_id.")
    # With the last run's settings, which the graph's edges and questions may depend on.
    last = (
        Order.load((await run_by_key(thread.last_run)).work_order) if thread.last_run else Order()
    )
    order = replace(last.follow_up(), edit={"values": body.values, "as_node": body.as_node})
    await deployments()[graph_id].stamp(thread_id, order)
    run = await accept_run(
        request.access.caller,
        thread_id,
        NewRun(graph_id, order, strategy="reject", has_policy=deployments()[graph_id].has_policy),
        if_match=bodies.if_match(request),
        key=bodies.request_key(request),
    )
    run = await _finished_edit(run)
    if failure := run.outcome and payloads.load(run.outcome)["failure"]:
        raise Invalid(f"The state was not changed. {failure['error']}: {failure['message']}")
    (head,) = await steps.newest(thread.id, "", 1, as_of=run.fence)
    checkpoint = shapes.checkpoint_shape(address(thread_id, "", head.record.checkpoint_id))
    return respond({"checkpoint": checkpoint})


@router.post("/threads/{thread_id}/history", response=list[shapes.State])
async def history(
    request: ApiRequest, thread_id: str, body: bodies.HistoryQuery = FIRST_PAGE
) -> HttpResponse:
    thread = await find_thread(request.access.client, thread_id)
    if not thread.graph_id:
        return respond([])
    async with _reading(thread) as state:
        snapshots = await state.history(
            body.checkpoint.checkpoint_ns,
            body.checkpoint.checkpoint_id,
            body.limit,
            body.before_id,
            body.metadata,
        )
        return respond([shapes.state_shape(snapshot, state.graph) for snapshot in snapshots])


async def _finished_edit(edit: RunRow) -> RunRow:
    """One that no worker takes is withdrawn, or it would be made long after its caller gave up."""
    give_up_at = time.monotonic() + WAIT_FOR_WORKER
    async for ended in until_ended(edit):
        if ended:
            edit = ended
        elif time.monotonic() > give_up_at:
            await withdraw_if_waiting(edit)
    if not (edit.attempt or edit.outcome):
        raise Unavailable(
            "The state was not changed, because no worker took the edit. The graph may be "
            "paused or at its concurrency limit; /ready names any other cause."
        )
    return edit


async def _thread_response(thread: ThreadRow) -> HttpResponse:
    state = await _state(thread, bodies.CheckpointRef(), False) if thread.graph_id else None
    return respond(shapes.thread_shape(thread, state))


async def _state(thread: ThreadRow, place: bodies.CheckpointRef, subgraphs: bool) -> shapes.State:
    if not thread.graph_id:
        if place.checkpoint_id:
            raise NotFound(f"Checkpoint {place.checkpoint_id} not found.")
        config: RunnableConfig = {"configurable": {"thread_id": thread.thread_id}}
        return shapes.state_shape(StateSnapshot({}, (), config, None, None, None, (), ()))
    async with _reading(thread) as state:
        if place.checkpoint_id:
            snapshot = await state.at(place.checkpoint_id, place.checkpoint_ns, subgraphs=subgraphs)
            return shapes.state_shape(snapshot, state.graph)
        snapshot = await state.current(place.checkpoint_ns, subgraphs=subgraphs)
        open_ids = await open_interrupt_ids(thread.id) if snapshot.tasks else ()
        return shapes.state_shape(snapshot, state.graph, open_ids)


@asynccontextmanager
async def _reading(thread: ThreadRow) -> AsyncIterator[ThreadState]:
    deployment = deployments().get(thread.graph_id)
    if deployment is None:
        raise Conflict(f"The thread's graph {thread.graph_id!r} is no longer deployed.")
    async with deployment.for_thread(thread) as graph:
        yield deployment.state_of(graph, thread.id, thread.thread_id)
