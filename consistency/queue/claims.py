"""Which ready runs a worker takes next."""

import json
import uuid
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

from consistency.base.connections import postgres
from consistency.base.locks.fence import Fence, Receipts
from consistency.records.installation.restores import IS_HELD
from consistency.records.principal import Principal
from consistency.records.runs.models import SUSPECT_AFTER
from consistency.records.runs.spec import FORMAT
from consistency.records.runs.transitions import START

READY = f"ready_at IS NOT NULL AND crashes < {SUSPECT_AFTER}"
# These use arrays, since Postgres could delay a join until it has read every other graph's runs.
IS_MINE = "graph_id = ANY(ARRAY(SELECT json_object_keys(%(timeouts)s::json)))"
IS_SERVED = f"""{IS_MINE}
    AND graph_id <> ALL(ARRAY(SELECT graph_id FROM consistency_graph WHERE is_paused))"""
# A run whose spec has a later format waits for a worker of the release that wrote the spec.
MAY_START = f"order_format <= {FORMAT} AND NOT {IS_HELD}"
IS_FOR_ME = f"""{MAY_START} AND (
    only_for IS NULL OR %(worker)s = ANY(only_for) OR NOT EXISTS (
        SELECT FROM consistency_worker
        WHERE id = ANY(only_for) AND heartbeat_at > now() - interval '5 s'))"""

# Each pair of client and graph with ready runs. This skips through the index, past any backlog.
LANES = f"""
lane AS (
    (SELECT client_id, graph_id FROM consistency_run WHERE {READY} ORDER BY 1, 2 LIMIT 1)
    UNION ALL
    SELECT next.* FROM lane, LATERAL (
        SELECT client_id, graph_id FROM consistency_run
        WHERE {READY} AND (client_id, graph_id) > (lane.client_id, lane.graph_id)
        ORDER BY 1, 2 LIMIT 1
    ) AS next
)"""
# The client with the fewest runs of these graphs in progress goes first. Ties are broken at random.
# If age broke them, a backlog would win whenever there are fewer free slots than clients.
FAIR_SHARE = f"""
{LANES}, in_progress AS (
    SELECT client_id, count(*) AS runs FROM consistency_run WHERE status = 'running' AND {IS_MINE}
    GROUP BY 1
), candidate AS (
    SELECT run.id, run.thread_id, lane.graph_id
    FROM lane LEFT JOIN in_progress USING (client_id), LATERAL (
        SELECT id, thread_id, ready_at FROM consistency_run
        WHERE {READY} AND client_id = lane.client_id AND graph_id = lane.graph_id
            AND ready_at <= now() AND {IS_FOR_ME}
        ORDER BY ready_at LIMIT %(most)s
    ) AS run
    WHERE {IS_SERVED}
    ORDER BY coalesce(runs, 0) + row_number() OVER (PARTITION BY client_id ORDER BY ready_at),
        random()
    LIMIT %(most)s
)"""
SUSPECTS = f"""
SELECT id, thread_id, graph_id, lone_crashes FROM consistency_run
WHERE ready_at <= now() AND crashes >= {SUSPECT_AFTER} AND {MAY_START} AND {IS_SERVED}
"""
CHOSEN = f"candidate AS ({SUSPECTS} AND id = ANY(%(only)s::bigint[]) LIMIT %(most)s)"
START_FAIR_SHARE = START.format(candidates=FAIR_SHARE)
START_CHOSEN = START.format(candidates=CHOSEN)

WITH_READY_RUNS = f"""
WITH RECURSIVE {LANES}
SELECT graph_id FROM lane WHERE graph_id = ANY(%(graphs)s::text[]) GROUP BY 1 ORDER BY random()
"""
# One worker at a time claims runs of a graph with a concurrency limit, so that two cannot both take
# its last slot. No worker waits for this lock, since the holder may be frozen.
TRY_LOCK_GRAPH = """
SELECT WHERE pg_try_advisory_xact_lock(hashtextextended('interlock:' || %(graph_id)s, 0))
"""
RUNNING = """
SELECT count(*) AS runs FROM consistency_run WHERE status = 'running' AND graph_id = %(graph_id)s
"""


class Limits(Protocol):
    @property
    def timeout(self) -> float: ...

    @property
    def concurrency(self) -> int | None: ...

    @property
    def fixed_schema_id(self) -> int | None:
        """None for a factory, whose graph may differ from run to run."""


class Suspect(NamedTuple):
    """A ready run that may be what killed its earlier workers."""

    id: int
    thread: int
    graph_id: str
    lone_crashes: int


@dataclass(frozen=True)
class Claim:
    """One attempt at a run."""

    id: int
    run_id: uuid.UUID
    graph_id: str
    attempt: int
    failures: int
    fence: Fence
    worker_id: uuid.UUID
    work_order: bytes
    metadata: bytes
    principal: Principal
    thread: int
    thread_id: str
    is_at_rest: bool
    shape_id: int | None
    is_quarantined: bool
    request_id: uuid.UUID | None = None
    is_archived: bool = False
    # An earlier run of the thread was rolled back, or was interrupted before its input was stored.
    has_rollbacks: bool = False
    has_inputs_waiting: bool = False

    @property
    def fence_number(self) -> int:
        return cast(int, self.fence.number)

    @classmethod
    def of(cls, row: Any) -> "Claim":
        columns = row._asdict()
        fence = Fence(row.thread, row.fence, str(row.run_id), Receipts(columns.pop("era")))
        principal = Principal(columns.pop("client_id"), key=columns.pop("api_key"))
        return cls(**columns | {"fence": fence, "principal": principal})


async def claim_runs(
    worker: uuid.UUID, graphs: Mapping[str, Limits], most: int, only: list[int] | None = None
) -> AsyncIterator[Claim]:
    """Claim up to `most` runs. A suspect run is claimed only if `only` names it.

    Each claim is yielded once it is committed, so that a later failure cannot lose it.
    """

    async def take(names: list[str], most: int) -> list[Claim]:
        if not names or most <= 0:
            return []
        params = {"worker": worker, "timeouts": _timeouts(graphs, names), "most": most}
        params["shapes"] = json.dumps({name: graphs[name].fixed_schema_id for name in names})
        started = await postgres.fetch(
            START_CHOSEN if only else START_FAIR_SHARE, only=only, **params
        )
        return [Claim.of(row) for row in started]

    async def take_within_limit(name: str, limit: int, most: int) -> list[Claim]:
        async with postgres.transaction():
            if not await postgres.fetch(TRY_LOCK_GRAPH, graph_id=name):
                return []
            running = await postgres.fetch_one(RUNNING, graph_id=name)
            return await take([name], min(most, limit - running.runs))

    limited = {name: each.concurrency for name, each in graphs.items() if each.concurrency}
    if limited and most > 0:
        for row in await postgres.fetch(WITH_READY_RUNS, graphs=list(limited)):
            for claim in await take_within_limit(row.graph_id, limited[row.graph_id], most):
                most -= 1
                yield claim
    for claim in await take([name for name in graphs if name not in limited], most):
        yield claim


async def waiting_suspects(graphs: Mapping[str, Limits]) -> list[Suspect]:
    return await postgres.fetch_as(Suspect, SUSPECTS, timeouts=_timeouts(graphs, list(graphs)))


def _timeouts(graphs: Mapping[str, Limits], names: list[str]) -> str:
    return json.dumps({name: graphs[name].timeout for name in names})
