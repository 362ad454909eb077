"""A worker's part in a backfill. Each batch commits together with the progress that it makes."""

import time
from collections.abc import Mapping
from typing import Any

from consistency.base.connections import postgres
from consistency.records.audit import log
from consistency.records.graph_schemas import GraphSchema, load_schema, record_schema
from consistency.schemas.errors import StateMismatch
from consistency.versions import rewrite
from consistency.versions.backfill import shapes_behind
from consistency.versions.migrate_thread import quarantine
from consistency.versions.rewrite import Rewrite
from consistency.versions.sweep import BATCH, Code, Trial, deployed_schema, next_batch

# How long to wait before another pass over the threads that were skipped as busy.
SECONDS_BETWEEN_SWEEPS = 1.0

DUE = """
SELECT id, graph_id, shape_id FROM consistency_backfill
WHERE finished_at IS NULL AND status = 'running' AND due_at <= now() ORDER BY due_at
"""
# Moving `due_at` forward claims the backfill. If this worker dies, another takes over in 5 s.
TAKE = """
UPDATE consistency_backfill SET due_at = now() + interval '5 s' WHERE id = (
    SELECT id FROM consistency_backfill WHERE id = %(id)s AND status = 'running' AND due_at <= now()
    FOR NO KEY UPDATE SKIP LOCKED
) RETURNING *
"""
LOCK_IF_UNCHANGED = """
SELECT FROM consistency_backfill WHERE id = %(id)s AND status = 'running' AND batches = %(batches)s
FOR NO KEY UPDATE
"""
PROGRESS = """
UPDATE consistency_backfill
SET batches = batches + 1, cursor = %(cursor)s, skipped = %(skipped)s,
    migrated = migrated + %(migrated)s, unchanged = unchanged + %(unchanged)s,
    quarantined = quarantined + %(quarantined)s, due_at = now() + make_interval(secs => %(rest)s)
WHERE id = %(id)s
"""
FINISH = """
UPDATE consistency_backfill SET status = 'finished', finished_at = now() WHERE id = %(id)s
"""


async def do_next_batch(graphs: Mapping[str, Code]) -> float | None:
    """Return the seconds to wait before the next batch, or None if no backfill is due here."""
    for due in await postgres.fetch(DUE):
        code, schema = graphs.get(due.graph_id), await load_schema(due.shape_id)
        if not code or not await _can_migrate_to(code, schema):
            continue
        if backfill := await postgres.fetch_one(TAKE, id=due.id):
            return await _do_batch(backfill, code, schema)
    return None


async def _can_migrate_to(code: Code, schema: GraphSchema) -> bool:
    if code.fixed_schema_id is None:
        return (await deployed_schema(code)).generation >= schema.generation
    return code.fixed_schema_id == schema.id


async def _do_batch(backfill: Any, code: Code, schema: GraphSchema) -> float:
    began = time.monotonic()
    size = min(BATCH, max(1, backfill.rate // 4))
    behind = await shapes_behind(code, schema)
    trials = await next_batch(code, behind, backfill.cursor, size, backfill.id)
    for trial in trials:
        await record_schema(trial.schema or schema)
    async with postgres.transaction():
        if not await postgres.fetch(LOCK_IF_UNCHANGED, id=backfill.id, batches=backfill.batches):
            return 0
        counts = await _store(trials, backfill.id, schema)
        if trials:
            counts["skipped"] += backfill.skipped
            cursor = trials[-1].stored.row.id
            rest = max(0.0, len(trials) / backfill.rate - (time.monotonic() - began))
        else:
            cursor, rest = 0, SECONDS_BETWEEN_SWEEPS if backfill.skipped else 0.0
        await postgres.fetch(PROGRESS, id=backfill.id, cursor=cursor, rest=rest, **counts)
        if not trials and not backfill.skipped:
            await _finish(backfill)
    return rest


async def _store(trials: list[Trial], backfill: int, schema: GraphSchema) -> dict[str, int]:
    # A factory's thread may turn out to have the right schema already, and then needs nothing.
    due = [each for each in trials if not each.schema or each.schema.id != each.stored.row.shape_id]
    rewrites = [each.result for each in due if isinstance(each.result, Rewrite)]
    taken = await rewrite.apply(rewrites, backfill=backfill) if rewrites else set()
    migrated = sum(each.thread in taken for each in rewrites if each.original)
    quarantined = 0
    for trial in due:
        row = trial.stored.row
        # A running thread may have been read in mid-step, so its mismatch is not trusted.
        if isinstance(trial.result, StateMismatch) and row.fence is None:
            quarantined += await quarantine(
                row.id, trial.schema or schema, trial.result, stamp=row.stamp, backfill=backfill
            )
    return {
        "migrated": migrated,
        "unchanged": len(taken) - migrated,
        "quarantined": quarantined,
        "skipped": len(due) - len(taken) - quarantined,
    }


async def _finish(backfill: Any) -> None:
    await postgres.fetch(FINISH, id=backfill.id)
    counts = {name: getattr(backfill, name) for name in ("migrated", "unchanged", "quarantined")}
    subject = f"graph {backfill.graph_id}"
    await log.record("backfill", "backfill.finished", subject, backfill=backfill.id, **counts)
