"""Deciding several actions at once."""

from django import forms
from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.views.decorators.http import require_POST

from consistency.base.connections.loops import run_sync
from consistency.base.connections.postgres import DatabaseDown
from consistency.base.errors import Refused
from consistency.base.values.errors import UnreadableValue
from consistency.operations.decide import Operator, approve, claim, reject
from portal.admin.acting import operator_of
from portal.admin.inbox.filter import InboxFilter
from portal.admin.inbox.quarantine import fits_again
from portal.admin.inbox.rows import Row, rows_of
from portal.admin.inbox.wording import approval_in_words
from portal.admin.pages import PAGE_SIZE, render_page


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
            row.result = _apply(verdict, row, operator, revision, comment)
        except (Refused, UnreadableValue) as refusal:
            row.result, row.has_failed = row.wording.mask.text(str(refusal)), True
        except DatabaseDown:
            row.result, row.has_failed = "The database did not answer. Check the action.", True
    return render_page(
        request,
        "bulk_results" if is_done else "bulk",
        f"{verdict.capitalize()} {len(rows)} action{pluralize(len(rows))}",
        view=view,
        form=form,
        verdict=verdict,
        rows=rows,
        failed=sum(row.has_failed for row in rows),
    )


def _apply(verdict: str, row: Row, operator: Operator, revision: int, comment: str) -> str:
    action = row.action.id
    if verdict == "approve":
        fits = fits_again(row.open)
        approving = approve(action, operator, revision=revision, comment=comment, fits_again=fits)
        return f"{approval_in_words(run_sync(approving))}."
    if verdict == "reject":
        run_sync(reject(action, operator, revision=revision, comment=comment))
        return "Rejected."
    run_sync(claim(action, operator))
    return "Claimed."


def _chosen(request: HttpRequest) -> dict[int, int]:
    """Maps each selected action's id to the revision that the operator saw."""
    pairs = [each.partition(".") for each in request.POST.getlist("chosen")]
    if len(pairs) > PAGE_SIZE:
        raise BadRequest(f"At most {PAGE_SIZE} actions can be decided at once.")
    try:
        return {int(action[:18]): int(revision) for action, _, revision in pairs}
    except ValueError as error:
        raise BadRequest("The selection cannot be read.") from error
