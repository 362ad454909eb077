"""`/metrics`. Everything is read from Postgres, so every web process gives the same answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from consistency.base.connections import redis
from consistency.base.connections.loops import spawn
from consistency.queue.workers import served_graphs
from consistency.records.incidents.models import Incident
from consistency.records.principal import Scope
from portal.api.handler import ApiHandler, Receive, authenticate
from portal.api.responses import refusal
from portal.deployment import deployments
from portal.monitoring import past, present
from portal.monitoring.models import BOUNDS

# The name and help text of the metric for each column of `present.NEEDS`.
NEEDS = {
    "approvals": ("pending_actions", "Actions that wait for a decision."),
    "unknown_outcomes": ("unknown_outcomes", "Effects that an operator must settle."),
    "unfinished": ("unfinished_actions", "Actions that were approved and not carried out."),
    "quarantined": ("quarantined_threads", "Threads whose state does not fit the code."),
    "failed_threads": ("failed_threads", "Threads whose last run failed."),
    "paused_graphs": ("paused_graphs", "Graphs that start no runs."),
    "workers": ("workers", "Workers that are taking runs."),
    "silent_locks": ("silent_locks", "Threads held by a worker that sends no heartbeat."),
}
# The same for `present.OPEN_RUNS`.
OPEN_RUNS = {
    "running": ("running_runs", "Runs in progress. Each holds its thread's lock."),
    "queued": ("queued_runs", "Runs that wait for a worker."),
    "queue_age": ("queue_age_seconds", "How long the oldest queued run has waited."),
    "waiters": ("lock_waiters", "Runs that wait for another run on their thread."),
}


class MetricsHandler(ApiHandler):
    """The figures span all clients, so they need a scope of their own."""

    async def _respond(self, scope: dict[str, Any], receive: Receive) -> HttpResponse:
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        scheme, _, token = headers.get(b"authorization", "").partition(" ")
        key = headers.get(b"x-api-key") or (token.strip() if scheme.lower() == "bearer" else "")
        principal = await authenticate(key)
        if principal is None:
            return refusal(401, "Send a valid API key as a bearer token, or in x-api-key.")
        principal.require(Scope.METRICS)
        if scope["method"] != "GET":
            return refusal(405, "Use GET.")
        text = generate_latest(await read_metrics())
        return HttpResponse(text, content_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass
class Scrape:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


async def read_metrics() -> Scrape:
    is_redis_usable = spawn(redis.is_usable())
    families = [
        *_needs(await present.needs()),
        *_open_runs(await present.open_runs(), await served_graphs()),
        *_finished_runs(await past.graph_totals()),
        _incidents(await past.incident_totals()),
        _gauge("redis_up", "Whether Redis takes writes.", await is_redis_usable),
    ]
    return Scrape(families)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"interlock_{name}", meaning, value)


def _by_graph(kind: Any, name: str, meaning: str, values: dict[str, float]) -> Metric:
    """An idle graph has a series too, at zero, so that its first failure shows as a rise."""
    family = kind(f"interlock_{name}", meaning, labels=["graph"])
    for graph, value in sorted((dict.fromkeys(deployments(), 0) | values).items()):
        family.add_metric([graph], value)
    return family  # type: ignore[no-any-return]


def _needs(needs: Any) -> Iterator[Metric]:
    for column, (name, meaning) in NEEDS.items():
        yield _gauge(name, meaning, getattr(needs, column))
    waited = (needs.now - (needs.oldest_approval or needs.now)).total_seconds()
    yield _gauge("pending_action_age_seconds", "How long the oldest action has waited.", waited)


def _open_runs(rows: list[Any], served: set[str]) -> Iterator[Metric]:
    for column, (name, meaning) in OPEN_RUNS.items():
        values = {row.graph_id: getattr(row, column) for row in rows}
        yield _by_graph(GaugeMetricFamily, name, meaning, values)
    meaning = "Whether a worker takes its runs."
    yield _by_graph(GaugeMetricFamily, "graph_served", meaning, dict.fromkeys(served, 1))


def _finished_runs(rows: list[Any]) -> Iterator[Metric]:
    runs = {row.graph_id: row.runs for row in rows}
    failures = {row.graph_id: row.failures for row in rows}
    yield _by_graph(CounterMetricFamily, "runs", "Runs that have finished.", runs)
    yield _by_graph(CounterMetricFamily, "run_failures", "Errors and timeouts.", failures)
    meaning = "From when a run was due until it finished."
    times = HistogramMetricFamily("interlock_run_seconds", meaning, labels=["graph"])
    for row in rows:
        bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
        buckets = list(zip(bounds, [*row.within, row.runs], strict=True))
        times.add_metric([row.graph_id], buckets, row.seconds)
    yield times


def _incidents(totals: dict[str, int]) -> Metric:
    meaning = "Takeovers by operators, recoveries from dead workers, and refused stale writes."
    family = CounterMetricFamily("interlock_lock_incidents", meaning, labels=["kind"])
    for kind in Incident.values:
        family.add_metric([kind], totals.get(kind, 0))
    return family
