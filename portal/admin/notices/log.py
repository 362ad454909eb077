"""The log of notices, which can be resent."""

import json
from typing import Any

from django.contrib import admin, messages
from django.db.models import OuterRef, QuerySet, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize

from consistency.base.connections.loops import run_sync
from consistency.models import Run
from portal.admin.columns import created, state
from portal.admin.pages import render_page, require
from portal.admin.read_only import ReadOnlyAdmin
from portal.admin.showing import decoded
from portal.masking import mask_of
from portal.notices.models import Delivery, Notice
from portal.notices.outbox import resend
from portal.text import visible

RESEND = "portal.change_notice"
LONGEST_LOG = 50


@admin.register(Notice)
class NoticeAdmin(ReadOnlyAdmin):
    list_display = ["about", "event", "to", state, "tries", "last_result", created]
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
        """Search for the whole phrase. Django would look for each word on its own."""
        phrase = " ".join(search_term.replace('"', " ").split())
        return super().get_search_results(request, notices, phrase and f'"{phrase}"')

    def about(self, notice: Notice) -> str:
        return notice.subject

    def to(self, notice: Notice) -> str:
        name = notice.destination.name
        return visible(f"{name}: {notice.recipient}" if notice.recipient else name)

    def last_result(self, notice: Any) -> str:
        return notice.result or ""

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
        # The body reveals as much as the action's or thread's page, so it needs that permission.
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
