"""The first page: what needs a person now."""

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from consistency.connections.loops import run_sync
from consistency.models import Effect, Graph, PendingAction, Run, Thread
from portal import readiness
from portal.admin.pages import render_page


def overview(request: HttpRequest) -> HttpResponse:
    threads = reverse("admin:consistency_thread_changelist")
    runs = reverse("admin:consistency_run_changelist")
    open_runs = Run.objects.filter(finished_at=None)
    figures: list[tuple[str, QuerySet[PendingAction | Effect | Thread | Run | Graph], str]] = [
        (
            "Waiting for a decision",
            PendingAction.objects.filter(status="pending"),
            reverse("inbox"),
        ),
        ("Unknown outcomes", Effect.objects.filter(status="unknown"), reverse("effects")),
        ("Failed threads", Thread.objects.filter(status="error"), f"{threads}?status__exact=error"),
        ("Running", open_runs.filter(status="running"), f"{runs}?status__exact=running"),
        ("Queued", open_runs.filter(status="pending"), f"{runs}?status__exact=pending"),
        ("Paused graphs", Graph.objects.filter(is_paused=True), reverse("graphs")),
    ]
    shown = [
        {"label": label, "count": rows.count(), "link": link}
        for label, rows, link in figures
        if request.user.has_perm(f"consistency.view_{rows.model._meta.model_name}")
    ]
    problems = run_sync(readiness.problems()).values()
    return render_page(request, "overview", "Overview", figures=shown, problems=problems)
