"""Retrying, cancelling and rolling back runs, after showing the effects that they called."""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import pluralize

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Conflict, Refused
from consistency.base.values.errors import UnreadableValue
from consistency.effects.unsettled import unsettled_effect
from consistency.models import Run
from consistency.operations.runs.cancel import cancel_run
from consistency.operations.runs.retry import retry_run
from consistency.records.runs.models import RunStatus, Stop
from consistency.records.runs.rows import run_by_key
from portal.admin.effects.past import by_run
from portal.admin.pages import render_page, require
from portal.masking import masks_of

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
    may_retry, may_cancel = _may_retry(run), _may_cancel(run)
    return {
        "run": run,
        "may_retry": may_retry,
        "may_cancel": may_cancel,
        "past": by_run([run.id]).get(run.id) if may_retry or may_cancel else None,
        "is_unsettled": may_retry and bool(run_sync(unsettled_effect(run.thread_id))),
    }


def operate(request: HttpRequest, runs: QuerySet[Run]) -> None:
    """Do what was pressed in `parts/run_controls.html`."""
    require(request, OPERATE)
    if (action := request.POST.get("action", "")) in OPERATIONS:
        perform(request, runs, action)


def confirm(request: HttpRequest, runs: QuerySet[Run], action: str) -> HttpResponse | None:
    """Ask first, showing the runs' effects. Runs that called none are retried without asking."""
    if "is_confirmed" not in request.POST:
        chosen: list[Run] = list(runs[: MOST_CONFIRMED + 1])
        if len(chosen) > MOST_CONFIRMED:
            messages.warning(request, f"Nothing was done. Choose at most {MOST_CONFIRMED} runs.")
            return None
        past = by_run(run.id for run in chosen)
        if action != "retry" or past:
            masks = run_sync(masks_of((r.thread_id, r.graph_id) for r in chosen if r.id in past))
            rows = [(r, past.get(r.id), masks.get((r.thread_id, r.graph_id))) for r in chosen]
            verb = "Retry" if action == "retry" else "Cancel and roll back"
            title = f"{verb} {len(rows)} run{pluralize(len(rows))}?"
            context: dict[str, Any] = {"action": action, "verb": verb, "chosen": rows}
            context["unconcerned"] = len(rows) - len(past)
            return render_page(request, "confirm_runs", title, **context)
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
