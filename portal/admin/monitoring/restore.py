"""The page on which an admin lets a restored database act."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Conflict
from consistency.records.installation import restores
from portal.admin.pages import render_page
from portal.monitoring.held import about_to_send, last_activity


def restore_page(request: HttpRequest) -> HttpResponse:
    since = run_sync(restores.held_since())
    sections = about_to_send() if since else []
    if request.method == "POST":
        totals = {each.key: each.total for each in sections}
        try:
            run_sync(restores.confirm(request.user.get_username(), **totals))
            messages.success(request, "Confirmed. Effects, crons and notices go ahead.")
        except Conflict as refusal:
            messages.info(request, str(refusal))
        return redirect("admin:index")
    ends_at = since and last_activity(since)
    return render_page(request, "restore", "Restore", since=since, ends_at=ends_at, held=sections)
