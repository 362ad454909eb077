"""Routes that find and count threads."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from django.http import HttpResponse
from ninja import Router

from consistency.approvals.bare_answers import note_sent
from consistency.base.connections.postgres import DatabaseDown
from consistency.base.errors import Refused
from consistency.base.values.errors import UnreadableValue
from consistency.records.principal import Principal
from consistency.records.runs.outcome import origin_of
from consistency.records.threads import search
from consistency.records.threads.rows import ThreadRow
from consistency.storage.checkpoints import queries
from portal import searching
from portal.api import selecting, states, thread_bodies
from portal.api.handler import ApiRequest
from portal.api.listing import page_headers
from portal.api.responses import respond
from portal.deployment import default_graphs
from portal.protocol import replies

logger = logging.getLogger(__name__)
router = Router(tags=["Threads"])

NO_FILTER = thread_bodies.ThreadFilter()
FIRST_PAGE = thread_bodies.ThreadSearch()


@router.post("/threads/search", response=list[replies.Thread])
async def search_threads(
    request: ApiRequest, body: thread_bodies.ThreadSearch = FIRST_PAGE
) -> HttpResponse:
    """It reads each thread's state only if `select` or `extract` needs that."""
    selecting.check_fields(body.select, replies.Thread.__annotations__)
    query = _query(request.principal, body, body.ids)
    order = f"{body.sort_by} {body.sort_order}, id {body.sort_order}"
    threads, total = await searching.page(*query, order, body.limit, body.offset)
    fields = body.select or list(replies.Thread.__annotations__)
    wanted = (*fields, *body.extract.values())
    needs_state = any(each.startswith(("values", "interrupts")) for each in wanted)
    read = await _states_of(threads) if needs_state else {}
    shown = {key: each.state for key, each in read.items()}
    found = [_found(thread, shown.get(thread.id), fields, body) for thread in threads]
    questions = [question for each in read.values() for question in each.questions]
    # A gate shows only in the thread's status.
    has_gates, has_others = "status" in fields, any(w.startswith("interrupts") for w in wanted)
    await note_sent([each for each in questions if (has_gates if each.is_gate else has_others)])
    return respond(found, headers=page_headers(body, total))


@router.post("/threads/count", response=int)
async def count_threads(
    request: ApiRequest, body: thread_bodies.ThreadFilter = NO_FILTER
) -> HttpResponse:
    return respond(await searching.count(*_query(request.principal, body)))


def _query(
    principal: Principal, wanted: thread_bodies.ThreadFilter, ids: list[str] | None = None
) -> tuple[str, dict[str, Any]]:
    return search.thread_query(
        principal, wanted.metadata, wanted.values, wanted.status, ids, default_graphs()
    )


async def _states_of(threads: list[ThreadRow]) -> dict[int, states.Reading]:
    heads, found = {}, {}
    # If one unreadable thread makes this batch fail, the loop below reads each thread by itself.
    with contextlib.suppress(UnreadableValue, Refused):
        heads = {head.thread: head for head in await queries.heads([each.id for each in threads])}
    for thread in threads:
        try:
            if state := await states.current_state(thread, heads.get(thread.id)):
                found[thread.id] = state
        except DatabaseDown:
            raise
        except Exception as error:
            # The state is damaged, or its encryption key or archive is out of reach. A GET of the
            # thread tells the client which.
            logger.warning("Thread %s is listed without its state: %s", thread.id, origin_of(error))
    return found


def _listed(thread: ThreadRow, state: replies.State | None) -> Mapping[str, Any]:
    try:
        return replies.thread_json(thread, state)
    except UnreadableValue:
        return replies.thread_json(thread, state, metadata={})


def _found(
    thread: ThreadRow,
    state: replies.State | None,
    fields: list[str],
    body: thread_bodies.ThreadSearch,
) -> Mapping[str, Any]:
    whole = _listed(thread, state)
    extracted = {name: selecting.extracted(whole, path) for name, path in body.extract.items()}
    chosen = {field: whole[field] for field in fields}
    return chosen | {"extracted": extracted} if extracted else chosen
