"""The page of one effect, on which an unknown outcome is settled."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Refused
from consistency.effects.records import ERASED, EffectEventKind, EffectKind, Status
from consistency.effects.results import is_command
from consistency.models import Effect, Run
from consistency.operations import settle_effect
from portal.admin.effects.wording import history_of
from portal.admin.fields.typed import read_json
from portal.admin.pages import PAGE_SIZE, render_page, require, status_of
from portal.admin.showing import decoded
from portal.masking import Mask, mask_of
from portal.text import visible

LONGEST_HISTORY = 100


class SettleForm(forms.Form):
    verdict = forms.ChoiceField(choices=[(each, each) for each in ("done", "late", "not_done")])
    seen_try = forms.UUIDField(required=False)
    answer = forms.CharField(required=False, widget=forms.Textarea({"rows": 4}))
    comment = forms.CharField(required=False, max_length=2000, widget=forms.Textarea({"rows": 2}))

    def clean(self) -> dict[str, Any]:
        fields = self.cleaned_data
        verdict, typed = fields.get("verdict"), fields.get("answer", "")
        if verdict != "done":
            if typed:
                raise forms.ValidationError('Clear the result, or choose "It happened".')
            return fields | {"answer": settle_effect.LATE if verdict == "late" else None}
        if not typed:
            raise forms.ValidationError("Give the result as JSON, or null if there is none.")
        return fields | {"answer": read_json(typed)}


def effect_page(request: HttpRequest, effect_id: int) -> HttpResponse:
    effects = Effect.objects.select_related("thread", "client", "run")
    effects = effects.defer("run__order", "run__outcome")
    effect = get_object_or_404(effects, id=effect_id)
    form, status = SettleForm(), 200
    if request.method == "POST":
        require(request, "consistency.settle_effect")
        form, status = SettleForm(request.POST), 422
        try:
            if form.is_valid():
                return _settle(request, effect, form.cleaned_data)
        except Refused as refusal:
            form.add_error(None, str(refusal))
            status = status_of(refusal)
            effect = effects.get(id=effect_id)
    events = list(effect.events.order_by("-id")[:LONGEST_HISTORY])[::-1]
    late = [each for each in events if each.is_late and each.what == EffectEventKind.RETURNED]
    is_unknown = effect.status == Status.UNKNOWN
    waiting = _waiting_runs(effect)
    mask, result = _mask_for(effect), decoded(effect.result)
    mask.learn([decoded(effect.arguments), result])
    return render_page(
        request,
        "effect",
        visible(effect.name),
        status=status,
        effect=effect,
        mask=mask,
        result=result,
        is_result_erased=isinstance(result, str) and result == ERASED,
        form=form,
        history=history_of(events),
        tries=effect.events.filter(what=EffectEventKind.SENT).count(),
        late=late[-1] if late else None,
        has_returned=bool(late) or any(each.what == EffectEventKind.UNSTORABLE for each in events),
        waiting=waiting if is_unknown else [],
        will_continue=not all(is_cancelled for _, is_cancelled in waiting),
        is_node=effect.kind == EffectKind.NODE,
        is_command=is_command(effect.result_schema),
        fields=sorted(run_sync(settle_effect.state_fields(effect.id)) or ()) if is_unknown else [],
    )


def _mask_for(effect: Effect) -> Mask:
    if run := effect.run:
        return run_sync(mask_of(run.thread_id, run.graph_id, run.id))
    # The effect's thread was erased, so its graph is unknown. The result survives the erasure
    # if another thread reused it, and that thread's secrets are masked.
    use = effect.uses.first()
    return run_sync(mask_of(use.thread_id if use else 0, ""))


def _waiting_runs(effect: Effect) -> list[tuple[Run, bool]]:
    """The runs that wait for this effect's outcome, each with whether it was cancelled."""
    runs = Run.objects.filter(id__in=effect.uses.filter(is_open=True).values("thread__last_run"))
    runs = runs.select_related("thread").defer("order", "outcome").order_by("id")
    return [(run, settle_effect.is_cancelled(run)) for run in runs[:PAGE_SIZE]]


def _settle(request: HttpRequest, effect: Effect, fields: dict[str, Any]) -> HttpResponse:
    cancelled = [is_cancelled for _, is_cancelled in _waiting_runs(effect)]
    run_sync(
        settle_effect.settle(
            effect.id,
            happened=fields["verdict"] != "not_done",
            by=request.user.get_username(),
            result=fields["answer"],
            comment=fields["comment"],
            seen_try=fields["seen_try"],
        )
    )
    note = " The run was cancelled, so it will not continue." if all(cancelled) else ""
    messages.success(request, f"Settled: {visible(effect.name)}.{note}")
    return redirect("effect", effect.id)
