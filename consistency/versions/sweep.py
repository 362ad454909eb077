"""Tries deployed code on many stored threads, a batch at a time. Nothing is changed."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from consistency.base.connections import postgres
from consistency.base.errors import Unavailable
from consistency.base.graph import Graph
from consistency.records.graph_schemas import GraphSchema
from consistency.records.threads.rows import ThreadRow
from consistency.schemas.errors import MigrationFailed, StateMismatch
from consistency.versions.plan import plan_for
from consistency.versions.rewrite import Rewrite
from consistency.versions.stored import StampedThread, StoredThread, load_threads

BATCH = 200
# A batch of large threads or slow migrations ends early, which also bounds its memory.
BATCH_SECONDS = 1.0

NEXT_THREADS = """
SELECT thread.id FROM unnest(%(shapes)s::bigint[]) AS shape(id), LATERAL (
    SELECT id FROM consistency_thread AS thread
    WHERE shape_id = shape.id AND id > %(after)s AND NOT EXISTS (
        SELECT FROM consistency_quarantine
        WHERE thread_id = thread.id AND backfill_id = %(backfill)s
    )
    ORDER BY id LIMIT %(limit)s
) AS thread
ORDER BY thread.id LIMIT %(limit)s
"""
# The oldest thread of each stored schema. With no threads, one blank row to call a factory with.
FIRST_THREADS = """
SELECT client_id, coalesce(thread_id, '') AS thread_id, last_run
FROM (SELECT) AS always LEFT JOIN (
    SELECT thread.* FROM consistency_graphshape AS shape, LATERAL (
        SELECT id, client_id, thread_id, last_run FROM consistency_thread
        WHERE shape_id = shape.id ORDER BY id LIMIT 1
    ) AS thread
    WHERE graph_id = %(graph_id)s AND coalesce(shape.id = %(shape)s, true)
) AS first ON true ORDER BY first.id
"""


class Code(Protocol):
    """A deployed graph, or the factory that makes one for each thread."""

    @property
    def name(self) -> str: ...

    @property
    def fixed_schema_id(self) -> int | None: ...

    def for_thread(
        self, thread: ThreadRow | StampedThread
    ) -> AbstractAsyncContextManager[Graph]: ...

    def schema_of(self, graph: Graph) -> GraphSchema: ...


@dataclass
class Trial:
    stored: StoredThread
    # None if the factory failed.
    schema: GraphSchema | None
    result: Rewrite | StateMismatch


@asynccontextmanager
async def typical_graph(code: Code, stored: GraphSchema | None = None) -> AsyncIterator[Graph]:
    """Open the graph. A factory is called for the oldest thread that has the `stored` schema.

    Without `stored`, this is the newest graph that it makes for any schema's oldest thread.
    """
    threads = await postgres.fetch(FIRST_THREADS, graph_id=code.name, shape=stored and stored.id)
    if code.fixed_schema_id is None and len(threads) > 1:
        generations = [await _generation_for(code, each) for each in threads]
        threads = [threads[generations.index(max(generations))]]
    async with graph_for(code, threads[0]) as graph:
        yield graph


async def _generation_for(code: Code, thread: ThreadRow) -> int:
    """0 if the factory fails, which must not hold up the other threads."""
    with suppress(Unavailable):
        async with graph_for(code, thread) as graph:
            return code.schema_of(graph).generation
    return 0


@asynccontextmanager
async def graph_for(code: Code, thread: ThreadRow | StampedThread) -> AsyncIterator[Graph]:
    is_open = False
    try:
        async with code.for_thread(thread) as graph:
            is_open = True
            yield graph
    except Exception as error:
        if is_open or isinstance(error, postgres.DatabaseDown):
            raise
        raise Unavailable(f"The factory of {code.name} raised {type(error).__name__}.") from error


async def deployed_schema(code: Code) -> GraphSchema:
    async with typical_graph(code) as graph:
        return code.schema_of(graph)


async def next_batch(
    code: Code, shapes: list[int], after: int, limit: int = BATCH, backfill: int | None = None
) -> list[Trial]:
    """Try the next threads with these schemas, except those that `backfill` has quarantined."""
    rows = await postgres.fetch(
        NEXT_THREADS, shapes=shapes, after=after, limit=limit, backfill=backfill
    )
    trials: list[Trial] = []
    end_by = time.monotonic() + BATCH_SECONDS
    for stored in await load_threads([row.id for row in rows]) if rows else ():
        if trials and time.monotonic() > end_by:
            break
        trials.append(await try_thread(code, stored))
        await asyncio.sleep(0)  # Let other tasks run: planning a small thread never awaits.
    return trials


async def try_thread(code: Code, stored: StoredThread) -> Trial:
    schema = None
    try:
        async with code.for_thread(stored.row) as graph:
            schema = code.schema_of(graph)
            return Trial(stored, schema, await plan_for(stored, graph, schema))
    except StateMismatch as mismatch:
        return Trial(stored, schema, mismatch)
    except postgres.DatabaseDown:
        raise
    except Exception as error:
        culprit = "Fitting the state to the graph" if schema else "The graph's factory"
        failure = MigrationFailed(f"{culprit} raised {type(error).__name__}.")
        failure.__cause__ = error
        return Trial(stored, schema, failure)
