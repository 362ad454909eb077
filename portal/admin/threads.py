"""Threads, read-only."""

from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from consistency.models import PendingAction, Run, Thread
from portal.admin.filters import GraphFilter
from portal.admin.pages import render_page
from portal.admin.read_only import ReadOnlyAdmin
from portal.admin.showing import ago, badge, visible

LATEST = 20


@admin.register(Thread)
class ThreadAdmin(ReadOnlyAdmin):
    list_display = ["name", "state", "graph", "client", "updated"]
    list_select_related = ["client"]
    list_filter = ["status", GraphFilter, "client"]
    lookups = {"status__exact", "graph", "client__id__exact"}
    search_fields = ["thread_id__startswith"]
    search_help_text = "Thread id"

    @admin.display(description="thread")
    def name(self, thread: Thread) -> str:
        return visible(thread.thread_id)

    @admin.display(description="status")
    def state(self, thread: Thread) -> str:
        return badge(thread.status)

    def graph(self, thread: Thread) -> str:
        return thread.graph_id

    def updated(self, thread: Thread) -> str:
        return ago(thread.updated_at)

    def detail_page(self, request: HttpRequest, row: Thread) -> HttpResponse:
        runs = Run.objects.filter(thread=row).defer("order", "outcome")
        actions = PendingAction.objects.filter(thread=row).select_related("decision")
        return render_page(
            request,
            "thread",
            f"Thread {visible(row.thread_id)}",
            thread=row,
            runs=runs.order_by("-id")[:LATEST],
            actions=actions.defer("question").order_by("-id")[:LATEST],
        )
