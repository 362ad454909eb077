"""Puts back the state that migrations replaced. It needs none of the graph's code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.records.audit import log
from consistency.storage.archives import restoring
from consistency.storage.checkpoints import rewriting
from consistency.versions import rewrite
from consistency.versions.backfill import cancel_backfill
from consistency.versions.rewrite import Contents, Rewrite
from consistency.versions.sweep import BATCH

EXAMPLES = 10

TARGETS = """
SELECT id FROM consistency_graphshape
WHERE graph_id = %(graph_id)s AND version > %(above_version)s AND generation > %(above_generation)s
"""
CHOSEN = """undone_at IS NULL AND to_shape_id = ANY(%(targets)s::bigint[])
    AND (SELECT version FROM consistency_graphshape WHERE id = from_shape_id) >= %(oldest)s"""
COUNT = (
    f"SELECT count(DISTINCT thread_id) AS threads FROM consistency_statemigration WHERE {CHOSEN}"
)
NEXT_THREADS = f"""
SELECT DISTINCT thread_id FROM consistency_statemigration
WHERE thread_id > %(after)s AND {CHOSEN} ORDER BY thread_id LIMIT %(limit)s
"""
# `has_moved` also counts an effect with no write after it: once the undo had restored the node's
# old name, the node would not find that effect.
LATEST = f"""
SELECT kept.id, kept.original, thread.id AS thread, thread.thread_id, thread.xmin::text AS stamp,
    thread.archive,
    (SELECT checkpoint_id FROM consistency_checkpoint
        WHERE thread_id = thread.id AND ns = '' AND NOT is_hidden
        ORDER BY fence DESC, checkpoint_id DESC LIMIT 1) AS head,
    ARRAY(
        SELECT run_id FROM consistency_checkpoint WHERE thread_id = thread.id UNION
        SELECT run_id FROM consistency_pendingwrite WHERE thread_id = thread.id
    ) AS writers,
    thread.fence IS NOT NULL OR EXISTS (
        SELECT FROM consistency_run WHERE thread_id = thread.id AND priority > 0
            AND finished_at IS NULL
    ) AS is_busy,
    EXISTS (
        SELECT FROM consistency_checkpoint WHERE thread_id = thread.id AND fence > kept.fence
        UNION ALL
        SELECT FROM consistency_pendingwrite WHERE thread_id = thread.id AND fence > kept.fence
        UNION ALL
        SELECT FROM consistency_effectuse AS use JOIN consistency_run AS run ON run.id = use.run_id
        WHERE use.thread_id = thread.id AND run.fence > kept.fence
        UNION ALL
        -- A retry would send this run's answers again, addressed by the new names.
        SELECT FROM consistency_run AS run
        JOIN consistency_decision AS decision ON decision.run_id = run.id
        WHERE run.id = thread.last_run AND run.status IN ('error', 'timeout') AND attempt > 0
            AND run.created_at > kept.created_at
    ) AS has_moved
FROM consistency_thread AS thread, LATERAL (
    SELECT * FROM consistency_statemigration WHERE thread_id = thread.id AND undone_at IS NULL
    ORDER BY id DESC LIMIT 1
) AS kept
WHERE thread.id = ANY(%(threads)s::bigint[]) AND {CHOSEN}
"""


@dataclass(frozen=True)
class Selection:
    """A graph's migrations that went from `oldest` or later to above a version or generation."""

    graph_id: str
    above_version: int = 0
    above_generation: int = 0
    oldest: int = 1


@dataclass
class Undone:
    graph: str
    threads: int
    restored: int = 0
    moved: int = 0
    # Threads that a run is using, or that have a queued answer.
    busy: int = 0
    # The ids of some threads that were not restored.
    examples: list[str] = field(default_factory=list)


async def undo(
    selection: Selection, by: str, progress: Callable[[int, int], None] = lambda *_: None
) -> Undone:
    """Safe to interrupt and to repeat."""
    await cancel_backfill(selection.graph_id, by)
    targets = [row.id for row in await postgres.fetch(TARGETS, **vars(selection))]
    chosen = {"targets": targets, "oldest": selection.oldest}
    report = Undone(selection.graph_id, (await postgres.fetch_one(COUNT, **chosen)).threads)
    after = 0
    while rows := await postgres.fetch(NEXT_THREADS, after=after, limit=BATCH, **chosen):
        threads, after = {row.thread_id for row in rows}, rows[-1].thread_id
        restored: set[int] = set()
        # A thread may have been migrated several times with nothing in between.
        while latest := await postgres.fetch(LATEST, threads=list(threads), **chosen):
            if archived := [row.thread for row in latest if row.archive]:
                for thread in archived:
                    await restoring.restore(thread)
                continue
            threads = await _restore(latest, report, by)
            restored = (restored - {row.thread for row in latest}) | threads
        report.restored += len(restored)
        progress(report.restored + report.moved + report.busy, report.threads)
    return report


async def _restore(rows: list[Any], report: Undone, by: str) -> set[int]:
    rewrites, moved = [], set()
    for row in rows:
        original = Contents(**payloads.load(row.original))
        if row.has_moved or _was_rolled_back(row, original):
            moved.add(row.thread)
        elif not row.is_busy:
            rewrites.append(Rewrite(row.thread, row.stamp, original))
    async with postgres.transaction():
        taken = await rewrite.apply(rewrites)
        if ids := [row.id for row in rows if row.thread in taken]:
            await rewriting.set_undone(ids)
            await log.record(by, "state.undone", f"graph {report.graph}", migrations=ids)
    left = [row.thread_id for row in rows if row.thread not in taken]
    report.moved += len(moved)
    report.busy += len(left) - len(moved)
    report.examples = (report.examples + left)[:EXAMPLES]
    return taken


def _was_rolled_back(row: Any, original: Contents) -> bool:
    """Whether a rollback has deleted migrated rows, which an undo would wrongly bring back."""
    writers = {write["run_id"] for write in original.writes}
    return row.head != original.checkpoints[0]["checkpoint_id"] or not writers <= {*row.writers}
