"""Statistics of past runs and incidents, read from the per-minute counts."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.utils import timezone

from consistency.base.connections import postgres
from portal.monitoring.models import BOUNDS
from portal.monitoring.tallying import SUMMED

EPOCH = datetime.fromtimestamp(0, UTC)
SLOT = "floor(extract(epoch FROM minute - %(start)s) / %(step)s)::int"
RUNS_BY_SLOT = f"""
SELECT {SLOT} AS slot, sum(runs)::bigint AS runs, sum(failures)::bigint AS failures,
    max(queued) AS queued, max(queue_age) AS queue_age, max(waiters) AS waiters
FROM (
    SELECT minute, sum(runs) AS runs, sum(failures) AS failures, sum(queued) AS queued,
        max(queue_age) AS queue_age, sum(waiters) AS waiters
    FROM portal_tally WHERE minute >= %(start)s GROUP BY 1
) AS minutes GROUP BY 1
"""
INCIDENTS_BY_SLOT = f"""
SELECT {SLOT} AS slot, kind, sum(count)::bigint AS count FROM consistency_incidentcount
WHERE minute >= %(start)s GROUP BY 1, 2
"""
BY_GRAPH = f"""
SELECT graph_id, sum(runs)::bigint AS runs, sum(failures)::bigint AS failures,
    sum(seconds) AS seconds, ARRAY[{SUMMED}] AS within
FROM portal_tally WHERE minute BETWEEN %(start)s AND %(end)s GROUP BY 1
"""
INCIDENT_TOTALS = "SELECT kind, count FROM consistency_incidentcount WHERE minute = 'epoch'"


@dataclass(frozen=True)
class Period:
    """The time up to now, cut into slots. The last slot is still filling."""

    name: str
    start: datetime
    step: timedelta
    slots: int

    @classmethod
    def named(cls, name: str | None) -> "Period":
        name, minutes, slots = ("day", 30, 48) if name == "day" else ("hour", 1, 60)
        step, now = timedelta(minutes=minutes), timezone.now()
        return cls(name, now - (now - EPOCH) % step - step * (slots - 1), step, slots)


async def runs_over(period: Period) -> dict[str, list[float]]:
    rows = await _by_slot(RUNS_BY_SLOT, period)
    names = "runs", "failures", "queued", "queue_age", "waiters"
    return {name: _series(period, rows, name) for name in names}


async def incidents_over(period: Period, kinds: list[str]) -> list[list[float]]:
    rows = await _by_slot(INCIDENTS_BY_SLOT, period)
    return [_series(period, [row for row in rows if row.kind == kind], "count") for kind in kinds]


async def graphs_over(period: Period) -> list[Any]:
    end = period.start + period.step * period.slots
    return await postgres.fetch(BY_GRAPH, start=period.start, end=end)


async def graph_totals() -> list[Any]:
    return await postgres.fetch(BY_GRAPH, start=EPOCH, end=EPOCH)


async def incident_totals() -> dict[str, int]:
    return dict(await postgres.fetch(INCIDENT_TOTALS))


def time_within(row: Any, share: float) -> float | None:
    """A percentile: the lowest of `BOUNDS` within which `share` of the runs finished, or None."""
    enough = (b for b, runs in zip(BOUNDS, row.within, strict=True) if runs >= share * row.runs)
    return next(enough, None)


async def _by_slot(statement: str, period: Period) -> list[Any]:
    return await postgres.fetch(statement, start=period.start, step=period.step.total_seconds())


def _series(period: Period, rows: list[Any], name: str) -> list[float]:
    values = {row.slot: float(getattr(row, name)) for row in rows}
    return [values.get(slot, 0) for slot in range(period.slots)]
