"""The list of effects."""

import contextlib
import uuid

from django import forms
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse

from consistency.effects.records import Status
from consistency.models import Effect, EffectUse
from portal.admin.pages import PAGE_SIZE, page_of, render_list, threads_named

ROWS = Effect.objects.select_related("thread", "client").only(
    "name", "node", "status", "created_at", "thread__thread_id", "client__name"
)


class LedgerForm(forms.Form):
    q = forms.CharField(required=False)
    status = forms.ChoiceField(required=False, choices=[(each, each) for each in Status])
    run = forms.IntegerField(required=False)
    before = forms.IntegerField(required=False)
    is_past_unknown = forms.BooleanField(required=False)


def ledger(request: HttpRequest) -> HttpResponse:
    form = LedgerForm(request.GET)
    rows = _rows(**form.cleaned_data) if form.is_valid() else []
    page = page_of(request, rows, before=lambda last: last.id, is_past_unknown=_is_known)
    statuses = Effect._meta.get_field("status").choices
    return render_list(request, "effects", "Effects", form, options=statuses, page=page)


def effects_of(run: int) -> QuerySet[Effect]:
    """The effects that the run called, and other runs' effects that it matched by key fields."""
    used = EffectUse.objects.filter(run=run).values("effect")
    return ROWS.filter(id__in=used.union(Effect.objects.filter(run=run).values("id")))


def _rows(
    q: str, status: str, run: int | None, before: int | None, is_past_unknown: bool
) -> list[Effect]:
    """Unknown outcomes first, each part newest first. Extra rows show that a next page exists."""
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
    return sorted(found, key=lambda each: (_is_known(each), -each.id))


def _is_known(effect: Effect) -> bool:
    return effect.status != Status.UNKNOWN


def _matches(text: str) -> list[Q]:
    threads = threads_named(text)
    used = EffectUse.objects.filter(thread__in=threads).values_list("effect", flat=True)
    matches = [Q(name=text), Q(id__in=list(used)), Q(thread__in=threads)]
    with contextlib.suppress(ValueError):
        matches.append(Q(provider_key=uuid.UUID(text)))
    return matches
