"""The page on which one action is decided, and which afterwards tells what came of it."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.html import format_html

from consistency.approvals.decide import approve, claim, reject, respond
from consistency.approvals.models import ActionStatus, PendingAction
from consistency.connections.loops import run_sync
from consistency.models import Effect, EffectUse, Run
from consistency.refusals import Refused
from consistency.values.errors import UnreadableValue
from portal.admin.acting import operator_of
from portal.admin.inbox.decision_form import DecisionForm
from portal.admin.inbox.filter import InboxFilter
from portal.admin.inbox.rows import ACTIONS, Row
from portal.admin.inbox.wording import approval_in_words, wording_of
from portal.admin.pages import render_page, require, status_of
from portal.admin.threads.conversation import conversation_of
from portal.masking import mask_of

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
                if _is_moot(form, row.action):
                    # They were typed against other values. The engine says who got there first.
                    form = DecisionForm(row.wording, _without_edits(request))
                if form.is_valid() and not form.needs_review:
                    return _decide(request, view, row, form)
                status = 422 if form.errors else 200
        except (Refused, UnreadableValue) as error:
            status, refusal = status_of(error), str(error)
            row = _row(action_id)
            if _is_moot(form, row.action):
                form = DecisionForm(row.wording)
                form.initial["comment"] = request.POST.get("comment", "")
    return render_page(
        request,
        "action",
        row.name,
        status=status,
        view=view,
        form=form,
        refusal=row.wording.mask.text(refusal),
        conversation=conversation_of(row.action.thread_id, row.wording.mask, row.action.asked_by)
        if request.user.has_perm("consistency.view_thread")
        else None,
        **_standing(request, row, row.action.revision),
    )


def action_status(request: HttpRequest, action_id: int, revision: int) -> HttpResponse:
    """The live part of the page. The arguments are not in it: they never change under the eye."""
    standing = _standing(request, _row(action_id), revision)
    return render_page(request, "parts/action_status", "", **standing)


def next_action(request: HttpRequest, action_id: int) -> HttpResponse:
    view = InboxFilter(request.GET, operator_of(request))
    return _go_on(view, get_object_or_404(PendingAction, id=action_id))


def _row(action_id: int) -> Row:
    action = get_object_or_404(ACTIONS, id=action_id)
    return Row(action, wording_of(action, run_sync(mask_of(action.thread_id, action.graph_id))))


def _is_moot(form: DecisionForm, action: PendingAction) -> bool:
    form.is_valid()
    is_edited = form.is_bound and (form.cleaned_data.get("revision") or 0) != action.revision
    return is_edited or action.status != ActionStatus.PENDING


def _without_edits(request: HttpRequest) -> dict[str, Any]:
    kept = ("verdict", "revision", "comment")
    return {name: request.POST[name] for name in kept if name in request.POST}


def _decide(request: HttpRequest, view: InboxFilter, row: Row, form: DecisionForm) -> HttpResponse:
    action, fields = row.action, form.cleaned_data
    if fields["verdict"] == "approve":
        given = {name: fields[name] for name in ("comment", "answer", "edits", "refused")}
        revision = fields["revision"] or 0
        missing = run_sync(approve(action.id, view.operator, revision=revision, **given))
        done = approval_in_words(missing)
    elif fields["verdict"] == "respond":
        run_sync(respond(action.id, view.operator, fields["comment"].replace("\r\n", "\n")))
        done = "Replied"
    else:
        run_sync(reject(action.id, view.operator, comment=fields["comment"]))
        done = "Rejected"
    note = '{}: {}. <a class="il-link" href="{}">See what came of it</a>'
    messages.success(request, format_html(note, done, row.name, request.path))
    if "go_on" in request.POST:
        return _go_on(view, action)
    return redirect(reverse("inbox") + view.query)


def _go_on(view: InboxFilter, action: PendingAction) -> HttpResponse:
    following = view.next_for_me(action)
    path = reverse("action", args=[following]) if following else reverse("inbox")
    return redirect(path + view.query)


def _standing(request: HttpRequest, row: Row, revision_shown: int) -> dict[str, Any]:
    action = row.action
    standing = {
        "action": action,
        "wording": row.wording,
        "mask": row.wording.mask,
        "approvers": row.approvers,
        "revision_shown": revision_shown,
    }
    if action.status != ActionStatus.DECIDED:
        return standing
    # The run is read first, so that a finished one is never shown without its effects.
    run = Run.objects.defer("order").get(id=action.decision.run_id)
    used = EffectUse.objects.filter(thread=action.thread_id, run=run).values("effect")
    effects = Effect.objects.filter(id__in=used).order_by("id")[:MOST_EFFECTS]
    may_see = request.user.has_perm("consistency.view_effect")
    asked_next = PendingAction.objects.filter(asked_by=run).only("name")
    return standing | {
        "decision": action.decision,
        "run": run,
        "effects": effects if may_see else [],
        "asked_next": asked_next.order_by("id")[:MOST_EFFECTS],
    }
