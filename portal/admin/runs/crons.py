"""Crons. Clients make them; an admin can pause or delete one."""

from typing import Any

from django.contrib import admin
from django.db.models import OuterRef, QuerySet, Subquery
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html

from consistency.models import Run
from portal.admin.audited import AuditedAdmin
from portal.admin.showing import ago, badge
from portal.deployment import deployments
from portal.models import AssistantVersion, Cron
from portal.schedules.crons import timing_of
from portal.text import exact_time, shortened, visible


@admin.register(Cron)
class CronAdmin(AuditedAdmin):
    """The payload may hold a client's secrets, so no page shows it."""

    list_display = ["name", "state", "when", "assistant", "client", "next_firing", "last_firing"]
    list_select_related = ["client", "key"]
    list_filter = ["client"]
    list_per_page = 50
    search_fields = ["cron_id__startswith"]
    search_help_text = "Cron id"
    readonly_fields = [
        *("state", "when", "assistant", "client", "key_used", "runs_on"),
        *("next_firing", "ends", "last_firing", "why_skipped"),
    ]
    fields = ["is_paused", *readonly_fields]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Cron]:
        in_use = AssistantVersion.objects.filter(
            assistant=OuterRef("own_assistant"), version=OuterRef("own_assistant__version")
        )
        last_run = Run.objects.filter(run_id=OuterRef("last_run_id"))
        return (
            Cron.objects.defer("payload")
            .annotate(assistant_name=Subquery(in_use.values("name")))
            .annotate(last_run=Subquery(last_run.values("id")))
            .order_by("next_run_date", "-id")
        )

    def get_form(self, *args: Any, **kwargs: Any) -> Any:
        hint = "While it is paused, its firings are skipped. Its client cannot undo a pause."
        return super().get_form(*args, help_texts={"is_paused": hint}, **kwargs)

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # Django would let a URL filter by any column, and so reveal the payload piece by piece.
        return lookup == "client__id__exact"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        # Saving every field would bring back a firing that has happened since the row was read.
        obj.save(update_fields=["is_paused"])

    @admin.display(description="cron")
    def name(self, cron: Cron) -> str:
        return str(cron.cron_id)[:8]

    @admin.display(description="status")
    def state(self, cron: Cron) -> str:
        states = [
            (cron.key.revoked_at, "key revoked", "revoked"),
            (cron.is_paused, "paused", "pending"),
            (not cron.enabled, "disabled", "idle"),
            (not cron.next_run_date, "ended", "idle"),
            (cron.last_error, "skipped last", "error"),
            (True, "active", "active"),
        ]
        return next(badge(word, tone) for applies, word, tone in states if applies)

    def when(self, cron: Cron) -> str:
        return f"{timing_of(cron).in_words()} ({cron.timezone})"

    def assistant(self, cron: Any) -> str:
        graphs = {each.assistant_id: name for name, each in deployments().items()}
        name = cron.assistant_name or graphs.get(cron.assistant_id, "A graph that is not deployed")
        return visible(shortened(name, 60))

    @admin.display(description="key")
    def key_used(self, cron: Cron) -> str:
        return str(cron.key)

    def runs_on(self, cron: Cron) -> str:
        return visible(cron.thread.thread_id) if cron.thread else "A new thread each time"

    def next_firing(self, cron: Cron) -> str:
        return exact_time(cron.next_run_date)

    def ends(self, cron: Cron) -> str:
        return exact_time(cron.end_time) if cron.end_time else "Never"

    def why_skipped(self, cron: Cron) -> str:
        return visible(cron.last_error) or "\N{EN DASH}"

    def last_firing(self, cron: Any) -> str:
        if cron.last_run is None:
            return ago(cron.last_fired_at)
        page = reverse("admin:consistency_run_change", args=[cron.last_run])
        return format_html('<a class="il-link" href="{}">{}</a>', page, ago(cron.last_fired_at))
