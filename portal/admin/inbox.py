"""The approval inbox: the open actions, and the page on which one is decided."""

from typing import cast

from django.contrib import messages
from django.contrib.auth.models import User
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from consistency.approvals.decide import Operator, approve, reject
from consistency.approvals.models import ActionStatus, Decision, PendingAction
from consistency.connections.loops import run_sync
from consistency.refusals import Invalid, Refused
from consistency.values.errors import UnreadableValue
from portal.admin.decision_form import DecisionForm
from portal.admin.pages import render_page, require
from portal.admin.showing import visible
from portal.admin.wording import wording_of

PAGE_SIZE = 50
ACTIONS = PendingAction.objects.select_related("thread__client", "asked_by").defer(
    "asked_by__order", "asked_by__outcome"
)


def inbox(request: HttpRequest) -> HttpResponse:
    waiting = ACTIONS.filter(status=ActionStatus.PENDING).order_by("id")
    page = Paginator(waiting, PAGE_SIZE).get_page(request.GET.get("page"))
    rows = [(action, wording_of(action)) for action in page]
    return render_page(request, "inbox", "Inbox", page=page, rows=rows)


def action_page(request: HttpRequest, action_id: int) -> HttpResponse:
    action = get_object_or_404(ACTIONS, id=action_id)
    wording = wording_of(action)
    form, status = DecisionForm(wording), 200
    if request.method == "POST":
        require(request, "consistency.decide_pendingaction")
        form, status = DecisionForm(wording, request.POST), 422
        try:
            if form.is_valid():
                return _decide(request, action, form)
        except (Refused, UnreadableValue) as refusal:
            form.add_error(None, str(refusal))
            status = 422 if isinstance(refusal, Invalid) else 409
            action = get_object_or_404(ACTIONS, id=action_id)
    return render_page(
        request,
        "action",
        visible(action.name),
        status=status,
        action=action,
        wording=wording,
        form=form,
        decision=Decision.objects.filter(action=action).first(),
    )


def _decide(request: HttpRequest, action: PendingAction, form: DecisionForm) -> HttpResponse:
    fields = form.cleaned_data
    is_approval = fields["verdict"] == "approve"
    operator = operator_of(request)
    if is_approval:
        run_sync(approve(action.id, operator, comment=fields["comment"], answer=fields["answer"]))
    else:
        run_sync(reject(action.id, operator, comment=fields["comment"]))
    messages.success(
        request, f"{'Approved' if is_approval else 'Rejected'}: {visible(action.name)}."
    )
    return redirect("inbox")


def operator_of(request: HttpRequest) -> Operator:
    user = cast(User, request.user)
    return Operator(user.id, user.username, set(user.groups.values_list("name", flat=True)))
