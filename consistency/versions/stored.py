"""Reads all that a migration may change, for many threads at once and without locks."""

import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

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
# Pending actions, and decided ones whose answer is queued or may be sent again by a retry.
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
# Unfinished runs, and runs whose settings a later answer, edit or retry will inherit.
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


class StampedThread(NamedTuple):
    id: int
    stamp: str
    client_id: int
    thread_id: str
    graph_id: str
    shape_id: int | None
    fence: int | None
    last_run: int | None
    archive: uuid.UUID | None
    searchable: str
    namespaces: list[str]


class StoredAction(NamedTuple):
    thread_id: int
    question: bytes
    name: str
    asked_by_id: int


class StoredRun(NamedTuple):
    thread_id: int
    id: int
    work_order: bytes
    attempt: int


class StoredUse(NamedTuple):
    thread_id: int
    id: int
    position: str


@dataclass
class StoredThread:
    row: StampedThread
    head: Step | None
    actions: list[StoredAction] = field(default_factory=list)
    runs: list[StoredRun] = field(default_factory=list)
    effect_uses: list[StoredUse] = field(default_factory=list)


async def load_threads(threads: list[int]) -> list[StoredThread]:
    """Thread rows are read first, so an unchanged `stamp` proves that the rest is current."""
    rows = await postgres.fetch_as(StampedThread, THREADS, threads=threads)
    if archived := [row.id for row in rows if row.archive]:
        for thread in archived:
            await restore(thread)
        rows = await postgres.fetch_as(StampedThread, THREADS, threads=threads)
    heads = {step.thread: step for step in await queries.heads(threads)}
    stored = {row.id: StoredThread(row, heads.get(row.id)) for row in rows}
    threads, also = list(stored), [row.last_run for row in rows]
    for action in await postgres.fetch_as(StoredAction, ACTIONS, threads=threads):
        stored[action.thread_id].actions.append(action)
        also.append(action.asked_by_id)
    for run in await postgres.fetch_as(StoredRun, RUNS, threads=threads, also=also):
        stored[run.thread_id].runs.append(run)
    for use in await postgres.fetch_as(StoredUse, USES, threads=threads):
        stored[use.thread_id].effect_uses.append(use)
    return list(stored.values())
