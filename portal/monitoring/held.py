"""What a restored database will do once it is confirmed, for the page and the command alike."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Count, QuerySet
from django.db.models.expressions import RawSQL
from django.urls import reverse

from consistency.base.connections.loops import run_sync
from consistency.base.values.jsonform import to_json
from consistency.models import DueEffect, Effect, PendingAction, Run
from consistency.records.installation.restores import IS_HELD
from consistency.unfinished.due import approved_arguments
from portal.masking import masks_of
from portal.notices.models import Notice
from portal.schedules.models import Cron
from portal.text import exact_time, shortened, visible

MOST_SHOWN = 50
HELD_RUNS = f"SELECT id FROM consistency_run WHERE finished_at IS NULL AND {IS_HELD}"


class Line(NamedTuple):
    text: str
    url: str


class Section(NamedTuple):
    key: str
    title: str
    advice: str
    total: int
    lines: list[Line]


def last_activity(held_since: datetime) -> datetime | None:
    """Roughly when the backup was made."""
    earlier = Run.objects.filter(created_at__lt=held_since).order_by("-id")
    return earlier.values_list("created_at", flat=True).first()


def about_to_send() -> list[Section]:
    runs = Run.objects.filter(id__in=RawSQL(HELD_RUNS, []))
    approved = DueEffect.objects.filter(closed_at=None, listed_at=None)
    in_flight = Effect.objects.filter(status="started")
    waiting = PendingAction.objects.filter(closed_at=None)
    crons = Cron.objects.filter(next_run_date__isnull=False, is_paused=False)
    notices = Notice.objects.filter(status="pending", destination__is_active=True)
    return [
        Section(
            "runs",
            "Runs that will go on",
            "Each may call its graph's effects. Cancel those that the original has finished.",
            runs.count(),
            list(_runs(runs)),
        ),
        Section(
            "approved",
            "Approved effects that are still due",
            "Look for each in its provider's own record.",
            approved.count(),
            list(_approved(approved)),
        ),
        Section(
            "effects",
            "Effects that were in flight",
            "Each is sent again under its key, or waits for an operator, as its on_unknown says.",
            in_flight.count(),
            list(_effects(in_flight)),
        ),
        Section(
            "actions",
            "Actions that wait for a decision",
            "Reject those that were decided after the backup was made.",
            waiting.count(),
            list(_actions(waiting)),
        ),
        Section(
            "crons",
            "Crons that will fire",
            "One that is overdue fires once, at once. Pause those that must not.",
            crons.count(),
            list(_crons(crons)),
        ),
        Section(
            "notices",
            "Notices that will be sent",
            "Switch a destination off to go on holding its notices.",
            notices.count(),
            list(_notices(notices)),
        ),
    ]


def _first(rows: QuerySet[Any], *fields: str) -> list[Any]:
    return list(rows.order_by("id").values_list("id", *fields, named=True)[:MOST_SHOWN])


def _line(text: str, page: str, key: int) -> Line:
    return Line(shortened(visible(text), 300), reverse(page, args=[key]))


def _runs(runs: QuerySet[Run]) -> Iterator[Line]:
    for run in _first(runs, "graph_id", "run_id", "thread__thread_id"):
        text = f"{run.graph_id}: run {run.run_id} of thread {run.thread__thread_id}"
        yield _line(text, "admin:consistency_run_change", run.id)


def _approved(dues: QuerySet[DueEffect]) -> Iterator[Line]:
    shown = list(dues.select_related("action__decision").order_by("id")[:MOST_SHOWN])
    masks = run_sync(masks_of((due.thread_id, due.action.graph_id) for due in shown))
    for due in shown:
        action, mask = due.action, masks[due.thread_id, due.action.graph_id]
        args = approved_arguments(action.question, action.decision.detail, due.proposal)
        name = mask.excerpt(due.name or action.name)
        yield _line(f"{name} {to_json(mask.hide(args)).decode()}", "action", action.id)


def _effects(effects: QuerySet[Effect]) -> Iterator[Line]:
    for each in _first(effects, "name", "provider_key", "sent_at"):
        text = f"{each.name}, sent {exact_time(each.sent_at)} under the key {each.provider_key}"
        yield _line(text, "effect", each.id)


def _actions(actions: QuerySet[PendingAction]) -> Iterator[Line]:
    shown = _first(actions, "name", "thread_id", "graph_id", "thread__thread_id")
    masks = run_sync(masks_of((each.thread_id, each.graph_id) for each in shown))
    for each in shown:
        name = masks[each.thread_id, each.graph_id].excerpt(each.name)
        yield _line(f"{name} in thread {each.thread__thread_id}", "action", each.id)


def _crons(crons: QuerySet[Cron]) -> Iterator[Line]:
    for cron in _first(crons, "schedule", "client__name", "next_run_date"):
        text = f"{cron.schedule} of {cron.client__name}, next at {exact_time(cron.next_run_date)}"
        yield _line(text, "admin:portal_cron_change", cron.id)


def _notices(notices: QuerySet[Notice]) -> Iterator[Line]:
    counts = notices.values_list("destination", "destination__name").annotate(Count("id"))
    for key, name, count in counts.order_by("destination")[:MOST_SHOWN]:
        yield _line(f"{count:,} to {name}", "admin:portal_destination_change", key)
