"""The page on which an admin corrects the stored values of a quarantined thread."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Refused
from consistency.base.values.jsonform import showable, to_json, to_plain
from consistency.base.values.jsoninput import from_json
from consistency.models import Quarantine
from consistency.versions.correctable import CorrectableValue
from consistency.versions.correcting import HAS_CHANGED, Examined, correct, examine
from consistency.versions.operations import MISSING
from consistency.versions.types import type_name
from portal.admin.fields.reason import ReasonForm
from portal.admin.pages import render_page, status_of
from portal.admin.showing import as_json
from portal.admin.versions.retyping import as_declared, retyped, unmasked
from portal.deployment import find_deployment
from portal.masking import Mask, mask_of
from portal.text import visible

MOST_ROWS = 12
# A longer value gets its input only when asked for, so that the form can always be sent.
LONGEST_TEXT = 50_000


class ValueField(forms.Field):
    """Cleans to the stored object itself, unless the admin has changed its JSON."""

    def __init__(self, held: CorrectableValue, mask: Mask) -> None:
        self.held, self.text = held, ""
        if held.value is not MISSING:
            self.shown = to_plain(mask.field(held.name, showable(held.value)))
            self.text = as_json(self.shown)
        rows = min(self.text.count("\n") + 1, MOST_ROWS)
        super().__init__(
            required=False,
            initial=self.text,
            label=visible(held.name),
            help_text=type_name(held.declared_type) if held.declared_type else "",
            widget=forms.Textarea({"rows": rows, "spellcheck": "false"}),
        )

    def bound_data(self, data: Any, initial: Any) -> Any:
        return initial if data is None else data

    def clean(self, text: str | None) -> Any:
        held = self.held
        if text is None or text.replace("\r\n", "\n").strip() == self.text:
            return held.value
        if not text.strip():
            if held.is_field:
                return MISSING
            raise forms.ValidationError(f"{held.name} cannot be empty.")
        try:
            return self._stored_form(from_json(text.encode()))
        except ValueError as error:
            raise forms.ValidationError(f"{held.name}: {error}") from None

    def _stored_form(self, typed: Any) -> Any:
        held = self.held
        if held.value is MISSING:
            value = unmasked(typed)
        elif to_json(typed) == to_json(self.shown):
            return held.value
        else:
            value = retyped(held.value, self.shown, typed)
        # Nothing enforces a `TypedDict`, so a list or dict may never have held what it declares.
        is_same_container = type(value) is type(held.value) and type(value) in (list, dict)
        if not held.declared_type or is_same_container:
            return value
        return as_declared(value, held.declared_type, held.stage.route.old_classes)


class CorrectionForm(ReasonForm):
    def __init__(self, seen: Examined, mask: Mask, data: Any = None) -> None:
        super().__init__(data)
        for held in seen.values:
            if held.value is not MISSING:
                mask.learn({held.name: held.value})
        self.values = [ValueField(held, mask) for held in seen.values]
        self.fields |= {f"value-{number}": field for number, field in enumerate(self.values)}

    @property
    def corrections(self) -> dict[int, Any]:
        cleaned = (self.cleaned_data[f"value-{number}"] for number in range(len(self.values)))
        pairs = enumerate(zip(self.values, cleaned, strict=True))
        return {number: new for number, (field, new) in pairs if new is not field.held.value}

    def clean(self) -> None:
        if not self.errors and not self.corrections:
            raise forms.ValidationError("No value differs from the stored one.")

    def rows(self, opened: list[str]) -> list[dict[str, Any]]:
        rows = []
        for number, field in enumerate(self.values):
            name = f"value-{number}"
            is_open = len(field.text) <= LONGEST_TEXT or name in opened
            rows.append({"place": field.held.place, "field": self[name], "is_open": is_open})
        return rows


def correction_page(request: HttpRequest, thread: int) -> HttpResponse:
    row = Quarantine.objects.select_related("thread", "shape").filter(thread=thread).first()
    if row is None:
        messages.info(request, "That thread is not quarantined.")
        return redirect("migrations")
    mask = run_sync(mask_of(thread, row.shape.graph_id))
    try:
        deployment = find_deployment(row.shape.graph_id)
        seen = run_sync(examine(deployment, thread))
    except Refused as refused:
        messages.error(request, mask.text(str(refused)))
        return redirect("quarantined", thread)
    # Inputs are matched to values by number, so a form for an older state would mix them up.
    is_stale = request.method == "POST" and request.POST.get("seen") != seen.fingerprint
    is_sent = request.method == "POST" and not is_stale
    form = CorrectionForm(seen, mask, request.POST if is_sent else None)
    refusals, status = ([HAS_CHANGED], 409) if is_stale else ([], 200)
    if form.is_valid():
        by, reason = request.user.get_username(), form.cleaned_data["reason"]
        try:
            run_sync(correct(deployment, seen, form.corrections, by=by, reason=reason))
        except Refused as refused:
            refusals, status = [str(refused)], status_of(refused)
        else:
            messages.success(request, "The thread was corrected, and is out of quarantine.")
            return redirect("admin:consistency_thread_change", thread)
    elif form.errors:
        refusals, status = [str(each) for errors in form.errors.values() for each in errors], 422
    return render_page(
        request,
        "quarantine_correction",
        "Correct a stored value",
        status=status,
        row=row,
        mask=mask,
        form=form,
        rows=form.rows(request.GET.getlist("open")),
        seen=seen,
        version=seen.stages[0].route.versions[0],
        refusal=" ".join(refusals),
    )
