"""The page on which one action is decided, and which afterwards tells what came of it."""

import contextlib
from typing import Any

from django.contrib import messages
from django.contrib.auth.models import Group
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.html import format_html

from consistency.approvals.models import ActionStatus, PendingAction
from consistency.approvals.needs import Needs
from consistency.base.connections.loops import run_sync
from consistency.base.errors import Refused
from consistency.base.values.errors import UnreadableValue
from consistency.models import Effect, EffectUse, Run
from consistency.operations.decide import approve, claim, reject, respond
from portal.admin.acting import operator_of
from portal.admin.inbox.decision_form import DecisionForm
from portal.admin.inbox.earlier import earlier_of, revision_of, successor_of
from portal.admin.inbox.filter import InboxFilter
from portal.admin.inbox.quarantine import fits_again
from portal.admin.inbox.rows import Row, rows_of
from portal.admin.inbox.wording import approval_in_words, approving_in_words
from portal.admin.pages import render_page, require, status_of
from portal.admin.threads.conversation import conversation_of

MOST_EFFECTS = 20


def action_page(request: HttpRequest, action_id: int) -> HttpResponse:
    view, row = InboxFilter(request.GET, operator_of(request)), _row(action_id)
    form, status, refusal = DecisionForm(row.wording), 200, ""
    if request.method == "POST":
        require(request, "consistency.decide_pendingaction")
        try:
            if "claim" in request.POST:
                is_current = request.POST.get("revision") == str(row.action.revision)
                form.keep(request.POST.dict() if is_current else _without_edits(request))
                is_release = request.POST["claim"] == "release"
                run_sync(claim(action_id, view.operator, is_release=is_release))
                row = _row(action_id)
            else:
                form = DecisionForm(row.wording, request.POST)
                if _is_outdated(form, row.action):
                    # The edits were typed against older values, so drop them. `_decide` then
                    # raises a refusal that says who changed or decided the action first.
                    form = DecisionForm(row.wording, _without_edits(request))
                if form.is_valid() and not form.needs_review:
                    return _decide(request, view, row, form)
                status = 422 if form.errors else 200
        except (Refused, UnreadableValue) as error:
            status, refusal = status_of(error), str(error)
            row = _row(action_id)
            if _is_outdated(form, row.action):
                form = DecisionForm(row.wording)
                form.initial["comment"] = request.POST.get("comment", "")
    needs = _needs_with_changes(row, form)
    return render_page(
        request,
        "action",
        row.name,
        status=status,
        view=view,
        form=form,
        approving=needs and approving_in_words(row.wording, needs, view.operator),
        is_outsider=needs and not needs.admits(view.operator),
        is_quarantined=row.open and row.open.is_quarantined and not fits_again(row.open),
        earlier=earlier_of(row),
        revised=revision_of(row),
        refusal=row.wording.mask.text(refusal),
        conversation=conversation_of(row.action.thread_id, row.wording.mask, row.action.asked_by)
        if request.user.has_perm("consistency.view_thread")
        else None,
        **_status_context(request, row, row.action.revision),
    )


def action_status(request: HttpRequest, action_id: int, revision: int) -> HttpResponse:
    """The page's live part. It omits the arguments, which must not change while being read."""
    context = _status_context(request, _row(action_id), revision)
    return render_page(request, "parts/action_status", "", **context)


def next_action(request: HttpRequest, action_id: int) -> HttpResponse:
    view = InboxFilter(request.GET, operator_of(request))
    return _redirect_to_next(view, get_object_or_404(PendingAction, id=action_id))


def _row(action_id: int) -> Row:
    for row in rows_of([action_id]):
        return row
    raise Http404


def _needs_with_changes(row: Row, form: DecisionForm) -> Needs | None:
    if row.open and form.changes and not form.errors:
        edits, refused = form.cleaned_data["edits"], form.cleaned_data["refused"]
        with contextlib.suppress(Refused):
            answer = row.open.kind.edited(row.open.current_answer, edits, refused, "")
            return row.open.needs_if_edited(answer)
    return row.needs


def _is_outdated(form: DecisionForm, action: PendingAction) -> bool:
    form.is_valid()
    is_edited = form.is_bound and (form.cleaned_data.get("revision") or 0) != action.revision
    return is_edited or action.status != ActionStatus.PENDING


def _without_edits(request: HttpRequest) -> dict[str, Any]:
    kept = ("verdict", "revision", "comment")
    return {name: request.POST[name] for name in kept if name in request.POST}


def _decide(request: HttpRequest, view: InboxFilter, row: Row, form: DecisionForm) -> HttpResponse:
    action, fields = row.action, form.cleaned_data
    revision, comment = fields["revision"] or 0, fields["comment"]
    if fields["verdict"] == "approve":
        given = {name: fields[name] for name in ("comment", "answer", "edits", "refused")}
        given |= {"revision": revision, "fits_again": fits_again(row.open)}
        done = approval_in_words(run_sync(approve(action.id, view.operator, **given)))
    elif fields["verdict"] == "respond":
        text = comment.replace("\r\n", "\n")
        run_sync(respond(action.id, view.operator, text, revision=revision))
        done = "Replied"
    else:
        run_sync(reject(action.id, view.operator, revision=revision, comment=comment))
        done = "Rejected"
    note = '{}: {}. <a class="il-link" href="{}">See what came of it</a>'
    messages.success(request, format_html(note, done, row.name, request.path))
    if "go_on" in request.POST:
        return _redirect_to_next(view, action)
    return redirect(reverse("inbox") + view.query)


def _redirect_to_next(view: InboxFilter, action: PendingAction) -> HttpResponse:
    following = view.next_for_me(action)
    path = reverse("action", args=[following]) if following else reverse("inbox")
    return redirect(path + view.query)


def _status_context(request: HttpRequest, row: Row, revision_shown: int) -> dict[str, Any]:
    action = row.action
    context = {
        "row": row,
        "action": action,
        "wording": row.wording,
        "mask": row.wording.mask,
        "approvers": row.approvers,
        "revision_shown": revision_shown,
    }
    if action.status == ActionStatus.PENDING:
        return context | {"unknown_groups": _unknown_groups(row.needs)}
    context["successor"] = successor_of(action)
    if action.status != ActionStatus.DECIDED:
        return context
    # The run is read first, so that a finished one is never shown without its effects.
    run = Run.objects.defer("order").get(id=action.decision.run_id)
    used = EffectUse.objects.filter(thread=action.thread_id, run=run).values("effect")
    effects = Effect.objects.filter(id__in=used).order_by("id")[:MOST_EFFECTS]
    may_see = request.user.has_perm("consistency.view_effect")
    asked_next = PendingAction.objects.filter(asked_by=run).only("name")
    return context | {
        "decision": action.decision,
        "run": run,
        "effects": effects if may_see else [],
        "asked_next": asked_next.order_by("id")[:MOST_EFFECTS],
    }


def _unknown_groups(needs: Needs | None) -> list[str]:
    """A graph's own policy can name a group that was never made, or was deleted before it asked."""
    wanted = {group for each in needs.unmet for group in each.groups} if needs else set()
    return sorted(wanted - {*Group.objects.filter(name__in=wanted).values_list("name", flat=True)})
