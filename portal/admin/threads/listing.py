"""Threads, read-only."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from consistency.models import Thread
from portal.admin.columns import GraphFilter, graph, state
from portal.admin.read_only import ReadOnlyAdmin
from portal.admin.showing import ago
from portal.admin.threads.page import thread_page
from portal.text import visible


@admin.register(Thread)
class ThreadAdmin(ReadOnlyAdmin):
    list_display = ["name", state, graph, "client", "updated"]
    list_select_related = ["client"]
    list_filter = ["status", GraphFilter, "client"]
    lookups = {"status__exact", "graph", "client__id__exact"}
    search_fields = ["thread_id__startswith"]
    search_help_text = "Thread id"

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Thread], search_term: str
    ) -> tuple[QuerySet[Thread], bool]:
        """Search for the whole text. Django would split an id that contains a space."""
        return queryset.filter(thread_id__startswith=search_term.strip()), False

    @admin.display(description="thread")
    def name(self, thread: Thread) -> str:
        return visible(thread.thread_id)

    def updated(self, thread: Thread) -> str:
        return ago(thread.updated_at)

    def detail_page(self, request: HttpRequest, row: Thread) -> HttpResponse:
        return thread_page(request, row)
