"""The deployed graphs, which can be paused and resumed."""

import functools
from collections.abc import Iterable
from typing import Any

from django.contrib import messages
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from consistency.base.connections.loops import run_sync
from consistency.models import Graph, Run
from consistency.operations.runs.pausing import set_paused
from consistency.queue.workers import served_graphs
from portal.admin.pages import render_page, require
from portal.deployment import deployments
from portal.review.audit import audit
from portal.review.report import Report


def graphs(request: HttpRequest) -> HttpResponse:
    if request.method == "POST":
        return _pause_or_resume(request)
    return render_page(request, "graphs", "Graphs", rows=graph_rows(deployments()))


def graph_rows(names: Iterable[str]) -> list[dict[str, Any]]:
    paused = set(Graph.objects.filter(is_paused=True).values_list("graph_id", flat=True))
    served = run_sync(served_graphs())
    open_runs = Run.objects.filter(finished_at=None).values_list("graph_id", "status")
    counts = {(graph, status): count for graph, status, count in open_runs.annotate(n=Count("id"))}
    return [
        {
            "graph": deployments()[name].deployed,
            "schema": deployments()[name].schema,
            "audit": _audit(name),
            "is_paused": name in paused,
            "is_served": name in served,
            "running": counts.get((name, "running"), 0),
            "queued": counts.get((name, "pending"), 0),
        }
        for name in names
    ]


@functools.cache
def _audit(name: str) -> Report:
    """Cached, because a graph's code does not change while this process runs."""
    return run_sync(audit(deployments()[name].deployed))


def _pause_or_resume(request: HttpRequest) -> HttpResponse:
    require(request, "consistency.change_graph")
    pauses = "pause" in request.POST
    name = request.POST.get("pause" if pauses else "resume", "")
    if name not in deployments():
        messages.error(request, "That graph is not deployed.")
    else:
        set_paused(name, pauses, request.user.get_username())
        effect = "is paused: it accepts runs but starts none" if pauses else "starts runs again"
        messages.success(request, f"{name} {effect}.")
        if "stay" in request.POST:
            return redirect("graph", name)
    return redirect("graphs")
