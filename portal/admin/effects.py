"""The effect ledger, and the page on which an unknown outcome is settled."""

import contextlib
import uuid
from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from consistency.connections.loops import run_sync
from consistency.effects import settling
from consistency.effects.records import Happening, Kind, Status
from consistency.effects.results import is_command
from consistency.models import Client, Effect, EffectUse, Run, Thread
from consistency.refusals import Invalid, Refused
from consistency.values.jsonform import from_json
from portal.admin.effects_wording import history_of, status_badge
from portal.admin.pages import render_page, require
from portal.admin.showing import decoded, visible
from portal.masking import Mask, mask_of

PAGE_SIZE = 50
LONGEST_HISTORY = 100
ROWS = Effect.objects.select_related("thread", "client").only(
    "name", "node", "status", "created_at", "thread__thread_id", "client__name"
)


class LedgerForm(forms.Form):
    q = forms.CharField(required=False)
    status = forms.ChoiceField(required=False, choices=[(each, each) for each in Status])
    run = forms.IntegerField(required=False)
    # Pages are cut at a row, since counting or skipping a million rows is slow.
    before = forms.IntegerField(required=False)
    is_past_unknown = forms.BooleanField(required=False)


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
            return fields | {"answer": settling.LATE if verdict == "late" else None}
        if not typed:
            raise forms.ValidationError("Give the result as JSON, or null if there is none.")
        try:
            return fields | {"answer": from_json(typed.encode())}
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error


def ledger(request: HttpRequest) -> HttpResponse:
    form = LedgerForm(request.GET)
    rows = _page(**form.cleaned_data) if form.is_valid() else []
    last = rows[PAGE_SIZE - 1] if len(rows) > PAGE_SIZE else None
    return render_page(
        request,
        "effects",
        "Effects",
        status=200 if form.is_valid() else 400,
        form=form,
        rows=[(effect, status_badge(effect.status)) for effect in rows[:PAGE_SIZE]],
        statuses=Effect._meta.get_field("status").choices,
        last=last,
        is_past_unknown=last and last.status != Status.UNKNOWN,
    )


def effects_of(run: int) -> QuerySet[Effect]:
    """Those that the run made, and those of other runs that it took by their key."""
    used = EffectUse.objects.filter(run=run).values("effect")
    return ROWS.filter(id__in=used.union(Effect.objects.filter(run=run).values("id")))


def _page(
    q: str, status: str, run: int | None, before: int | None, is_past_unknown: bool
) -> list[Effect]:
    """Unknown outcomes and then the rest, each newest first, with one row more than is shown."""
    chosen = effects_of(run) if run else ROWS
    if status:
        chosen = chosen.filter(status=status)
    is_unknown, is_older = Q(status=Status.UNKNOWN), Q(id__lt=before) if before else Q()
    parts = [~is_unknown & is_older] if is_past_unknown else [is_unknown & is_older, ~is_unknown]
    # One query for each index: joined by OR, they would read the whole table.
    found = {
        effect
        for match in (_matches(q) if q else [Q()])
        for part in parts
        for effect in chosen.filter(match, part).order_by("-id")[: PAGE_SIZE + 1]
    }
    return sorted(found, key=lambda each: (each.status != Status.UNKNOWN, -each.id))[
        : PAGE_SIZE + 1
    ]


def _matches(text: str) -> list[Q]:
    # Naming the clients lets Postgres use the index on (client, thread_id).
    clients = list(Client.objects.values_list("id", flat=True))
    threads = Thread.objects.filter(client__in=clients, thread_id=text).values_list("id", flat=True)
    used = EffectUse.objects.filter(thread__in=list(threads)).values_list("effect", flat=True)
    matches = [Q(name=text), Q(id__in=list(used)), Q(thread__in=list(threads))]
    with contextlib.suppress(ValueError):
        matches.append(Q(provider_key=uuid.UUID(text)))
    return matches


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
            status = 422 if isinstance(refusal, Invalid) else 409
            effect = effects.get(id=effect_id)
    events = list(effect.events.order_by("-id")[:LONGEST_HISTORY])[::-1]
    late = [each for each in events if each.is_late and each.what == Happening.RETURNED]
    is_unknown = effect.status == Status.UNKNOWN
    waiting = _waiting_runs(effect)
    run = effect.run  # None once its thread has been erased, with all that it held.
    mask = run_sync(mask_of(run.thread_id, run.graph_id, run.id)) if run else Mask()
    mask.learn([decoded(bytes(effect.arguments)), decoded(effect.result and bytes(effect.result))])
    return render_page(
        request,
        "effect",
        visible(effect.name),
        status=status,
        effect=effect,
        mask=mask,
        badge=status_badge(effect.status),
        form=form,
        history=history_of(events),
        tries=effect.events.filter(what=Happening.SENT).count(),
        late=late[-1] if late else None,
        has_returned=bool(late) or any(each.what == Happening.UNSTORABLE for each in events),
        waiting=waiting if is_unknown else [],
        will_continue=not all(is_cancelled for _, is_cancelled in waiting),
        is_node=effect.kind == Kind.NODE,
        is_command=is_command(effect.result_schema),
        fields=sorted(run_sync(settling.state_fields(effect.id)) or ()) if is_unknown else [],
    )


def _waiting_runs(effect: Effect) -> list[tuple[Run, bool]]:
    """Each with whether it was cancelled."""
    runs = Run.objects.filter(id__in=effect.uses.filter(is_open=True).values("thread__last_run"))
    runs = runs.select_related("thread").defer("order", "outcome").order_by("id")
    return [(run, settling.is_cancelled(run)) for run in runs[:PAGE_SIZE]]


def _settle(request: HttpRequest, effect: Effect, fields: dict[str, Any]) -> HttpResponse:
    cancelled = [is_cancelled for _, is_cancelled in _waiting_runs(effect)]
    run_sync(
        settling.settle(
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
