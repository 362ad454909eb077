"""The approval inbox: the list of actions, and deciding several at once."""

from dataclasses import dataclass
from typing import cast

from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from consistency.approvals.decide import Operator, approve, claim, reject
from consistency.approvals.models import PendingAction
from consistency.connections.loops import run_sync
from consistency.connections.postgres import DatabaseDown
from consistency.refusals import Refused
from consistency.values.errors import UnreadableValue
from portal.admin.inbox_filter import InboxFilter
from portal.admin.pages import render_page
from portal.admin.wording import Wording, wording_of
from portal.masking import masks_of

PAGE_SIZE = 50
ACTIONS = (
    PendingAction.objects.select_related("thread__client", "decision")
    .prefetch_related("approvals")
    .defer("thread__metadata", "thread__searchable_values", "thread__searchable_metadata")
)


@dataclass
class Row:
    action: PendingAction
    wording: Wording
    # What a bulk decision came to.
    result: str = ""
    has_failed: bool = False

    @property
    def approvers(self) -> list[str]:
        current = (a for a in self.action.approvals.all() if a.revision == self.action.revision)
        return [each.operator for each in sorted(current, key=lambda each: each.id)]


def rows_of(ids: list[int]) -> list[Row]:
    found = ACTIONS.in_bulk(ids)
    actions = [found[key] for key in ids if key in found]
    masks = run_sync(masks_of((each.thread_id, each.graph_id) for each in actions))
    return [Row(each, wording_of(each, masks[each.thread_id, each.graph_id])) for each in actions]


def inbox(request: HttpRequest) -> HttpResponse:
    view = InboxFilter(request.GET, operator_of(request))
    key = request.GET.get("after", "")
    is_later = key.isdecimal() and len(key) < 19
    after = PendingAction.objects.filter(id=key).only("expires_at").first() if is_later else None
    ids = view.ids(PAGE_SIZE + 1, after)
    return render_page(
        request,
        "inbox",
        "Inbox",
        view=view,
        rows=rows_of(ids[:PAGE_SIZE]),
        is_later=after is not None,
        next_after=ids[PAGE_SIZE - 1] if len(ids) > PAGE_SIZE else None,
    )


class BulkForm(forms.Form):
    verdict = forms.ChoiceField(choices=[(each, each) for each in ("approve", "reject", "claim")])
    comment = forms.CharField(required=False, max_length=2000, widget=forms.Textarea({"rows": 2}))
    is_confirmed = forms.BooleanField(required=False)


@require_POST
def bulk(request: HttpRequest) -> HttpResponse:
    """Shows the chosen actions in full, and then decides each in a transaction of its own."""
    operator, form = operator_of(request), BulkForm(request.POST)
    view, seen = InboxFilter(request.GET, operator), _chosen(request)
    if "verdict" in form.errors:
        raise BadRequest("Choose approve, reject or claim.")
    if not seen:
        messages.warning(request, "Select at least one action.")
        return redirect(reverse("inbox") + view.query)
    rows, verdict = rows_of(list(seen)), form.cleaned_data["verdict"]
    is_done = form.is_valid() and (form.cleaned_data["is_confirmed"] or verdict == "claim")
    for row in rows if is_done else ():
        revision, comment = seen[row.action.id], form.cleaned_data["comment"]
        try:
            row.result = _apply(verdict, row.action.id, operator, revision, comment)
        except (Refused, UnreadableValue) as refusal:
            row.result, row.has_failed = row.wording.mask.text(str(refusal)), True
        except DatabaseDown:
            row.result, row.has_failed = "Postgres did not answer. Open it to see.", True
    return render_page(
        request,
        "bulk_results" if is_done else "bulk",
        f"{verdict.capitalize()} {len(rows)} action{'s' * (len(rows) != 1)}",
        view=view,
        form=form,
        verdict=verdict,
        rows=rows,
        failed=sum(row.has_failed for row in rows),
    )


def approval_in_words(missing: int) -> str:
    return f"Your approval is recorded, and it needs {missing} more" if missing else "Approved"


def operator_of(request: HttpRequest) -> Operator:
    user = cast(User, request.user)
    return Operator(user.id, user.username, set(user.groups.values_list("name", flat=True)))


def _apply(verdict: str, action: int, operator: Operator, revision: int, comment: str) -> str:
    if verdict == "approve":
        missing = run_sync(approve(action, operator, revision=revision, comment=comment))
        return f"{approval_in_words(missing)}."
    if verdict == "reject":
        run_sync(reject(action, operator, comment=comment))
        return "Rejected."
    run_sync(claim(action, operator))
    return "Claimed."


def _chosen(request: HttpRequest) -> dict[int, int]:
    """The revision that the operator saw, by action."""
    pairs = [each.partition(".") for each in request.POST.getlist("chosen")]
    if len(pairs) > PAGE_SIZE:
        raise BadRequest(f"At most {PAGE_SIZE} actions can be decided at once.")
    try:
        return {int(action[:18]): int(revision) for action, _, revision in pairs}
    except ValueError as error:
        raise BadRequest("The selection cannot be read.") from error
