"""Threads that did not fit the code: why, what they hold, and trying them again."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Refused
from consistency.models import Quarantine
from consistency.records.graph_schemas import load_schema
from consistency.schemas.errors import StateMismatch
from consistency.versions.backfill import retry_thread
from consistency.versions.diff import differences
from consistency.versions.operations import MISSING
from consistency.versions.rehearsal import sample_of
from consistency.versions.stored import load_threads
from consistency.versions.sweep import try_thread
from portal.admin.pages import page_of, render_list, render_page, require
from portal.admin.versions.backfills import MIGRATE
from portal.deployment import Deployment, deployments, find_deployment
from portal.masking import Mask, mask_of, masks_of

ROWS = Quarantine.objects.select_related("thread", "shape").only(
    "error", "message", "at", "thread__thread_id", "shape__graph_id", "shape__version"
)


class ListForm(forms.Form):
    # List only the threads with the same cause as this thread.
    like = forms.IntegerField(required=False)
    after = forms.IntegerField(required=False)


def quarantine_list(request: HttpRequest) -> HttpResponse:
    form = ListForm(request.GET)
    chosen = ROWS if form.is_valid() else ROWS.none()
    if like := form.cleaned_data.get("like"):
        first = ROWS.filter(thread=like)
        if graph_id := first.values_list("shape__graph_id", flat=True).first():
            # Compare stored values in SQL: they may be encrypted under an older key.
            chosen = chosen.filter(message__in=first.values("message"), shape__graph_id=graph_id)
    chosen = chosen.filter(thread__gt=form.cleaned_data.get("after") or 0)
    page = page_of(request, chosen.order_by("thread"), after=lambda last: last.thread_id)
    masks = run_sync(masks_of((row.thread_id, row.shape.graph_id) for row in page.rows))
    for row in page.rows:
        row.message = masks[row.thread_id, row.shape.graph_id].text(row.message)
    return render_list(request, "quarantine", "Quarantined threads", form, page=page)


def quarantined_thread(request: HttpRequest, thread: int) -> HttpResponse:
    if request.method == "POST":
        require(request, MIGRATE)
    row = Quarantine.objects.select_related("thread", "shape").filter(thread=thread).first()
    if row is None:
        messages.info(request, "That thread is not quarantined.")
        return redirect("migrations")
    if request.method == "POST":
        return _retry(request, row)
    deployment = deployments().get(row.shape.graph_id)
    mask = run_sync(mask_of(thread, row.shape.graph_id))
    found = run_sync(_examine(deployment, thread, mask)) if deployment else {}
    return render_page(request, "quarantined", "Quarantined thread", row=row, mask=mask, **found)


def _retry(request: HttpRequest, row: Quarantine) -> HttpResponse:
    try:
        deployment = find_deployment(row.shape.graph_id)
        if not run_sync(retry_thread(deployment, row.thread_id, request.user.get_username())):
            messages.success(request, "The thread fits the code, and is out of quarantine.")
            return redirect("migrations")
        messages.error(request, "The thread still does not fit.")
    except Refused as refusal:
        messages.error(request, str(refusal))
    return redirect("quarantined", row.thread_id)


async def _examine(deployment: Deployment, thread: int, mask: Mask) -> dict[str, Any]:
    """Tries the thread on the deployed code, which may differ from the code that refused it."""
    found: dict[str, Any] = {}
    for stored in await load_threads([thread]):
        trial = await try_thread(deployment, stored)
        sample = await sample_of(deployment, trial)
        # A migration may have moved a secret, or derived a new secret from it.
        mask.learn(sample and [sample.before, sample.after])
        found = {"fits_now": not isinstance(trial.result, StateMismatch), "sample": sample}
        found["changes"] = [
            (name, [[] if value is MISSING else [mask.field(name, value)] for value in values])
            for name, *values in (sample.changes() if sample else ())
        ]
        if trial.schema and stored.row.shape_id:
            old = found["stored_schema"] = await load_schema(stored.row.shape_id)
            async with deployment.for_thread(stored.row) as graph:
                found["differences"] = differences(graph, old, trial.schema)
    return found
