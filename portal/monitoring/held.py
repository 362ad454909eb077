"""What a restored database will do once confirmed. The admin and `interlock restore` show it."""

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
    return [_runs(), _approved(), _effects(), _actions(), _crons(), _notices()]


def _first(rows: QuerySet[Any], *fields: str) -> list[Any]:
    return list(rows.order_by("id").values_list("id", *fields, named=True)[:MOST_SHOWN])


def _line(text: str, page: str, key: int) -> Line:
    return Line(shortened(visible(text), 300), reverse(page, args=[key]))


def _runs() -> Section:
    runs, lines = Run.objects.filter(id__in=RawSQL(HELD_RUNS, [])), []
    for run in _first(runs, "graph_id", "run_id", "thread__thread_id"):
        text = f"{run.graph_id}: run {run.run_id} of thread {run.thread__thread_id}"
        lines.append(_line(text, "admin:consistency_run_change", run.id))
    advice = "Each run may call effects. Cancel the runs that the original database has finished."
    return Section("runs", "Runs that will go on", advice, runs.count(), lines)


def _approved() -> Section:
    dues, lines = DueEffect.objects.filter(closed_at=None, listed_at=None), []
    shown = list(dues.select_related("action__decision").order_by("id")[:MOST_SHOWN])
    masks = run_sync(masks_of((due.thread_id, due.action.graph_id) for due in shown))
    for due in shown:
        action, mask = due.action, masks[due.thread_id, due.action.graph_id]
        args = approved_arguments(action.question, action.decision.detail, due.proposal)
        name = mask.excerpt(due.name or action.name)
        lines.append(_line(f"{name} {to_json(mask.hide(args)).decode()}", "action", action.id))
    advice = "Check in the provider's own records whether each effect has already happened."
    return Section("approved", "Approved effects that are still due", advice, dues.count(), lines)


def _effects() -> Section:
    effects, lines = Effect.objects.filter(status="started"), []
    for each in _first(effects, "name", "provider_key", "sent_at"):
        text = f"{each.name}, sent {exact_time(each.sent_at)} under the key {each.provider_key}"
        lines.append(_line(text, "effect", each.id))
    advice = "Depending on on_unknown, each is sent again under its key or waits for an operator."
    return Section("effects", "Effects that were in flight", advice, effects.count(), lines)


def _actions() -> Section:
    actions, lines = PendingAction.objects.filter(closed_at=None), []
    shown = _first(actions, "name", "thread_id", "graph_id", "thread__thread_id")
    masks = run_sync(masks_of((each.thread_id, each.graph_id) for each in shown))
    for each in shown:
        name = masks[each.thread_id, each.graph_id].excerpt(each.name)
        lines.append(_line(f"{name} in thread {each.thread__thread_id}", "action", each.id))
    advice = "Reject the actions that were decided after the backup was made."
    return Section("actions", "Actions that wait for a decision", advice, actions.count(), lines)


def _crons() -> Section:
    crons, lines = Cron.objects.filter(next_run_date__isnull=False, is_paused=False), []
    for cron in _first(crons, "schedule", "client__name", "next_run_date"):
        text = f"{cron.schedule} of {cron.client__name}, next at {exact_time(cron.next_run_date)}"
        lines.append(_line(text, "admin:portal_cron_change", cron.id))
    advice = "An overdue cron fires once, immediately. Pause the crons that must not fire."
    return Section("crons", "Crons that will fire", advice, crons.count(), lines)


def _notices() -> Section:
    notices = Notice.objects.filter(status="pending", destination__is_active=True)
    counts = notices.values_list("destination", "destination__name").annotate(Count("id"))
    lines = [
        _line(f"{count:,} to {name}", "admin:portal_destination_change", key)
        for key, name, count in counts.order_by("destination")[:MOST_SHOWN]
    ]
    advice = "To keep a destination's notices from being sent, switch the destination off."
    return Section("notices", "Notices that will be sent", advice, notices.count(), lines)
