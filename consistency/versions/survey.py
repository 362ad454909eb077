"""The schemas that a graph's threads are stored in, each compared with the deployed code."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from langgraph.pregel import Pregel

from consistency.base.connections import postgres
from consistency.base.graph import Graph
from consistency.base.values.errors import UnreadableValue
from consistency.records.graph_schemas import GraphSchema, load_schema
from consistency.records.runs.spec import RunSpec
from consistency.schemas.errors import StateMismatch, StateTooOld
from consistency.versions.chain import chain_of
from consistency.versions.diff import RISKY, Difference, differences
from consistency.versions.route import Route, root_route, subgraph_route
from consistency.versions.sweep import Code, typical_graph

THREADS = """
SELECT id, (SELECT count(*) FROM consistency_thread WHERE shape_id = shape.id) AS threads
FROM consistency_graphshape AS shape WHERE graph_id = %(graph_id)s
ORDER BY generation DESC, created_at DESC
"""
OPEN_SPECS = """
SELECT id, work_order FROM consistency_run
WHERE finished_at IS NULL AND graph_id = %(graph_id)s AND id > %(after)s ORDER BY id LIMIT 500
"""
# A node's effect may be replayed while its key lasts, or a thread that used it is unfinished.
LIVE_EFFECTS = """
SELECT shape_id, count(*) AS effects, count(*) FILTER (WHERE thread_id IS NULL) AS erased
FROM consistency_effect AS effect
WHERE shape_id = ANY(%(shapes)s::bigint[]) AND kind = 'node' AND status <> 'not_performed' AND (
    business_key IS NOT NULL AND coalesce(expires_at >= now(), true)
    OR EXISTS (
        SELECT FROM consistency_effectuse AS use
        JOIN consistency_thread AS thread ON thread.id = use.thread_id
        WHERE effect_id = effect.id AND NOT is_at_rest
    )
) GROUP BY 1
"""


@dataclass
class StoredSchema:
    schema: GraphSchema
    threads: int
    differences: list[Difference]
    is_current: bool

    @property
    def is_risky(self) -> bool:
        return any(each.verdict == RISKY for each in self.differences)


@dataclass
class Survey:
    deployed: GraphSchema
    # The schemas that at least one thread has, newest first.
    stored: list[StoredSchema]

    @property
    def behind(self) -> int:
        """The threads that a backfill would take."""
        return sum(
            each.threads
            for each in self.stored
            if not each.is_current and each.schema.generation <= self.deployed.generation
        )


@dataclass
class Need:
    """What still needs the migration from version `number`."""

    subgraph: str
    number: int
    counts: Counter[str] = field(default_factory=Counter)
    # Effects whose key fields were erased with their thread, so their keys cannot be migrated.
    erased: int = 0


async def survey(code: Code) -> Survey:
    async with typical_graph(code) as graph:
        found = Survey(code.schema_of(graph), [])
    for row in await postgres.fetch(THREADS, graph_id=code.name):
        if row.threads:
            old = await load_schema(row.id)
            async with typical_graph(code, old) as graph:
                new = code.schema_of(graph)
                changes = differences(graph, old, new)
            found.stored.append(StoredSchema(old, row.threads, changes, old.id == new.id))
    return found


async def needs(code: Code, crons: Mapping[int, int]) -> list[Need]:
    """One `Need` for each migration in the code. `crons` maps a schema id to a count of crons."""
    threads = {row.id: row.threads for row in await postgres.fetch(THREADS, graph_id=code.name)}
    live = await postgres.fetch(LIVE_EFFECTS, shapes=list(threads))
    effects = {row.shape_id: row.effects for row in live}
    erased = {row.shape_id: row.erased for row in live}
    runs = await _open_runs(code.name)
    async with typical_graph(code) as graph:
        new = code.schema_of(graph)
        found = {
            (path, number): Need(path, number)
            for path, each in [("", graph), *graph.get_subgraphs(recurse=True)]
            if isinstance(each, Pregel) and (chain := chain_of(each))
            for number in sorted(chain.steps)
        }
        for schema, count in threads.items():
            users = Counter(threads=count, runs=runs[schema], effects=effects.get(schema, 0))
            users["crons"] = crons.get(schema, 0)
            for key in _steps_from(graph, await load_schema(schema), new) & found.keys():
                found[key].counts += users
                found[key].erased += erased.get(schema, 0)
    return list(found.values())


async def _open_runs(graph_id: str) -> Counter[int | None]:
    """Count the unfinished runs by the schema of their input."""
    shapes, after = Counter[int | None](), 0
    while rows := await postgres.fetch(OPEN_SPECS, graph_id=graph_id, after=after):
        for row in rows:
            # No migration helps a spec that this code cannot read.
            with contextlib.suppress(UnreadableValue):
                shapes[RunSpec.load(row.work_order).shape] += 1
        after = rows[-1].id
    return shapes


def _steps_from(graph: Graph, old: GraphSchema, new: GraphSchema) -> set[tuple[str, int]]:
    def walk(route: Route) -> Iterator[tuple[str, int]]:
        if not route.is_inherited:
            yield from (("|".join(route.path), number) for number in range(*route.versions))
        for node in route.old.get("subgraphs", ()):
            yield from walk(subgraph_route(route, node))

    try:
        return set(walk(root_route(graph, old, new)))
    except StateTooOld:
        # The state needs migrations that were deleted, and after them all the remaining ones.
        return {("", number) for number in range(new.version)}
    except StateMismatch:
        return set()
