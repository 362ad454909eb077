"""Reads all that a migration may change, for many threads at once and without locks."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from consistency.base.connections import postgres
from consistency.storage.archives.restoring import restore
from consistency.storage.checkpoints import queries
from consistency.storage.encoding.steps import Step

# `xmin` changes with any update of the row, and every run, answer or edit updates it.
THREADS = """
SELECT id, xmin::text AS stamp, client_id, thread_id, graph_id, shape_id, fence, last_run, archive,
    searchable_values::text AS searchable,
    ARRAY(
        SELECT DISTINCT ns FROM consistency_checkpoint WHERE thread_id = thread.id AND ns > ''
    ) AS namespaces
FROM consistency_thread AS thread WHERE id = ANY(%(threads)s::bigint[]) ORDER BY id
"""
# Also those whose answer is on its way, or may be sent again by a retry.
ACTIONS = """
SELECT action.thread_id, action.question, action.name, action.asked_by_id
FROM consistency_thread AS thread
JOIN consistency_pendingaction AS action ON action.thread_id = thread.id
WHERE thread.id = ANY(%(threads)s::bigint[]) AND (action.status = 'pending' OR EXISTS (
    SELECT FROM consistency_decision AS decision
    JOIN consistency_run AS run ON run.id = decision.run_id
    WHERE action_id = action.id AND (run.finished_at IS NULL OR run.id = thread.last_run)
))
"""
# Runs that will start, and those whose settings an answer, edit or retry will take over.
RUNS = """
SELECT thread_id, id, work_order, attempt FROM consistency_run WHERE id IN (
    SELECT unnest(%(also)s::bigint[]) UNION
    SELECT id FROM consistency_run
    WHERE thread_id = ANY(%(threads)s::bigint[]) AND finished_at IS NULL
)
"""
USES = """
SELECT thread_id, id, position FROM consistency_effectuse
WHERE thread_id = ANY(%(threads)s::bigint[])
"""


@dataclass
class StoredThread:
    row: Any
    head: Step | None
    actions: list[Any]
    runs: list[Any]
    effect_uses: list[Any]


async def load_threads(threads: list[int]) -> list[StoredThread]:
    """The rows come first, so that an unchanged `stamp` vouches for the rest."""
    rows = await postgres.fetch(THREADS, threads=threads)
    if archived := [row.id for row in rows if row.archive]:
        for thread in archived:
            await restore(thread)
        rows = await postgres.fetch(THREADS, threads=threads)
    heads = {step.thread: step for step in await queries.heads(threads)}
    actions = await postgres.fetch(ACTIONS, threads=threads)
    also = [*(each.asked_by_id for each in actions), *(row.last_run for row in rows)]
    runs = await postgres.fetch(RUNS, threads=threads, also=also)
    uses = await postgres.fetch(USES, threads=threads)
    grouped = [_by_thread(each) for each in (actions, runs, uses)]
    return [
        StoredThread(row, heads.get(row.id), *(each[row.id] for each in grouped)) for row in rows
    ]


def _by_thread(rows: list[Any]) -> dict[int, list[Any]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.thread_id].append(row)
    return grouped
