"""Starting and stopping backfills, and trying one quarantined thread again."""

from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid, NotFound, Unavailable
from consistency.records.audit import log
from consistency.records.graph_schemas import GraphSchema, record_schema
from consistency.schemas.errors import StateMismatch
from consistency.versions import rewrite
from consistency.versions.migrate_thread import quarantine
from consistency.versions.stored import load_threads
from consistency.versions.sweep import Code, deployed_schema, try_thread

DEFAULT_RATE, HIGHEST_RATE = 1000, 100_000

# Leaves out schemas of a later generation: this code cannot migrate what newer code wrote.
SHAPES_BEHIND = """
SELECT id FROM consistency_graphshape
WHERE graph_id = %(graph_id)s AND generation <= %(generation)s AND id IS DISTINCT FROM %(fixed)s
"""
# Workers report no schema for a factory. Each checks its own code when it takes a batch.
HAS_WORKER = """
SELECT FROM consistency_worker
WHERE %(graph_id)s = ANY(graphs) AND NOT is_spare AND heartbeat_at > now() - interval '10 s'
    AND (%(fixed)s::bigint IS NULL OR (shapes ->> %(graph_id)s)::bigint = %(fixed)s)
LIMIT 1
"""
ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtextextended('backfill:' || %(graph_id)s, 0))"
CANCEL = """
UPDATE consistency_backfill SET status = 'cancelled', finished_at = now()
WHERE graph_id = %(graph_id)s AND finished_at IS NULL AND shape_id IS DISTINCT FROM %(keep)s
RETURNING id
"""
START = """
INSERT INTO consistency_backfill AS open (graph_id, shape_id, started_by, rate, total)
SELECT %(graph_id)s, %(shape)s, %(by)s, coalesce(%(rate)s::int, %(default_rate)s), count(*)
FROM consistency_thread WHERE shape_id = ANY(%(behind)s::bigint[])
ON CONFLICT (graph_id) WHERE finished_at IS NULL
DO UPDATE SET status = 'running', rate = coalesce(%(rate)s::int, open.rate)
RETURNING id, rate, total, xmax <> 0 AS is_resumed
"""
PAUSE = """
UPDATE consistency_backfill SET status = 'paused'
WHERE graph_id = %(graph_id)s AND status = 'running' RETURNING id
"""


async def start_backfill(code: Code, by: str, rate: int | None = None) -> int:
    """Resume an open backfill to the same schema, or cancel any other and start a new one."""
    if rate is not None and not 1 <= rate <= HIGHEST_RATE:
        raise Invalid(f"The rate must be from 1 to {HIGHEST_RATE:,} threads a second.")
    schema = await deployed_schema(code)
    await require_worker(code, schema)
    await record_schema(schema)
    async with postgres.transaction():
        await cancel_backfill(code.name, by, keep=schema.id)
        row = await postgres.fetch_one(
            START,
            graph_id=code.name,
            shape=schema.id,
            by=by,
            rate=rate,
            default_rate=DEFAULT_RATE,
            behind=await shapes_behind(code, schema),
        )
        event = "backfill.resumed" if row.is_resumed else "backfill.started"
        detail = {"version": schema.version, "rate": row.rate, "threads": row.total}
        await log.record(by, event, f"graph {code.name}", backfill=row.id, **detail)
    return int(row.id)


async def pause_backfill(graph_id: str, by: str) -> int | None:
    """Once this returns, no further batch commits."""
    async with postgres.transaction():
        if row := await postgres.fetch_one(PAUSE, graph_id=graph_id):
            await log.record(by, "backfill.paused", f"graph {graph_id}", backfill=row.id)
    return row.id if row else None


async def cancel_backfill(graph_id: str, by: str, keep: int | None = None) -> None:
    async with postgres.transaction():
        await postgres.fetch(ONE_AT_A_TIME, graph_id=graph_id)
        if row := await postgres.fetch_one(CANCEL, graph_id=graph_id, keep=keep):
            await log.record(by, "backfill.cancelled", f"graph {graph_id}", backfill=row.id)


async def retry_thread(code: Code, thread: int, by: str) -> StateMismatch | None:
    """Migrate one thread now. Returns why it still does not fit."""
    found = await load_threads([thread])
    if not found:
        raise NotFound("That thread no longer exists.")
    trial, row = await try_thread(code, found[0]), found[0].row
    schema = trial.schema or await deployed_schema(code)
    await record_schema(schema)
    if isinstance(trial.result, StateMismatch):
        await quarantine(thread, schema, trial.result, stamp=row.stamp)
        return trial.result
    await require_worker(code, schema)
    async with postgres.transaction():
        if not await rewrite.apply([trial.result]):
            raise Conflict("A run is using the thread. Try again when it has ended.")
        subject = f"graph {code.name}"
        await log.record(by, "state.retried", subject, thread=thread, version=schema.version)
    return None


async def shapes_behind(code: Code, schema: GraphSchema) -> list[int]:
    return [row.id for row in await postgres.fetch(SHAPES_BEHIND, **_params(code, schema))]


async def has_worker(code: Code, schema: GraphSchema) -> bool:
    return bool(await postgres.fetch(HAS_WORKER, **_params(code, schema)))


async def require_worker(code: Code, schema: GraphSchema) -> None:
    if not await has_worker(code, schema):
        raise Unavailable(
            f"No live worker has this code of {code.name} (version {schema.version}). "
            "Deploy it to the workers first."
        )


def _params(code: Code, schema: GraphSchema) -> dict[str, object]:
    return {"graph_id": code.name, "generation": schema.generation, "fixed": code.fixed_schema_id}
