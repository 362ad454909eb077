"""The audit log: its list, one entry, and the export."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from asgiref.sync import sync_to_async
from django import forms
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone

from consistency.base.connections.loops import run_sync
from consistency.base.values.jsonform import to_json
from consistency.base.values.jsoninput import from_json
from consistency.models import Thread
from consistency.records.audit.chain import LINKS
from consistency.records.audit.export import FORMATS, Selection, ThreadName, export, row_of
from portal.admin.pages import page_of, render_list, render_page
from portal.masking import graphs_with_secrets, mask_of, secret_names

EVENTS = {
    "action": "Actions",
    "action.approved": "Actions approved",
    "action.rejected": "Actions rejected",
    "action.expired": "Actions expired",
    "effect": "Effects",
    "run": "Runs",
    "lock": "Takeovers",
    "thread": "Threads",
    "state": "Corrections and migrations of state",
    "graph": "Graphs",
    "rule": "Rules",
    "client": "Clients",
    "key": "API keys",
    "user": "Users",
    "group": "Groups",
    "destination": "Destinations",
    "notice": "Notices",
    "audit": "Exports",
}


class AuditForm(forms.Form):
    q = forms.CharField(required=False, max_length=300)
    event = forms.CharField(required=False, max_length=100)
    since = forms.DateField(required=False, input_formats=["%Y-%m-%d"])
    until = forms.DateField(required=False, input_formats=["%Y-%m-%d"])
    before = forms.IntegerField(required=False, min_value=1)

    def clean(self) -> None:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and until < since:
            self.add_error("until", "The last day is before the first.")

    @property
    def selection(self) -> Selection:
        return Selection(*(self.cleaned_data[name] for name in ("q", "event", "since", "until")))


def audit_log(request: HttpRequest) -> Any:
    form, page = AuditForm(request.GET), None
    if form.is_valid():
        # An export needs a POST, because the export is itself recorded in the log.
        if (format := request.POST.get("export", "")) in FORMATS:
            by = request.user.get_username()
            return _download(export(form.selection, format, by, _with_secrets), format)
        links = form.selection.links().select_related(None).select_related("entry")
        if before := form.cleaned_data["before"]:
            links = links.filter(position__lt=before)
        page = page_of(request, links.order_by("-position"), before=lambda link: link.position)
    return render_list(request, "audit", "Audit log", form, options=EVENTS.items(), page=page)


def audit_entry(request: HttpRequest, position: int) -> HttpResponse:
    link = get_object_or_404(LINKS, position=position)
    row = row_of(link)
    try:
        detail = row["detail"] and from_json(row["detail"].encode())
    except ValueError:
        detail = {"text": row["detail"]}  # The JSON is nested too deeply for `from_json`.
    if link.entry.thread_id and graphs_with_secrets():
        mask = run_sync(mask_of(*_thread_named(link.entry.client, link.entry.thread_id)))
        if mask.touches(detail):
            detail = mask.hide(detail)
            row["detail"] = to_json(detail).decode()
    # An action's proposals are shown as tables, as the operator saw them.
    sections = {
        heading: detail.pop(key)
        for key, heading in (("saw", "As shown"), ("after", "As edited"))
        if detail and isinstance(detail.get(key), list)
    }
    # A changed record is shown as its new values, each beside the old one.
    is_change = detail and all(isinstance(detail.get(key), dict) for key in ("before", "after"))
    change = {key: detail.pop(key) for key in ("before", "after") if is_change}
    context = {"row": row, "detail": detail, "sections": sections, "change": change}
    return render_page(
        request, "audit_entry", f"Audit entry {position}", entry=link.entry, **context
    )


def _thread_named(client: str, thread_id: str) -> tuple[int, str]:
    """The thread's primary key and graph id, or blanks if the thread has been erased."""
    named = Thread.objects.filter(client__name=client, thread_id=thread_id)
    return named.values_list("id", "graph_id").first() or (0, "")


def _with_secrets(threads: set[ThreadName]) -> set[ThreadName]:
    """A masked detail would not match its digest, so an export leaves such details out."""
    if not graphs_with_secrets():
        return set()
    found = Thread.objects.filter(
        client__name__in={client for client, _ in threads},
        thread_id__in=[thread_id for _, thread_id in threads],
    ).values_list("client__name", "thread_id", "graph_id")
    graphs = {(client, thread_id): graph_id for client, thread_id, graph_id in found}
    return {each for each in threads if each[1] and secret_names(graphs.get(each, ""))}


def _download(pieces: Iterator[str], format: str) -> StreamingHttpResponse:
    # Under ASGI, Django would read a plain iterator into memory before sending any of it.
    async def content() -> AsyncIterator[bytes]:
        while piece := await sync_to_async(lambda: next(pieces, ""))():
            yield piece.encode()

    name = f"audit-log-{timezone.localdate()}.{format}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingHttpResponse(content(), content_type=FORMATS[format], headers=headers)
