"""The first page: what needs a person now, and how the runs have been going."""

from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from consistency.base.connections.loops import run_sync
from portal.admin.monitoring.charts import Chart
from portal.admin.pages import render_page
from portal.admin.showing import span
from portal.deployment import deployments
from portal.live.topics import PERMISSIONS, Topic
from portal.monitoring import past, present, readiness
from portal.monitoring.models import BOUNDS

RUNS = "admin:consistency_run_changelist"
TOPICS = Topic.ACTIVITY, Topic.INBOX, Topic.LOCKS, Topic.MIGRATIONS


class Figure(NamedTuple):
    label: str
    value: int
    link: str
    # The model that the user must be allowed to view.
    model: str
    # Its colour when it is not zero.
    tone: str = "error"
    note: str = ""
    # Used in the element's id in place of `model`, if another figure has the same model.
    key: str = ""


def overview(request: HttpRequest) -> HttpResponse:
    may = request.user.has_perm
    problems = run_sync(readiness.problems())
    context: dict[str, Any] = {"problems": problems.items()}
    context["warnings"] = run_sync(readiness.warnings()).values()
    if "migrations" not in problems:
        needs = run_sync(present.needs())
        context["figures"] = [f for f in _figures(needs) if may(f"consistency.view_{f.model}")]
        if may("consistency.view_run"):
            context |= run_sync(_activity(past.Period.named(request.GET.get("period"))))
            context["workers"] = needs.workers
    topics = " ".join(topic for topic in TOPICS if may(PERMISSIONS[topic]))
    return render_page(request, "overview", "Overview", topics=topics, **context)


def _figures(needs: Any) -> list[Figure]:
    oldest = needs.oldest_approval
    waited = f"The oldest for {span((needs.now - oldest).total_seconds())}" if oldest else ""
    inbox = reverse("inbox")
    unknown = reverse("effects", query={"status": "unknown"})
    return [
        Figure(
            "Waiting for a decision", needs.approvals, inbox, "pendingaction", "pending", waited
        ),
        Figure("Unknown outcomes", needs.unknown_outcomes, unknown, "effect"),
        Figure(
            "Approved and not carried out",
            needs.unfinished,
            reverse("unfinished"),
            "pendingaction",
            key="unfinished",
        ),
        Figure("Failed threads", needs.failed_threads, reverse("failures"), "run"),
        Figure("Quarantined threads", needs.quarantined, reverse("quarantine"), "statemigration"),
        Figure("Held by a silent worker", needs.silent_locks, reverse("locks"), "worker"),
        Figure("Paused graphs", needs.paused_graphs, reverse("graphs"), "graph", "pending"),
    ]


async def _activity(period: past.Period) -> dict[str, Any]:
    series, open_runs = await past.runs_over(period), await present.open_runs()
    # Add the queue as it is now: workers record the samples, so there are none without a worker.
    queued, ages = series["queued"], series["queue_age"]
    queued[-1] = max(queued[-1], sum(row.queued for row in open_runs))
    ages[-1] = max([ages[-1], *(row.queue_age for row in open_runs)])
    pending, failed = (reverse(RUNS, query={"status__exact": s}) for s in ("pending", "error"))
    return {
        "period": period,
        "running": sum(row.running for row in open_runs),
        "queued": sum(row.queued for row in open_runs),
        "charts": [
            Chart("Runs finished", period, series["runs"], link=reverse(RUNS)),
            Chart("Runs failed", period, series["failures"], tone="error", link=failed),
            Chart("Queue depth", period, queued, max, "running", pending),
            Chart("Queue age", period, ages, max, "pending", pending, is_seconds=True),
        ],
        "graphs": _by_graph(await past.graphs_over(period), open_runs),
    }


def _by_graph(finished: list[Any], open_runs: list[Any]) -> list[dict[str, Any]]:
    """The busiest first."""
    rows: dict[str, dict[str, Any]] = {name: {} for name in deployments()}
    for row in open_runs:
        rows.setdefault(row.graph_id, {}).update(running=row.running, queued=row.queued)
    for row in finished:
        if row.runs:
            rows.setdefault(row.graph_id, {}).update(
                runs=row.runs,
                failures=row.failures,
                mean=span(row.seconds / row.runs),
                bounds=[_bound(past.time_within(row, share)) for share in (0.5, 0.95, 0.99)],
            )
    named = [{"name": name, **row} for name, row in rows.items()]
    return sorted(named, key=lambda row: (-row.get("runs", 0), row["name"]))


def _bound(seconds: float | None) -> str:
    return f"\N{LESS-THAN OR EQUAL TO} {span(seconds)}" if seconds else f"> {span(BOUNDS[-1])}"
