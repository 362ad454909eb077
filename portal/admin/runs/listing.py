"""Runs, which can be retried and cancelled but not edited."""

from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from consistency.base.connections.loops import run_sync
from consistency.models import Run
from portal.admin.columns import GraphFilter, created, graph, state
from portal.admin.effects.ledger import effects_of
from portal.admin.pages import PAGE_SIZE, render_page
from portal.admin.read_only import ReadOnlyAdmin
from portal.admin.runs.failures import unresolved
from portal.admin.runs.operations import OPERATE, confirm, controls_of, operate, perform
from portal.admin.runs.search import OPEN_OR_FINISHED, CappedPaginator, matching
from portal.admin.showing import duration
from portal.masking import mask_of
from portal.text import visible


class FailuresFilter(admin.SimpleListFilter):
    title = parameter_name = "failures"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("unresolved", "Not retried yet")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Run]) -> QuerySet[Run]:
        return unresolved(queryset) if self.value() else queryset


@admin.register(Run)
class RunAdmin(ReadOnlyAdmin):
    list_display = ["name", state, graph, "error", "thread_name", "client", created, "took"]
    list_select_related = ["thread", "client"]
    list_filter = ["status", GraphFilter, "client", FailuresFilter]
    lookups = {
        *("status__exact", "graph", "client__id__exact", "thread__id__exact"),
        *("failures", "error_class"),
    }
    search_fields = ["run_id"]
    search_help_text = "Run id, thread id, or metadata as name=value"
    paginator = CappedPaginator
    # Counting each choice of each filter would read the whole table.
    show_facets = admin.ShowFacets.NEVER
    list_before_template = "portal/parts/runs_heading.html"
    actions = ["retry", "cancel", "roll_back"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        # The run spec's config may hold a client's secrets, so no page shows it.
        return Run.objects.filter(OPEN_OR_FINISHED).defer("order", "outcome").order_by("-id")

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Run], search_term: str
    ) -> tuple[QuerySet[Run], bool]:
        text = search_term.strip()
        return matching(queryset, text) if text else queryset, False

    @admin.display(description="run")
    def name(self, run: Run) -> str:
        return str(run.run_id)[:8]

    def error(self, run: Run) -> str:
        return visible(run.error_class)

    @admin.display(description="thread")
    def thread_name(self, run: Run) -> str:
        return visible(run.thread.thread_id)

    def took(self, run: Run) -> str:
        return duration(_length(run))

    def has_operate_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(OPERATE)

    @admin.action(description="Retry the selected runs", permissions=["operate"])
    def retry(self, request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        return confirm(request, runs, "retry")

    @admin.action(description="Cancel the selected runs", permissions=["operate"])
    def cancel(self, request: HttpRequest, runs: QuerySet[Run]) -> None:
        perform(request, runs, "cancel")

    @admin.action(description="Cancel and roll back the selected runs", permissions=["operate"])
    def roll_back(self, request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        return confirm(request, runs, "roll_back")

    def detail_page(self, request: HttpRequest, row: Run) -> HttpResponse:
        if request.method == "POST":
            operate(request, Run.objects.filter(id=row.id))
            return redirect(request.path)
        effects = list(effects_of(row.id).order_by("id")[: PAGE_SIZE + 1])
        return render_page(
            request,
            "run",
            f"Run {self.name(row)}",
            mask=run_sync(mask_of(row.thread_id, row.graph_id, row.id)),
            length=_length(row),
            attempts=row.earlier_attempts.order_by("-number")[:20],
            effects=effects[:PAGE_SIZE],
            has_more_effects=len(effects) > PAGE_SIZE,
            next_run=self.get_queryset(request).filter(thread=row.thread, id__gt=row.id).last(),
            **controls_of(row),
        )


def _length(run: Run) -> timedelta | None:
    return run.finished_at - run.started_at if run.finished_at and run.started_at else None
