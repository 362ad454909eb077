"""Runs, which can be retried and cancelled but not edited."""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from datetime import timedelta
from functools import partial
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import BadRequest
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize

from consistency.connections.loops import run_sync
from consistency.effects.forecast import Fate, Forecast, forecast
from consistency.models import EffectUse, Run
from consistency.refusals import Conflict, Refused
from consistency.runs.cancel import cancel_run
from consistency.runs.models import RunStatus, Stop
from consistency.runs.retry import retry_run
from consistency.runs.rows import run_by_key
from consistency.values.errors import UnreadableValue
from portal.admin.effects import PAGE_SIZE, effects_of
from portal.admin.effects_wording import forecast_rows, status_badge
from portal.admin.failures import MOST_CAUSES, causes, unresolved
from portal.admin.filters import GraphFilter
from portal.admin.pages import render_page, require
from portal.admin.read_only import ReadOnlyAdmin
from portal.admin.run_search import OPEN_OR_FINISHED, CappedPaginator, matching
from portal.admin.showing import ago, badge, duration, visible
from portal.masking import mask_of

OPERATE = "consistency.change_run"
# A confirmation posts each run that it showed, and Django takes 1,000 fields.
MOST_CONFIRMED = 900


class FailuresFilter(admin.SimpleListFilter):
    title = parameter_name = "failures"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("unresolved", "Not retried yet")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Run]) -> QuerySet[Run]:
        return unresolved(queryset) if self.value() else queryset


class CauseForm(forms.Form):
    graph = forms.CharField(strip=False)
    error = forms.CharField(strip=False, required=False)
    # The latest run that the operator saw. One that has failed since is left alone.
    newest = forms.IntegerField()


@admin.register(Run)
class RunAdmin(ReadOnlyAdmin):
    list_display = ["name", "state", "graph", "error", "thread_name", "client", "created", "took"]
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
        # The order's config may hold a client's secrets, so no page shows it.
        return Run.objects.filter(OPEN_OR_FINISHED).defer("order", "outcome").order_by("-id")

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Run], search_term: str
    ) -> tuple[QuerySet[Run], bool]:
        text = search_term.strip()
        return matching(queryset, text) if text else queryset, False

    @admin.display(description="run")
    def name(self, run: Run) -> str:
        return str(run.run_id)[:8]

    @admin.display(description="status")
    def state(self, run: Run) -> str:
        return badge(run.status)

    def graph(self, run: Run) -> str:
        return run.graph_id

    def error(self, run: Run) -> str:
        return visible(run.error_class)

    @admin.display(description="thread")
    def thread_name(self, run: Run) -> str:
        return visible(run.thread.thread_id)

    def created(self, run: Run) -> str:
        return ago(run.created_at)

    def took(self, run: Run) -> str:
        return duration(_length(run))

    def has_operate_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(OPERATE)

    @admin.action(description="Retry the selected runs", permissions=["operate"])
    def retry(self, request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        return _confirm(request, runs, "retry")

    @admin.action(description="Cancel the selected runs", permissions=["operate"])
    def cancel(self, request: HttpRequest, runs: QuerySet[Run]) -> None:
        _apply(request, runs, *OPERATIONS["cancel"])

    @admin.action(description="Cancel and roll back the selected runs", permissions=["operate"])
    def roll_back(self, request: HttpRequest, runs: QuerySet[Run]) -> HttpResponse | None:
        return _confirm(request, runs, "roll_back")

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
            effects=[(effect, status_badge(effect.status)) for effect in effects[:PAGE_SIZE]],
            has_more_effects=len(effects) > PAGE_SIZE,
            next_run=self.get_queryset(request).filter(thread=row.thread, id__gt=row.id).last(),
            **controls_of(row),
        )


