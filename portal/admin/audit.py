"""The audit log: its list, one entry, and the export."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from asgiref.sync import sync_to_async
from django import forms
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone

from consistency.audit.chain import LINKS
from consistency.audit.export import FORMATS, Selection, export, row_of
from consistency.values.jsonform import from_json
from portal.admin.pages import render_page

PAGE_SIZE = 50
EVENTS = {
    "action": "Actions",
    "action.approved": "Actions approved",
    "action.rejected": "Actions rejected",
    "action.expired": "Actions expired",
    "effect": "Effects",
    "run": "Runs",
    "lock": "Takeovers",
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
    # Pages are cut at a position, since counting or skipping a million rows is slow.
    before = forms.IntegerField(required=False, min_value=1)

    def clean(self) -> None:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and until < since:
            self.add_error("until", "The last day is before the first.")

    @property
    def selection(self) -> Selection:
        return Selection(*(self.cleaned_data[name] for name in ("q", "event", "since", "until")))


def audit_log(request: HttpRequest) -> Any:
    form, rows = AuditForm(request.GET), []
    if form.is_valid():
        # A POST, since it writes to the log.
        if (format := request.POST.get("export", "")) in FORMATS:
            return _download(export(form.selection, format, request.user.get_username()), format)
        links = form.selection.links().select_related(None).select_related("entry")
        if before := form.cleaned_data["before"]:
            links = links.filter(position__lt=before)
        rows = list(links.order_by("-position")[: PAGE_SIZE + 1])
    return render_page(
        request,
        "audit",
        "Audit log",
        status=200 if form.is_valid() else 400,
        form=form,
        events=EVENTS,
        rows=rows[:PAGE_SIZE],
        last=rows[PAGE_SIZE - 1] if len(rows) > PAGE_SIZE else None,
    )


def audit_entry(request: HttpRequest, position: int) -> HttpResponse:
    link = get_object_or_404(LINKS, position=position)
    row = row_of(link)
    try:
        detail = row["detail"] and from_json(row["detail"].encode())
    except ValueError:
        detail = {"text": row["detail"]}  # Nested more deeply than input may be.
    # An action's proposals are shown as tables, as the operator saw them.
    sections = {
        heading: detail.pop(key)
        for key, heading in (("saw", "As shown"), ("after", "As edited"))
        if detail and isinstance(detail.get(key), list)
    }
    context = {"entry": link.entry, "row": row, "detail": detail, "sections": sections}
    return render_page(request, "audit_entry", f"Audit entry {position}", **context)


def _download(pieces: Iterator[str], format: str) -> StreamingHttpResponse:
    # Under ASGI, Django would read a plain iterator into memory before sending any of it.
    async def content() -> AsyncIterator[bytes]:
        while piece := await sync_to_async(lambda: next(pieces, ""))():
            yield piece.encode()

    name = f"audit-log-{timezone.localdate()}.{format}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingHttpResponse(content(), content_type=FORMATS[format], headers=headers)
