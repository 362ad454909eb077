"""The page of locks and workers, and the page that takes a thread away from its worker."""

from collections import Counter
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Conflict, Refused
from consistency.base.locks.fence import Fence
from consistency.operations.runs.takeover import effects_in_flight, take_over
from consistency.records.incidents.models import Incident
from consistency.records.threads.models import Thread
from portal.admin.fields.reason import ReasonForm
from portal.admin.monitoring.charts import Chart
from portal.admin.pages import PAGE_SIZE, keys_in, render_page
from portal.monitoring import holders, past
from portal.monitoring.present import SILENT_AFTER


def locks(request: HttpRequest) -> HttpResponse:
    held, has_redis = run_sync(holders.held_locks())
    load = Counter(lock.holder.worker_id for lock in held if lock.holder)
    if wanted := request.GET.get("q", "").replace("\0", "").strip():
        named = Thread.objects.filter(id__in=[lock.thread for lock in held])
        keys = set(named.filter(thread_id__istartswith=wanted).values_list("id", flat=True))
        held = [lock for lock in held if lock.thread in keys]
    run_sync(holders.describe(held[:PAGE_SIZE]))
    period = past.Period.named(request.GET.get("period"))
    return render_page(
        request,
        "locks",
        "Locks",
        wanted=wanted,
        locks=held[:PAGE_SIZE],
        total=len(held),
        has_redis=has_redis,
        workers=[
            (each, load[each.id], *_worker_status(each)) for each in run_sync(holders.workers())
        ],
        period=period,
        charts=run_sync(_charts(period)),
    )


def take_over_page(request: HttpRequest, thread: int, fence: int) -> HttpResponse:
    form = ReasonForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        known = set(keys_in(request.POST.getlist("effect")))
        by, reason = request.user.get_username(), form.cleaned_data["reason"]
        try:
            run_sync(take_over(Fence(thread, fence), by, reason, known))
        except Conflict as refusal:
            messages.warning(request, str(refusal))
            return redirect("locks")
        except Refused as refusal:
            form.add_error(None, str(refusal))
        else:
            messages.success(request, "Taken over. The former holder can write nothing more.")
            return redirect("locks")
    held, has_redis = run_sync(holders.held_locks())
    lock = next((each for each in held if each.thread == thread and each.holder), None)
    if lock is None or lock.holder.fence != fence:
        messages.warning(request, "That worker no longer holds the thread.")
        return redirect("locks")
    run_sync(holders.describe([lock]))
    context = {"lock": lock, "has_redis": has_redis, "effects": run_sync(effects_in_flight(thread))}
    status = 400 if form.errors else 200
    return render_page(request, "take_over", "Take over?", status=status, form=form, **context)


def _worker_status(worker: Any) -> tuple[str, str]:
    """The text and colour of the worker's badge."""
    if worker.silence > SILENT_AFTER:
        return "silent", "error"
    if worker.is_spare:
        return "spare", "running"
    return ("taking runs", "success") if worker.is_consuming else ("taking no runs", "pending")


async def _charts(period: past.Period) -> list[Chart]:
    waiters = (await past.runs_over(period))["waiters"]
    kinds = Incident.TAKEOVER, Incident.RECOVERY, Incident.STALE_WRITE, Incident.LOST_WRITES
    takeovers, recoveries, stale, lost = await past.incidents_over(period, list(kinds))
    audited = reverse("audit", query={"event": "lock"})
    failovers = Chart("Runs set back by a failover", period, lost, tone="error")
    return [
        *([failovers] if any(lost) else []),
        Chart("Runs waiting for a lock", period, waiters, max, "running"),
        Chart("Takeovers by operators", period, takeovers, tone="pending", link=audited),
        Chart("Automatic takeovers", period, recoveries, tone="pending"),
        Chart("Stale writes refused", period, stale, tone="error"),
    ]
