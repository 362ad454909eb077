"""Destinations, and the log of what was sent to them."""

import json
from typing import Any

import httpx
from django.contrib import admin, messages
from django.db.models import OuterRef, QuerySet, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.defaultfilters import pluralize
from django.urls import URLPattern, path
from django.views.decorators.http import require_POST

from consistency.connections.loops import run_sync
from consistency.models import Run
from portal.access.changes import record_change
from portal.admin.clients import KeptAdmin
from portal.admin.destination_form import FIELDS_OF, OWN_FIELDS, DestinationForm
from portal.admin.pages import render_page, require, staff_page
from portal.admin.read_only import ReadOnlyAdmin
from portal.admin.showing import ago, badge, decoded, visible
from portal.masking import mask_of
from portal.notices.models import Channel, Delivery, Destination, Event, Notice
from portal.notices.outbox import add_test_notice, resend

RESEND = "portal.change_notice"
LONGEST_LOG = 50


@admin.register(Destination)
class DestinationAdmin(KeptAdmin):
    form = DestinationForm
    list_display = ["name", "channel", "sends_to", "state"]
    list_select_related = ["client"]
    search_fields = ["name"]
    ordering = ["name"]
    change_form_outer_after_template = "portal/parts/destination_tools.html"

    @property
    def conditional_fields(self) -> dict[str, str]:
        """On the form for a new one, show only the fields of the chosen channel."""
        conditions = {}
        for name in OWN_FIELDS:
            channels = json.dumps([each for each in FIELDS_OF if name in FIELDS_OF[each]])
            conditions[name] = f"typeof channel == 'undefined' || {channels}.includes(channel)"
        return conditions

    def get_fields(self, request: HttpRequest, obj: Destination | None = None) -> list[str]:
        if obj is None:
            return ["name", "channel", *OWN_FIELDS, "is_active"]
        own = FIELDS_OF[obj.channel]
        if not self.has_change_permission(request, obj):
            own = [name for name in own if hasattr(obj, name)]
        return ["name", "sends_to", *own, "is_active"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["sends_to", "client"] if obj else []

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {"events": [Event.OPENED, Event.ESCALATED]}

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # A filter on the URL or the secret would reveal it piece by piece.
        return False

    def sends_to(self, destination: Destination) -> str:
        if destination.channel == Channel.RUNS:
            return "The URL that each run gives"
        return ", ".join(destination.recipients) or httpx.URL(destination.url).host

    @admin.display(description="status")
    def state(self, destination: Destination) -> str:
        return badge("active" if destination.is_active else "paused")

    def get_urls(self) -> list[URLPattern]:
        own = [
            path(
                f"<int:key>/{name}/",
                staff_page(require_POST(view), "portal.change_destination"),
                name=f"destination-{name}",
            )
            for name, view in (("test", _send_test), ("secret", _show_secret))
        ]
        return [*own, *super().get_urls()]


def _send_test(request: HttpRequest, key: int) -> HttpResponse:
    destinations = Destination.objects.filter(is_active=True).exclude(channel=Channel.RUNS)
    add_test_notice(get_object_or_404(destinations, id=key), request.user.get_username())
    messages.success(request, "A test is on its way. Its result will be under Notices.")
    return redirect("admin:portal_destination_change", key)


def _show_secret(request: HttpRequest, key: int) -> HttpResponse:
    destination = get_object_or_404(Destination, id=key)
    record_change(request.user.get_username(), "secret_shown", destination)
    return render_page(request, "signing_secret", "Signing secret", destination=destination)


@admin.register(Notice)
class NoticeAdmin(ReadOnlyAdmin):
    list_display = ["about", "event", "to", "state", "tries", "last_result", "created"]
    list_filter = ["status", "destination"]
    lookups = {"status__exact", "destination__id__exact"}
    search_fields = ["subject__iexact", "recipient__iexact"]
    search_help_text = '"action 12", or a recipient'
    actions = ["send_again"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Notice]:
        latest = Delivery.objects.filter(notice=OuterRef("id")).order_by("-id").values("result")
        notices = Notice.objects.select_related("destination").defer("body").order_by("-id")
        return notices.annotate(result=Subquery(latest[:1]))

    def get_search_results(self, request: HttpRequest, notices: Any, search_term: str) -> Any:
        """As one phrase. Django would look for each word on its own."""
        phrase = " ".join(search_term.replace('"', " ").split())
        return super().get_search_results(request, notices, phrase and f'"{phrase}"')

    def about(self, notice: Notice) -> str:
        return notice.subject

    def to(self, notice: Notice) -> str:
        name = notice.destination.name
        return visible(f"{name}: {notice.recipient}" if notice.recipient else name)

    @admin.display(description="status")
    def state(self, notice: Notice) -> str:
        return badge(notice.status)

    def last_result(self, notice: Any) -> str:
        return notice.result or ""

    def created(self, notice: Notice) -> str:
        return ago(notice.created_at)

    def has_resend_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(RESEND)

    @admin.action(description="Resend the selected notices", permissions=["resend"])
    def send_again(self, request: HttpRequest, notices: QuerySet[Notice]) -> None:
        count = resend(notices, request.user.get_username())
        messages.success(request, f"{count} notice{pluralize(count)} queued again.")

    def detail_page(self, request: HttpRequest, row: Notice) -> HttpResponse:
        if request.method == "POST":
            require(request, RESEND)
            self.send_again(request, Notice.objects.filter(id=row.id))
            return redirect(request.path)
        # The body says as much as the page of its action or thread would.
        source = "consistency.view_thread" if row.run_key else "consistency.view_pendingaction"
        body = decoded(row.body) if request.user.has_perm(source) else None
        body = json.loads(body) if isinstance(body, bytes) else body
        # A run's webhook goes to its own client, so it is stored with its secrets.
        if row.run_key and body:
            run = Run.objects.filter(id=row.run_key).values_list("thread", "graph_id").first()
            body = run_sync(mask_of(*run or (0, ""))).hide(body)
        return render_page(
            request,
            "notice",
            f"Notice {row.id}",
            notice=row,
            to=self.to(row),
            body=body,
            deliveries=row.deliveries.order_by("-id")[:LONGEST_LOG],
        )
