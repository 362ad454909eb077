"""Routes for a thread's state and history."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from django.http import HttpResponse
from langchain_core.runnables import RunnableConfig
from langgraph.types import StateSnapshot
from ninja import Query, Router

from consistency.approvals.bare_answers import Waiting, note_sent, note_sent_after, waiting_on
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid, NotFound
from consistency.operations.runs.accept import accept_run, settings_of
from consistency.records.principal import Scope
from consistency.records.runs.rows import Start
from consistency.records.threads.models import ThreadStatus
from consistency.records.threads.rows import ThreadRow, find_thread
from consistency.state.thread_state import NO_STATE, StoredState
from consistency.storage.checkpoints import queries
from consistency.storage.checkpoints.reader import address
from consistency.storage.encoding.steps import Step
from portal import reading
from portal.api import headers, selecting
from portal.api.handler import ApiRequest
from portal.api.responses import respond
from portal.deployment import deployments
from portal.protocol import bodies, replies
from portal.submission.edits import prepare_edit, wait_for_edit

router = Router(tags=["Threads"])

FIRST_PAGE = bodies.HistoryQuery()
EDIT_REFUSED = (
    "The state was not changed, because the graph refused the edit. The cause may quote the state, "
    "so only a key with the `read` scope is told it."
)
CHECKPOINT_OF_RUN = """
SELECT ns, checkpoint_id FROM consistency_checkpoint
WHERE thread_id = %(thread)s AND run_id = %(run_id)s
ORDER BY source = 'update' DESC, fence DESC, checkpoint_id DESC LIMIT 1
"""


class Reading(NamedTuple):
    state: replies.State
    revision: str
    # The open questions in `state`. Call `note_sent` with them before the client gets them.
    questions: list[Waiting]


@router.get("/threads/{thread_id}/state", response=replies.State)
async def get_state(
    request: ApiRequest,
    thread_id: str,
    subgraphs: bool = False,
    select: Query[list[str]] = [],  # noqa: B006
) -> HttpResponse:
    """The `ETag` can be sent as `If-Match` with a state update or a new run."""
    thread = await find_thread(request.principal, thread_id)
    state, revision = await _selected_state(thread, bodies.CheckpointRef(), subgraphs, select)
    return respond(state, headers={"ETag": f'"{revision}"'})


@router.post("/threads/{thread_id}/state/checkpoint", response=replies.State)
async def find_state(request: ApiRequest, thread_id: str, body: bodies.StateQuery) -> HttpResponse:
    thread = await find_thread(request.principal, thread_id)
    state, _ = await _selected_state(thread, body.checkpoint, body.subgraphs, body.select)
    return respond(state)


@router.get("/threads/{thread_id}/state/{checkpoint_id}", response=replies.State)
async def get_state_at(
    request: ApiRequest,
    thread_id: str,
    checkpoint_id: str,
    subgraphs: bool = False,
    select: Query[list[str]] = [],  # noqa: B006
) -> HttpResponse:
    thread = await find_thread(request.principal, thread_id)
    place = bodies.CheckpointRef.model_construct(checkpoint_id=checkpoint_id)
    state, _ = await _selected_state(thread, place, subgraphs, select)
    return respond(state)


@router.post("/threads/{thread_id}/state")
async def update_state(
    request: ApiRequest, thread_id: str, body: bodies.StateUpdate
) -> HttpResponse:
    """A worker makes the edit under the thread's lock. It is refused while the thread is busy."""
    request.principal.require(Scope.STEER, "Editing state")
    thread = await find_thread(request.principal, thread_id)
    graph_id = thread.graph_id or payloads.load(thread.metadata).get("graph_id")
    if not isinstance(graph_id, str) or graph_id not in deployments():
        raise Conflict("The thread has no graph. Run one on it, or create it with a graph_id.")
    spec = replace(await settings_of(thread), edit={"values": body.values, "as_node": body.as_node})
    new = await prepare_edit(graph_id, thread_id, spec)
    named, ns = body.checkpoint_id or body.checkpoint.checkpoint_id, body.checkpoint.checkpoint_ns
    if ns and not named:
        heads = await queries.newest(thread.id, ns, 1)
        if not heads:
            raise NotFound(f"checkpoint: the thread has no state in {ns}.")
        named = heads[0].record.checkpoint_id
    run = await accept_run(
        request.principal,
        thread_id,
        replace(new, start=Start(named, may_reuse_answers=True)) if named else new,
        if_match=headers.if_match(request),
        key=headers.request_key(request),
    )
    try:
        await wait_for_edit(run)
    except Invalid:
        if request.may_read:
            raise
        raise Invalid(EDIT_REFUSED) from None
    made = await postgres.fetch_one(CHECKPOINT_OF_RUN, thread=thread.id, run_id=str(run.run_id))
    if made is None:
        raise Conflict("The edit was made, but its checkpoint has been pruned since.")
    # The reply shows no question. It does name the checkpoint at which a gate now waits.
    await note_sent_after(run, (), gates=thread.status == ThreadStatus.INTERRUPTED)
    checkpoint = replies.checkpoint_json(address(thread_id, made.ns, made.checkpoint_id))
    return respond({"checkpoint": checkpoint})