def failures_page(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        found = causes()
        context: dict[str, Any] = {"most": MOST_CONFIRMED, "is_cut": len(found) == MOST_CAUSES}
        return render_page(request, "failures", "Failures", causes=found, **context)
    require(request, OPERATE)
    runs = Run.objects.defer("order", "outcome").select_related("thread").order_by("id")
    if "is_confirmed" in request.POST:
        posted = request.POST.getlist("_selected_action")
        keys = [int(key[:18]) for key in posted if key.isdecimal()]
    elif (form := CauseForm(request.POST)).is_valid():
        graph, error_class, newest = form.cleaned_data.values()
        same = unresolved(runs).filter(graph_id=graph, error_class=error_class, id__lte=newest)
        keys = list(same.values_list("id", flat=True)[:MOST_CONFIRMED])
    else:
        raise BadRequest("Choose a cause.")
    if not keys:
        messages.warning(request, "Nothing was done: those threads have moved on.")
    return _confirm(request, runs.filter(id__in=keys), "retry") or redirect("failures")


def operate(request: HttpRequest, runs: QuerySet[Run]) -> None:
    """Do what was pressed in `parts/run_controls.html`."""
    require(request, OPERATE)
    if operation := OPERATIONS.get(request.POST.get("action", "")):
        _apply(request, runs, *operation)


def controls_of(run: Run) -> dict[str, Any]:
    rows = _forecast(run, "retry") or _forecast(run, "roll_back")
    return {
        "run": run,
        "may_retry": _may_retry(run),
        "may_cancel": _may_cancel(run),
        "forecast": rows,
        "is_unsettled": any(each.fate is Fate.UNSETTLED for each, *_ in rows),
    }


def _length(run: Run) -> timedelta | None:
    return run.finished_at - run.started_at if run.finished_at and run.started_at else None


def _may_retry(run: Run) -> bool:
    has_failed = run.status in (RunStatus.ERROR, RunStatus.TIMEOUT)
    is_last = run.id == run.thread.last_run
    return has_failed and is_last and not run.is_edit and run.stop != Stop.ROLLBACK


def _may_cancel(run: Run) -> bool:
    return not (run.finished_at or run.is_edit or run.stop)


def _forecast(run: Run, action: str) -> list[tuple[Forecast, str, str]]:
    if action == "retry" and _may_retry(run):
        return forecast_rows(run_sync(forecast(run.thread_id)))
    if action == "roll_back" and run.attempt and not run.finished_at:
        return forecast_rows(run_sync(forecast(run.thread_id, rolling_back=str(run.run_id))))
    return []


def _confirm(request: HttpRequest, runs: QuerySet[Run], action: str) -> HttpResponse | None:
    """Show what would become of the runs' effects first. A retry that meets none goes ahead."""
    if "is_confirmed" not in request.POST:
        chosen: list[Run] = list(runs[: MOST_CONFIRMED + 1])
        if len(chosen) > MOST_CONFIRMED:
            messages.warning(request, f"Nothing was done. Choose at most {MOST_CONFIRMED} runs.")
            return None
        uses = EffectUse.objects.filter(thread__in=[run.thread_id for run in chosen])
        with_effects = set(uses.values_list("thread_id", flat=True).distinct())
        forecasts = [
            (run, _forecast(run, action) if run.thread_id in with_effects else []) for run in chosen
        ]
        unconcerned = sum(not rows for _, rows in forecasts)
        if action != "retry" or unconcerned < len(forecasts):
            verb = "Retry" if action == "retry" else "Cancel and roll back"
            title = f"{verb} {len(forecasts)} run{pluralize(len(forecasts))}?"
            context = {"action": action, "verb": verb, "unconcerned": unconcerned}
            return render_page(
                request, "confirm_runs", title, status=200, forecasts=forecasts, **context
            )
    _apply(request, runs, *OPERATIONS[action])
    return None


async def _cancel(stop: Stop, key: int, by: str) -> None:
    run = await run_by_key(key)
    if run.is_edit:
        raise Conflict("A state edit cannot be cancelled.")
    if not await cancel_run(run, stop, by):
        raise Conflict("The run has already finished.")


Operation = Callable[[int, str], Coroutine[Any, Any, object]]
OPERATIONS: dict[str, tuple[Operation, str]] = {
    "retry": (retry_run, "retried"),
    "cancel": (partial(_cancel, Stop.INTERRUPT), "cancelled"),
    "roll_back": (partial(_cancel, Stop.ROLLBACK), "rolled back"),
}


def _apply(request: HttpRequest, runs: QuerySet[Run], operation: Operation, done: str) -> None:
    """A run that is refused does not hold up the others."""
    # Newest first, so that no run is started only to be cancelled.
    keys: Iterable[int] = runs.order_by("-id").values_list("id", flat=True)
    results: Counter[str] = Counter()
    for key in keys:
        try:
            run_sync(operation(key, request.user.get_username()))
            results[""] += 1
        except (Refused, UnreadableValue) as refusal:
            results[str(refusal)] += 1
    for cause, count in results.items():
        amount = f"{count} run{pluralize(count)}"
        if cause:
            messages.warning(request, f"{amount} not {done}. {cause}")
        else:
            messages.success(request, f"{amount} {done}.")
