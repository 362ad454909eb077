"""The failures that still hold a thread up, grouped by cause."""

import re
from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import BadRequest
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.models import Run, Thread
from portal.admin.pages import keys_in, render_page, require
from portal.admin.runs.operations import MOST_CONFIRMED, OPERATE, confirm
from portal.admin.showing import decoded
from portal.masking import masks_of

MOST_CAUSES = 30
SAMPLES = 3
# LangGraph notes each task that an exception passes through, the innermost first.
TASK_NOTE = re.compile(r"^During task with name '(.*)' and id '", re.MULTILINE)
CAUSES = """
SELECT run.graph_id, error_class, count(*) AS total, min(finished_at) AS first_at,
    max(finished_at) AS last_at, (array_agg(run.id ORDER BY run.id DESC))[:%(samples)s] AS newest
FROM consistency_thread AS thread JOIN consistency_run AS run ON run.id = last_run
WHERE thread.status = 'error' AND run.status IN ('error', 'timeout') AND NOT is_edit
GROUP BY 1, 2 ORDER BY last_at DESC LIMIT %(limit)s
"""


class CauseForm(forms.Form):
    graph = forms.CharField(strip=False)
    error = forms.CharField(strip=False, required=False)
    # The latest run that the operator saw. Newer runs are not retried.
    newest = forms.IntegerField()


def failures_page(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        found = causes()
        context: dict[str, Any] = {"most": MOST_CONFIRMED, "is_cut": len(found) == MOST_CAUSES}
        return render_page(request, "failures", "Failures", causes=found, **context)
    require(request, OPERATE)
    runs = Run.objects.defer("order", "outcome").select_related("thread").order_by("id")
    if "is_confirmed" in request.POST:
        keys = keys_in(request.POST.getlist("_selected_action"))
    elif (form := CauseForm(request.POST)).is_valid():
        graph, error_class, newest = form.cleaned_data.values()
        same = unresolved(runs).filter(graph_id=graph, error_class=error_class, id__lte=newest)
        keys = list(same.values_list("id", flat=True)[:MOST_CONFIRMED])
    else:
        raise BadRequest("Choose a cause.")
    if not keys:
        messages.warning(request, "Nothing was done: those threads have moved on.")
    return confirm(request, runs.filter(id__in=keys), "retry") or redirect("failures")


def unresolved(runs: QuerySet[Run]) -> QuerySet[Run]:
    """The failed runs that are still the last run of their thread."""
    last_runs = Thread.objects.filter(status="error").values("last_run")
    return runs.filter(id__in=last_runs, status__in=["error", "timeout"], is_edit=False)


def causes() -> list[tuple[Any, list[tuple[Run, Any, str]]]]:
    """Each row of `CAUSES`, with its newest runs that differ in message or node."""
    rows = run_sync(postgres.fetch(CAUSES, samples=SAMPLES, limit=MOST_CAUSES))
    runs = Run.objects.select_related("thread").only("outcome", "graph_id", "thread__thread_id")
    found = runs.in_bulk([key for row in rows for key in row.newest])
    masks = run_sync(masks_of((run.thread_id, run.graph_id) for run in found.values()))

    def samples(keys: list[int]) -> list[tuple[Run, Any, str]]:
        distinct: dict[tuple[str, str], tuple[Run, Any, str]] = {}
        for run in (found[key] for key in keys if key in found):
            outcome = masks[run.thread_id, run.graph_id].hide(decoded(run.outcome))
            message, node = (outcome.get("failure") or {}).get("message", ""), failed_node(outcome)
            distinct.setdefault((message, node), (run, outcome, node))
        return list(distinct.values())

    return [(row, samples(row.newest)) for row in rows]


def failed_node(outcome: Any) -> str:
    """The node of the outermost graph that raised the error, if a node did."""
    traceback = (outcome.get("failure") or {}).get("traceback", "")
    return next(reversed(TASK_NOTE.findall(traceback)), "")