@router.post("/threads/{thread_id}/history", response=list[replies.State])
async def history(
    request: ApiRequest, thread_id: str, body: bodies.HistoryQuery = FIRST_PAGE
) -> HttpResponse:
    thread = await find_thread(request.principal, thread_id)
    selecting.check_state_fields(body.select)
    if not thread.graph_id:
        return respond([])
    async with reading.state_of(thread) as state:
        snapshots = await state.history(
            body.checkpoint.checkpoint_ns,
            body.checkpoint.checkpoint_id,
            body.limit,
            body.before_id,
            body.metadata,
        )
        found = [replies.state_json(snapshot, state.graph) for snapshot in snapshots]
    if found:
        is_latest = not (body.before_id or body.metadata or body.checkpoint.checkpoint_id)
        questions = await _open_questions(found[0], thread, state, is_latest=is_latest)
        await note_sent(_selected(questions, body.select))
    return respond([selecting.of_state(each, body.select) for each in found])


async def current_state(thread: ThreadRow, head: Step | None = None) -> Reading | None:
    return await _state(thread, bodies.CheckpointRef(), False, head) if thread.graph_id else None


async def _selected_state(
    thread: ThreadRow, place: bodies.CheckpointRef, subgraphs: bool, select: list[str]
) -> tuple[Mapping[str, Any], str]:
    select = [name for name in select if name]
    selecting.check_state_fields(select)
    found = await _state(thread, place, subgraphs)
    await note_sent(_selected(found.questions, select))
    return selecting.of_state(found.state, select), found.revision


async def _state(
    thread: ThreadRow, place: bodies.CheckpointRef, subgraphs: bool, head: Step | None = None
) -> Reading:
    if not thread.graph_id:
        if place.checkpoint_id:
            raise NotFound(f"Checkpoint {place.checkpoint_id} not found.")
        config: RunnableConfig = {"configurable": {"thread_id": thread.thread_id}}
        empty = StateSnapshot({}, (), config, None, None, None, (), ())
        return Reading(replies.state_json(empty), NO_STATE, [])
    async with reading.state_of(thread) as state:
        if place.checkpoint_id:
            snapshot = await state.at(place.checkpoint_id, place.checkpoint_ns, subgraphs=subgraphs)
            shown = replies.state_json(snapshot, state.graph)
            return Reading(shown, state.revision, await _open_questions(shown, thread, state))
        state.reader.known_head = head
        snapshot = await state.current(place.checkpoint_ns, subgraphs=subgraphs)
        waiting = await waiting_on(thread.id) if snapshot.tasks else []
        shown = replies.state_json(snapshot, state.graph, {each.interrupt_id for each in waiting})
        return Reading(shown, state.revision, _shown_in(shown, waiting, is_latest=True))


async def _open_questions(
    shown: replies.State, thread: ThreadRow, state: StoredState, *, is_latest: bool = False
) -> list[Waiting]:
    """The open questions that a checkpoint shows, whether it is the latest or an old one.

    Questions that `note_sent` need not record may be left out.
    """
    count = len(shown["interrupts"])
    is_first_of_turn = count == 1 and state.reader.latest_fence <= thread.turn_fence
    # A busy thread may have paused since its row was read.
    may_wait = thread.status == ThreadStatus.INTERRUPTED or (
        thread.status == ThreadStatus.BUSY and count > 0
    )
    if not (may_wait and shown["tasks"]) or is_first_of_turn:
        return []
    return _shown_in(shown, await waiting_on(thread.id), is_latest=is_latest)


def _shown_in(state: replies.State, waiting: list[Waiting], *, is_latest: bool) -> list[Waiting]:
    """A gate's id names its checkpoint, which may be in a subgraph of the latest checkpoint."""
    ids = {f"gate-{state['checkpoint_id']}", *(each.id for each in state["interrupts"])}
    return [each for each in waiting if each.interrupt_id in ids or (each.is_gate and is_latest)]


def _selected(questions: list[Waiting], select: list[str]) -> list[Waiting]:
    return [
        each
        for each in questions
        if not select or {"tasks", "next" if each.is_gate else "interrupts"} & {*select}
    ]
