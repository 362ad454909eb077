"""The list of actions."""

from django.http import HttpRequest, HttpResponse

from consistency.approvals.models import PendingAction
from portal.admin.acting import operator_of
from portal.admin.inbox.filter import InboxFilter
from portal.admin.inbox.rows import rows_of
from portal.admin.pages import PAGE_SIZE, keys_in, page_of, render_page


def inbox(request: HttpRequest) -> HttpResponse:
    view = InboxFilter(request.GET, operator_of(request))
    keys = keys_in(request.GET.getlist("after"))
    after = PendingAction.objects.filter(id__in=keys).only("expires_at").first()
    page = page_of(request, view.ids(PAGE_SIZE + 1, after), after=lambda key: key)
    return render_page(request, "inbox", "Inbox", view=view, page=page, rows=rows_of(page.rows))
