"""Runs, which can be retried and cancelled but not edited."""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize

from consistency.connections.loops import run_sync
from consistency.models import Run
from consistency.refusals import Conflict, Refused
from consistency.runs.cancel import cancel_run
from consistency.runs.models import RunStatus, Stop
from consistency.runs.retry import retry_run
from consistency.runs.rows import run_by_key
from consistency.values.errors import UnreadableValue
from portal.admin.filters import GraphFilter
from portal.admin.pages import render_page, require
from portal.admin.read_only import ReadOnlyAdmin
from portal.admin.showing import ago, badge, visible

OPERATE = "consistency.change_run"


@admin.register(Run)
class RunAdmin(ReadOnlyAdmin):
    list_display = ["name", "state", "graph", "error", "thread_name", "client", "created"]
    list_select_related = ["thread", "client"]
    list_filter = ["status", GraphFilter, "client"]
    lookups = {"status__exact", "graph", "client__id__exact", "thread__id__exact"}
    search_fields = ["run_id__startswith", "thread__thread_id__startswith"]
    search_help_text = "Run id or thread id"
    actions = ["retry", "cancel"]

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
    def retry(self, request: HttpRequest, runs: QuerySet[Run]) -> None:
        _apply(request, runs, retry_run, "retried")

    @admin.action(description="Cancel the selected runs", permissions=["operate"])
    def cancel(self, request: HttpRequest, runs: QuerySet[Run]) -> None:
        _apply(request, runs, _cancel, "cancelled")

    def detail_page(self, request: HttpRequest, row: Run) -> HttpResponse:
        if request.method == "POST":
            require(request, OPERATE)
            if operation := {"retry": self.retry, "cancel": self.cancel}.get(
                request.POST.get("action", "")
            ):
                operation(request, Run.objects.filter(id=row.id))
            return redirect(request.path)
        has_failed = row.status in (RunStatus.ERROR, RunStatus.TIMEOUT)
        return render_page(
            request,
            "run",
            f"Run {self.name(row)}",
            run=row,
            attempts=row.earlier_attempts.order_by("-number")[:20],
            may_retry=has_failed and not row.is_edit and row.id == row.thread.last_run,
            may_cancel=not (row.finished_at or row.is_edit or row.stop),
            next_run=self.get_queryset(request).filter(thread=row.thread, id__gt=row.id).last(),
        )


async def _cancel(key: int) -> None:
    run = await run_by_key(key)
    if run.is_edit:
        raise Conflict("A state edit cannot be cancelled.")
    if not await cancel_run(run, Stop.INTERRUPT):
        raise Conflict("The run has already finished.")


def _apply(
    request: HttpRequest,
    runs: QuerySet[Run],
    operation: Callable[[int], Coroutine[Any, Any, object]],
    done: str,
) -> None:
    """A run that is refused does not hold up the others."""
    # Newest first, so that no run is started only to be cancelled.
    keys: Iterable[int] = runs.order_by("-id").values_list("id", flat=True)
    results: Counter[str] = Counter()
    for key in keys:
        try:
            run_sync(operation(key))
            results[""] += 1
        except (Refused, UnreadableValue) as refusal:
            results[str(refusal)] += 1
    for cause, count in results.items():
        amount = f"{count} run{pluralize(count)}"
        if cause:
            messages.warning(request, f"{amount} not {done}. {cause}")
        else:
            messages.success(request, f"{amount} {done}.")
