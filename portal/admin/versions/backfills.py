"""Which versions threads are stored in, their backfills, and the history of migrations."""

from collections import Counter
from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Count, Min
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Invalid, Refused
from consistency.models import Backfill, Quarantine, StateMigration
from consistency.versions import backfill
from consistency.versions.survey import Survey, survey
from portal.admin.pages import page_of, render_list, render_page, require
from portal.deployment import Deployment, deployments, find_deployment
from portal.masking import masks_of

ON_OVERVIEW, MOST_CAUSES = 5, 20
MIGRATE = "consistency.change_backfill"
RECORDS = (
    StateMigration.objects.select_related("thread", "from_shape", "to_shape")
    .only(
        *("backfill_id", "created_at", "undone_at", "thread__thread_id"),
        *("from_shape__version", "to_shape__version", "to_shape__graph_id"),
    )
    .order_by("-id")
)


class HistoryForm(forms.Form):
    backfill = forms.IntegerField(required=False)
    before = forms.IntegerField(required=False)


def migrations_page(request: HttpRequest) -> HttpResponse:
    if request.method == "POST":
        require(request, MIGRATE)
        try:
            messages.success(request, _start_or_pause(request))
        except Refused as refusal:
            messages.error(request, str(refusal))
        return redirect("migrations")
    backfills = Backfill.objects.select_related("shape").defer("shape__description").order_by("-id")
    unfinished = {each.graph_id: each for each in backfills.filter(finished_at=None)}
    return render_page(
        request,
        "migrations",
        "Migrations",
        graphs=[
            _card(deployment, unfinished.get(name)) for name, deployment in deployments().items()
        ],
        causes=_causes(),
        backfills=backfills.exclude(finished_at=None)[:ON_OVERVIEW],
        records=RECORDS[:ON_OVERVIEW],
        default_rate=backfill.DEFAULT_RATE,
    )


def migration_history(request: HttpRequest) -> HttpResponse:
    form = HistoryForm(request.GET)
    records = RECORDS if form.is_valid() else RECORDS.none()
    for name, lookup in {"backfill": "backfill", "before": "id__lt"}.items():
        if value := form.cleaned_data.get(name):
            records = records.filter(**{lookup: value})
    page = page_of(request, records, before=lambda last: last.id)
    return render_list(request, "migration_history", "Migrated threads", form, page=page)


def _causes() -> list[dict[str, Any]]:
    alike = Quarantine.objects.values("shape__graph_id", "error", "message")
    counted = alike.annotate(threads=Count("*"), first=Min("thread"))
    causes: list[Any] = list(counted.order_by("-threads")[:MOST_CAUSES])
    # Any secret that a message quotes is in all of its threads, so one thread's mask is enough.
    masks = run_sync(masks_of((each["first"], each["shape__graph_id"]) for each in causes))
    return [
        each | {"message": masks[each["first"], each["shape__graph_id"]].text(each["message"])}
        for each in causes
    ]


def _start_or_pause(request: HttpRequest) -> str:
    by = request.user.get_username()
    deployment = find_deployment(request.POST.get("graph", ""))
    if "pause" in request.POST:
        was_running = run_sync(backfill.pause_backfill(deployment.name, by))
        return f"The backfill of {deployment.name} is {'paused' if was_running else 'not running'}."
    typed = request.POST.get("rate", "").strip()
    try:
        rate = int(typed.replace(",", "").replace(" ", "")) if typed else None
    except ValueError:
        raise Invalid("The rate is a whole number of threads a second.") from None
    run_sync(backfill.start_backfill(deployment, by, rate))
    return f"The backfill of {deployment.name} is running."


def _card(deployment: Deployment, unfinished: Backfill | None) -> dict[str, Any]:
    card: dict[str, Any] = {"name": deployment.name, "backfill": unfinished}
    if unfinished:
        card["progress"] = [
            _bar("Migrated", unfinished.migrated, "running", unfinished.expected),
            _bar("Fit as they were", unfinished.unchanged, "success", unfinished.expected),
            _bar("Quarantined", unfinished.quarantined, "error", unfinished.expected),
        ]
    try:
        found = run_sync(survey(deployment))
    except Refused as refusal:
        return card | {"problem": str(refusal)}
    return card | {
        "survey": found,
        "bars": _versions(found),
        "has_worker": run_sync(backfill.has_worker(deployment, found.deployed)),
        "is_for_other_code": unfinished and unfinished.shape_id != found.deployed.id,
    }


def _versions(found: Survey) -> list[dict[str, Any]]:
    threads = Counter[int]()
    for each in found.stored:
        threads[each.schema.version] += each.threads
    deployed, total = found.deployed.version, threads.total()
    tones = {-1: "pending", 0: "success", 1: "error"}
    return [
        _bar(f"Version {at}", threads[at], tones[(at > deployed) - (at < deployed)], total)
        for at in sorted({*threads, deployed}, reverse=True)
    ]


def _bar(label: str, value: int, tone: str, total: int) -> dict[str, Any]:
    """A row of `parts/bars.html`. Any value above zero is wide enough to be seen."""
    percent = max(0.5, 100 * value / max(total, value)) if value else 0
    # Formatted here, so that no locale puts a comma in the SVG's width.
    return {"label": label, "value": value, "tone": tone, "percent": f"{percent:.1f}"}
