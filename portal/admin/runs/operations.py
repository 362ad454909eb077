"""Retrying, cancelling and rolling back runs, after showing what becomes of their effects."""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import pluralize

from consistency.connections.loops import run_sync
from consistency.effects.forecast import (
    Fate,
    Forecast,
    forecast,
    retry_forecasts,
    rollback_forecasts,
)
from consistency.models import EffectUse, Run
from consistency.refusals import Conflict, Refused
from consistency.runs.cancel import cancel_run
from consistency.runs.models import RunStatus, Stop
from consistency.runs.retry import retry_run
from consistency.runs.rows import run_by_key
from consistency.values.errors import UnreadableValue
from portal.admin.effects.wording import forecast_rows
from portal.admin.pages import render_page, require

OPERATE = "consistency.change_run"
# A confirmation posts each run that it showed, and Django takes 1,000 fields.
MOST_CONFIRMED = 900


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


def controls_of(run: Run) -> dict[str, Any]:
    rows = _forecast(run, "retry") or _forecast(run, "roll_back")
    return {
        "run": run,
        "may_retry": _may_retry(run),
        "may_cancel": _may_cancel(run),
        "forecast": rows,
        "is_unsettled": any(each.fate is Fate.UNSETTLED for each, *_ in rows),
    }


def operate(request: HttpRequest, runs: QuerySet[Run]) -> None:
    """Do what was pressed in `parts/run_controls.html`."""
    require(request, OPERATE)
    if (action := request.POST.get("action", "")) in OPERATIONS:
        perform(request, runs, action)


def confirm(request: HttpRequest, runs: QuerySet[Run], action: str) -> HttpResponse | None:
    """Show what would become of the runs' effects first. A retry that meets none goes ahead."""
    if "is_confirmed" not in request.POST:
        chosen: list[Run] = list(runs[: MOST_CONFIRMED + 1])
        if len(chosen) > MOST_CONFIRMED:
            messages.warning(request, f"Nothing was done. Choose at most {MOST_CONFIRMED} runs.")
            return None
        forecasts = _forecasts(chosen, action)
        unconcerned = sum(not rows for _, rows in forecasts)
        if action != "retry" or unconcerned < len(forecasts):
            verb = "Retry" if action == "retry" else "Cancel and roll back"
            title = f"{verb} {len(forecasts)} run{pluralize(len(forecasts))}?"
            context: dict[str, Any] = {"action": action, "verb": verb, "unconcerned": unconcerned}
            return render_page(request, "confirm_runs", title, forecasts=forecasts, **context)
    perform(request, runs, action)
    return None


def perform(request: HttpRequest, runs: QuerySet[Run], action: str) -> None:
    """A run that is refused does not hold up the others."""
    operation, done = OPERATIONS[action]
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


def _may_retry(run: Run) -> bool:
    has_failed = run.status in (RunStatus.ERROR, RunStatus.TIMEOUT)
    is_last = run.id == run.thread.last_run
    return has_failed and is_last and not run.is_edit and run.stop != Stop.ROLLBACK


def _may_cancel(run: Run) -> bool:
    return not (run.finished_at or run.is_edit or run.stop)


def _forecasts(runs: list[Run], action: str) -> list[tuple[Run, list[tuple[Forecast, str, str]]]]:
    uses = EffectUse.objects.filter(thread__in=[run.thread_id for run in runs])
    with_effects = set(uses.values_list("thread_id", flat=True).distinct())
    concerned = [run for run in runs if run.thread_id in with_effects]
    if action == "retry":
        failed = [run for run in concerned if _may_retry(run)]
        by_thread = run_sync(retry_forecasts([run.thread_id for run in failed]))
        rows = {run: forecast_rows(by_thread[run.thread_id]) for run in failed}
    else:
        rows = _rollback_rows(concerned)
    return [(run, rows.get(run, [])) for run in runs]


def _forecast(run: Run, action: str) -> list[tuple[Forecast, str, str]]:
    if action == "retry" and _may_retry(run):
        return forecast_rows(run_sync(forecast(run.thread_id)))
    return _rollback_rows([run]).get(run, []) if action == "roll_back" else []


def _rollback_rows(runs: list[Run]) -> dict[Run, list[tuple[Forecast, str, str]]]:
    begun = [run for run in runs if run.attempt and not run.finished_at]
    if not begun:
        return {}
    by_run = run_sync(rollback_forecasts({str(run.run_id): run.thread_id for run in begun}))
    return {run: forecast_rows(by_run[str(run.run_id)]) for run in begun}
