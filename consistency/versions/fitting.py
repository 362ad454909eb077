"""Before a run starts any node: make its thread and its order fit the graph, or refuse it."""

import uuid
from dataclasses import replace

from langgraph.constants import START

from consistency.checkpoints import steps
from consistency.checkpoints.shapes import Shape, load_shape
from consistency.connections import postgres
from consistency.encryption.columns import seal_text
from consistency.graph import Graph
from consistency.locks.errors import FencedOut
from consistency.locks.fence import Hold
from consistency.runs.order import Edit, Order
from consistency.runs.outcome import failure_of
from consistency.versions import orders, rewrite
from consistency.versions.chain import VERSION_FIELD, chain_of
from consistency.versions.entrances import input_keys, state_keys
from consistency.versions.errors import StateMismatch, UnknownInput
from consistency.versions.operations import State
from consistency.versions.plan import plan_for
from consistency.versions.route import root_route
from consistency.versions.stamps import acceptance, as_guess, is_guess, refuse_if_ambiguous
from consistency.versions.stored import load_threads
from consistency.versions.strict import UnknownField

QUARANTINE = """
INSERT INTO consistency_quarantine AS earlier
    (thread_id, shape_id, backfill_id, error, message, traceback)
SELECT id, %(shape)s, %(backfill)s, %(error)s, %(message)s, %(traceback)s FROM consistency_thread
WHERE id = %(thread)s AND shape_id IS DISTINCT FROM %(shape)s
    AND coalesce(xmin::text = %(stamp)s, true)
ON CONFLICT (thread_id) DO UPDATE SET shape_id = excluded.shape_id, error = excluded.error,
    message = excluded.message, traceback = excluded.traceback, at = now(),
    backfill_id = coalesce(excluded.backfill_id, earlier.backfill_id)
RETURNING thread_id
"""
# A worker reports no shape for a factory, and may turn out to know the state.
ABLE_WORKERS = """
SELECT worker.id FROM consistency_worker AS worker
LEFT JOIN consistency_graphshape AS known ON known.id = (shapes ->> %(graph_id)s)::bigint
WHERE %(graph_id)s = ANY(graphs) AND worker.id <> %(me)s AND NOT is_spare
    AND heartbeat_at > now() - interval '5 s'
    AND (shapes ->> %(graph_id)s IS NULL OR known.id = %(wanted)s
        OR (%(is_newer)s AND known.generation >= %(generation)s))
"""


async def fit_thread(hold: Hold, graph: Graph, shape: Shape, order: Order) -> None:
    # An answer or a new run may be accepted meanwhile, and must be migrated too.
    while await hold.is_current():
        (stored,) = await load_threads([hold.thread])
        plan = await plan_for(stored, graph, shape, order.supplied_fields)
        if await rewrite.apply([plan], fence=hold.fence):
            return
    raise FencedOut


async def fit_order(order: Order, thread: int, graph: Graph, shape: Shape) -> Order:
    """For what a client sent, which is in the shape of the web process that accepted it."""
    stamp = shape if order.shape == shape.id else order.shape and await load_shape(order.shape)
    if stamp and stamp.id != shape.id:
        order = await _migrated(order, thread, graph, stamp, shape)
    # The web process may have had another graph than this one to check it against, or none.
    is_unchecked = acceptance.get().is_factory and (not stamp or is_guess(stamp))
    is_unchecked |= bool(stamp and stamp.generation != shape.generation)
    if order.edit:
        await _check_edit(order, order.edit, thread, graph, shape)
    elif is_unchecked and (mistake := await acceptance.get().check.mistake_in(order, graph, shape)):
        raise UnknownInput(mistake)
    if chain_of(graph) and VERSION_FIELD in graph.channels and isinstance(order.input, dict):
        order = replace(order, input=order.input | {VERSION_FIELD: shape.version})
    return order


async def _migrated(order: Order, thread: int, graph: Graph, stamp: Shape, shape: Shape) -> Order:
    is_sure = not is_guess(stamp)
    if not is_sure:
        built = as_guess(shape)
        own = built if stamp == built else await acceptance.get().stamp_for(order)
        if own == stamp:
            return order  # No deploy came between, so it is meant for the graph that was made.
        is_sure = order.context is None and own in (built, shape)
    route = root_route(graph, stamp, shape)
    base: State | None = None if await steps.newest(thread, "", 1) else {}
    migrated = orders.with_data_migrated(order, route, base)
    if not is_sure:
        refuse_if_ambiguous(order, migrated, route)
    return orders.with_gates_renamed(migrated, route)


async def _check_edit(order: Order, edit: Edit, thread: int, graph: Graph, shape: Shape) -> None:
    """Only now is it known which graph the edit is for, and whether the thread has any state."""
    is_narrow = input_keys(graph) != state_keys(graph)
    if is_narrow and not edit["as_node"] and not await steps.newest(thread, "", 1):
        # LangGraph takes it for the thread's input.
        order = replace(order, edit=edit | {"as_node": START})
    if mistake := await acceptance.get().check.mistake_in(order, graph, shape, is_placed=True):
        raise UnknownField(mistake)


async def quarantine(
    thread: int,
    shape: Shape,
    error: StateMismatch,
    *,
    stamp: str | None = None,
    backfill: int | None = None,
) -> bool:
    """Without the thread's fence, give the `stamp` that was read: it may have changed since."""
    origin = {"thread": thread, "shape": shape.id, "stamp": stamp, "backfill": backfill}
    failure = failure_of(error)
    # A `text` column takes no NUL.
    texts = {"message": failure["message"], "traceback": failure["traceback"]}
    sealed = {name: seal_text(text.replace("\0", "\\0")) for name, text in texts.items()}
    return bool(await postgres.fetch(QUARANTINE, **origin, error=failure["error"], **sealed))


async def workers_for(wanted: Shape, own: Shape, me: uuid.UUID) -> list[uuid.UUID]:
    """In a rolling deploy, the others whose code wrote this state, or can migrate it."""
    rows = await postgres.fetch(
        ABLE_WORKERS,
        graph_id=own.graph_id,
        me=me,
        wanted=wanted.id,
        generation=wanted.generation,
        is_newer=wanted.generation > own.generation,
    )
    return [row.id for row in rows]
