"""Before a run starts any node, migrates its thread and spec to the graph, or refuses the run."""

import uuid
from dataclasses import replace

from langgraph.constants import START

from consistency.base.connections import postgres
from consistency.base.encrypted_columns import seal_text
from consistency.base.graph import Graph
from consistency.base.langgraph_internals.strict_nodes import UnknownField
from consistency.base.locks.errors import FencedOut
from consistency.base.locks.fence import Fence
from consistency.records.graph_schemas import GraphSchema, load_schema
from consistency.records.runs.outcome import failure_of
from consistency.records.runs.spec import Edit, RunSpec
from consistency.schemas.errors import StateMismatch, UnknownInput
from consistency.storage.checkpoints import queries
from consistency.versions import migrate_specs, rewrite
from consistency.versions.chain import VERSION_FIELD, chain_of
from consistency.versions.input_targets import input_keys, state_keys
from consistency.versions.operations import State
from consistency.versions.plan import plan_for
from consistency.versions.route import root_route
from consistency.versions.stamps import acceptance, as_guess, is_guess, refuse_if_ambiguous
from consistency.versions.stored import load_threads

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
# Workers report no schema for a factory, so any worker that has the factory counts as able.
ABLE_WORKERS = """
SELECT worker.id FROM consistency_worker AS worker
LEFT JOIN consistency_graphshape AS known ON known.id = (shapes ->> %(graph_id)s)::bigint
WHERE %(graph_id)s = ANY(graphs) AND worker.id <> %(me)s AND NOT is_spare
    AND heartbeat_at > now() - interval '5 s'
    AND (shapes ->> %(graph_id)s IS NULL OR known.id = %(wanted)s
        OR (%(is_newer)s AND known.generation >= %(generation)s))
"""


async def migrate_thread(fence: Fence, graph: Graph, schema: GraphSchema, spec: RunSpec) -> None:
    # The rewrite fails if an answer or a run was accepted meanwhile. Plan again to include it.
    while await fence.is_current():
        (stored,) = await load_threads([fence.thread])
        plan = await plan_for(stored, graph, schema, spec.supplied_fields)
        if await rewrite.apply([plan], fence=fence.number):
            return
    raise FencedOut


async def migrate_spec(spec: RunSpec, thread: int, graph: Graph, schema: GraphSchema) -> RunSpec:
    """Migrate what a client sent from the schema of the web process that accepted the run."""
    stamp = schema if spec.shape == schema.id else spec.shape and await load_schema(spec.shape)
    if stamp and stamp.id != schema.id:
        spec = await _migrated(spec, thread, graph, stamp, schema)
    # Check the input again if the web process checked it against another graph, or none.
    is_unchecked = acceptance.get().is_factory and (not stamp or is_guess(stamp))
    is_unchecked |= bool(stamp and stamp.generation != schema.generation)
    if spec.edit:
        await _check_edit(spec, spec.edit, thread, graph, schema)
    elif is_unchecked and (mistake := await acceptance.get().check.mistake_in(spec, graph, schema)):
        raise UnknownInput(mistake)
    if chain_of(graph) and VERSION_FIELD in graph.channels and isinstance(spec.input, dict):
        spec = replace(spec, input=spec.input | {VERSION_FIELD: schema.version})
    return spec


async def _migrated(
    spec: RunSpec, thread: int, graph: Graph, stamp: GraphSchema, schema: GraphSchema
) -> RunSpec:
    is_sure = not is_guess(stamp)
    if not is_sure:
        built = as_guess(schema)
        own = built if stamp == built else await acceptance.get().stamp_for(spec)
        if own == stamp:
            return spec  # No deploy came in between, so the spec is meant for this graph.
        is_sure = spec.context is None and own in (built, schema)
    route = root_route(graph, stamp, schema)
    base: State | None = None if await queries.newest(thread, "", 1) else {}
    migrated = migrate_specs.with_data_migrated(spec, route, base)
    if not is_sure:
        refuse_if_ambiguous(spec, migrated, route)
    return migrate_specs.with_gates_renamed(migrated, route)


async def _check_edit(
    spec: RunSpec, edit: Edit, thread: int, graph: Graph, schema: GraphSchema
) -> None:
    """Only the worker knows which subgraph the edit is for, and whether the thread has state."""
    is_narrow = input_keys(graph) != state_keys(graph)
    if is_narrow and not edit["as_node"] and not await queries.newest(thread, "", 1):
        # LangGraph treats an edit of an empty thread as its input.
        spec = replace(spec, edit=edit | {"as_node": START})
    if mistake := await acceptance.get().check.mistake_in(spec, graph, schema, is_placed=True):
        raise UnknownField(mistake)


async def quarantine(
    thread: int,
    schema: GraphSchema,
    error: StateMismatch,
    *,
    stamp: str | None = None,
    backfill: int | None = None,
) -> bool:
    """A caller that lacks the thread's fence passes `stamp`, so a changed thread is left alone."""
    origin = {"thread": thread, "shape": schema.id, "stamp": stamp, "backfill": backfill}
    failure = failure_of(error)
    # A `text` column takes no NUL.
    texts = {"message": failure["message"], "traceback": failure["traceback"]}
    sealed = {name: seal_text(text.replace("\0", "\\0")) for name, text in texts.items()}
    return bool(await postgres.fetch(QUARANTINE, **origin, error=failure["error"], **sealed))


async def workers_for(wanted: GraphSchema, own: GraphSchema, me: uuid.UUID) -> list[uuid.UUID]:
    """The other workers whose code wrote this state or can migrate it, as in a rolling deploy."""
    rows = await postgres.fetch(
        ABLE_WORKERS,
        graph_id=own.graph_id,
        me=me,
        wanted=wanted.id,
        generation=wanted.generation,
        is_newer=wanted.generation > own.generation,
    )
    return [row.id for row in rows]
