"""The actions that were approved and not carried out, and the page on which one is dismissed."""

from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.db.models.expressions import RawSQL
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Refused
from consistency.effects.records import EffectKind, Status
from consistency.models import DueEffect, Effect, PendingAction
from consistency.operations.unfinished import dismiss
from consistency.unfinished.due import approved_arguments
from consistency.unfinished.listed import UNFINISHED
from portal.admin.fields.reason import ReasonForm
from portal.admin.pages import keys_in, page_of, render_page, require, status_of
from portal.admin.showing import decoded
from portal.masking import mask_of, masks_of
from portal.text import visible

UNFINISHED_ACTIONS = PendingAction.objects.filter(
    id__in=RawSQL(f"SELECT action_id {UNFINISHED}", [])
)
MOST_LATER_CALLS = 10


def unfinished_list(request: HttpRequest) -> HttpResponse:
    actions = UNFINISHED_ACTIONS.select_related("thread__client", "decision").order_by("id")
    after = max(keys_in([request.GET.get("after", "")]), default=0)
    page = page_of(request, actions.filter(id__gt=after), after=lambda last: last.id)
    masks = run_sync(masks_of((each.thread_id, each.graph_id) for each in page.rows))
    left = _due_effects(page.rows)
    rows = [(each, masks[each.thread_id, each.graph_id], left[each.id]) for each in page.rows]
    return render_page(request, "unfinished", "Unfinished", page=page, rows=rows)


def unfinished_page(request: HttpRequest, action_id: int) -> HttpResponse:
    if request.method == "POST":
        require(request, "consistency.decide_pendingaction")
    actions = PendingAction.objects.select_related("thread__client", "decision")
    action = get_object_or_404(actions.filter(decision__verdict="approved"), id=action_id)
    mask = run_sync(mask_of(action.thread_id, action.graph_id, action.asked_by_id))
    form, status = ReasonForm(), 200
    if request.method == "POST":
        form, status = ReasonForm(request.POST), 422
        try:
            if form.is_valid():
                run_sync(dismiss(action.id, request.user.get_username(), **form.cleaned_data))
                messages.success(request, f"Dismissed: {visible(mask.excerpt(action.name))}.")
                return redirect("unfinished")
        except Refused as refusal:
            form.add_error(None, str(refusal))
            status = status_of(refusal)
    left = _due_effects([action])[action.id]
    mask.learn([decoded(call.arguments) for each in left for call in each["later"]])
    return render_page(
        request,
        "unfinished_action",
        visible(mask.excerpt(action.name)),
        status=status,
        action=action,
        mask=mask,
        left=left,
        may_retry=action.thread.status == "error"
        and any(each["due"].turn == action.thread.turn_fence for each in left),
        form=form,
    )


def _due_effects(actions: list[PendingAction]) -> dict[int, list[dict[str, Any]]]:
    """By action, each effect that is still due, with its last call and the approved arguments."""
    by_id = {action.id: action for action in actions}
    unfinished = RawSQL(f"SELECT id {UNFINISHED}", [])
    dues = list(DueEffect.objects.filter(id__in=unfinished, action__in=by_id).order_by("id"))
    calls = Effect.objects.only("name", "status").in_bulk([due.effect_id for due in dues])
    left: dict[int, list[dict[str, Any]]] = {key: [] for key in by_id}
    for due in dues:
        action = by_id[due.action_id]
        args = approved_arguments(action.question, action.decision.detail, due.proposal)
        call = calls.get(due.effect_id)
        later = list(_done_since(action, call.name if call else due.name)[:MOST_LATER_CALLS])
        left[action.id].append({"due": due, "call": call, "args": args, "later": later})
    return left


def _done_since(action: PendingAction, name: str) -> QuerySet[Effect]:
    """Effects done since the approval. One may be the approved call in, say, other units."""
    done = Effect.objects.filter(
        status=Status.DONE,
        uses__thread=action.thread_id,
        finished_at__gte=action.decision.decided_at,
        **({"name": name} if name else {}),
    )
    for_others = action.due_effects.exclude(effect=None).values("effect")
    return done.exclude(kind=EffectKind.MODEL).exclude(id__in=for_others).distinct().order_by("id")
