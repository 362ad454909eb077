"""Runs, which can be retried and cancelled but not edited."""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize

from consistency.connections.loops import run_sync
from consistency.effects.forecast import Fate, Forecast, forecast
from consistency.models import Run
from consistency.refusals import Conflict, Refused
from consistency.runs.cancel import cancel_run
from consistency.runs.models import RunStatus, Stop
from consistency.runs.retry import retry_run
from consistency.runs.rows import run_by_key
from consistency.values.errors import UnreadableValue
from portal.admin.effects import PAGE_SIZE, effects_of
from portal.admin.effects_wording import forecast_rows, status_badge
from portal.admin.filters import GraphFilter
from portal.admin.pages import render_page, require
from portal.admin.read_only import ReadOnlyAdmin
from portal.admin.showing import ago, badge, visible

OPERATE = "consistency.change_run"
# A confirmation posts each run that it showed, and Django takes 1,000 fields.
MOST_CONFIRMED = 900


@admin.register(Run)
class RunAdmin(ReadOnlyAdmin):
    list_display = ["name", "state", "graph", "error", "thread_name", "client", "created"]
    list_select_related = ["thread", "client"]
    list_filter = ["status", GraphFilter, "client"]
    lookups = {"status__exact", "graph", "client__id__exact", "thread__id__exact"}
    search_fields = ["run_id__startswith", "thread__thread_id__startswith"]
    search_help_text = "Run id or thread id"
    actions = ["retry", "cancel", "roll_back"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        # The order's config may hold a client's secrets, so no page loads it.
        return Run.objects.defer("order", "outcome").order_by("-id")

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
            require(request, OPERATE)
            if operation := OPERATIONS.get(request.POST.get("action", "")):
                _apply(request, Run.objects.filter(id=row.id), *operation)
            return redirect(request.path)
        effects = list(effects_of(row.id).order_by("id")[: PAGE_SIZE + 1])
        rows = _forecast(row, "retry") or _forecast(row, "roll_back")
        return render_page(
            request,
            "run",
            f"Run {self.name(row)}",
            run=row,
            attempts=row.earlier_attempts.order_by("-number")[:20],
            may_retry=_may_retry(row),
            may_cancel=_may_cancel(row),
            forecast=rows,
            is_unsettled=any(each.fate is Fate.UNSETTLED for each, *_ in rows),
            effects=[(effect, status_badge(effect.status)) for effect in effects[:PAGE_SIZE]],
            has_more_effects=len(effects) > PAGE_SIZE,
            next_run=self.get_queryset(request).filter(thread=row.thread, id__gt=row.id).last(),
        )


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
        forecasts = [(run, _forecast(run, action)) for run in runs[: MOST_CONFIRMED + 1]]
        if len(forecasts) > MOST_CONFIRMED:
            messages.warning(request, f"Nothing was done. Choose at most {MOST_CONFIRMED} runs.")
            return None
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
