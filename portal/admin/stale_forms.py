"""Change forms that never overwrite a change that their page did not show.

The page carries the values that it showed. If the row has changed since, nothing is saved. The
form comes back with the row as it now is, what was typed on top of that, and a list of the changes.
"""

import contextlib
from typing import Any

from django import forms
from django.core import signing
from django.db import connection
from django.db.models import Model
from django.http import HttpRequest
from django.utils.crypto import salted_hmac
from django.utils.text import capfirst
from unfold.admin import ModelAdmin

from consistency.base.values import codec

SHOWN = "_shown"
SAVE_BUTTONS = {"_save", "_continue", "_addanother"}
SETS = (forms.MultipleChoiceField, forms.ModelMultipleChoiceField)


class StaleFormAdmin(ModelAdmin):
    """A mixin for the admin of any model that has a change form."""

    change_form_before_template = "portal/parts/stale_form.html"
    # Fields that the form can replace and never shows, with their labels.
    secret_fields: dict[str, str] = {}

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        """A POST locks the row, so that nothing changes between the check and the save."""
        row = super().get_object(request, object_id, from_field)
        if row is None or request.method != "POST" or not connection.in_atomic_block:
            return row
        # A separate query, because the admin's may have GROUP BY, which rules out FOR UPDATE.
        self.model.objects.select_for_update(no_key=True).filter(pk=row.pk).first()
        return super().get_object(request, object_id, from_field)

    def get_form(self, request: HttpRequest, obj: Any = None, *args: Any, **kwargs: Any) -> Any:
        form = super().get_form(request, obj, *args, **kwargs)
        if obj is None:
            return form
        return type(form.__name__, (StaleForm, form), {"secret_fields": self.secret_fields})


class StaleForm(forms.BaseModelForm[Any]):
    secret_fields: dict[str, str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        salt = f"shown {self.instance._meta.label} {self.instance.pk}"
        self._signer = signing.Signer(salt=salt)
        self._stored = {
            name: _by_key(self.get_initial_for_field(field, name))
            for name, field in self.fields.items()
            if not field.disabled
        } | {
            name: salted_hmac(salt, getattr(self.instance, name), algorithm="sha256").hexdigest()
            for name in self.secret_fields
        }
        # These three are for the page.
        self.shown = self._signer.sign_object(self._stored, ExactValues)
        self.unseen_changes: list[str] = []
        self.knows_what_was_shown = False
        # A script that posts without a page has been shown nothing, and means every value.
        if SHOWN in self.data or SAVE_BUTTONS & self.data.keys():
            self._check()

    def _check(self) -> None:
        shown = {}
        # A page from an earlier release has no `_shown` field. All its values then count as typed.
        with contextlib.suppress(signing.BadSignature):
            shown = self._signer.unsign_object(self.data.get(SHOWN, ""), ExactValues)
            self.knows_what_was_shown = True
        merged = {}
        for name, stored in self._stored.items():
            if name in self.secret_fields:
                if shown.get(name, stored) != stored:
                    self.unseen_changes.append(f"{self.secret_fields[name]}: replaced.")
            else:
                merged[name] = self._merge(name, shown)
        if self.unseen_changes:
            # An unbound form is not valid, and shows its initial values.
            self.is_bound, self.initial = False, {**self.initial, **merged}

    def _merge(self, name: str, shown: dict[str, Any]) -> Any:
        """The field's value for the returned form. Also lists a change that saving would undo."""
        field, stored, posted = self.fields[name], self._stored[name], self[name].data
        is_unchanged = name in shown and shown[name] == stored
        if is_unchanged or not field.has_changed(stored, posted):
            return posted
        is_typed = name not in shown or field.has_changed(shown[name], posted)
        if name in shown and isinstance(field, SETS):
            was, now, mine = ({*map(str, each or ())} for each in (shown[name], stored, posted))
            parts = {"added": now - was, "removed": was - now}
            change = "; ".join(f"{_labels(field, of)} {verb}" for verb, of in parts.items() if of)
            merged: Any = sorted((now | (mine - was)) - (was - mine))
        else:
            change, merged = f"now {_in_words(field, stored)}", posted if is_typed else stored
            if is_typed:
                change += ". Saving again replaces that with what you typed"
        if change:
            self.unseen_changes.append(f"{capfirst(self[name].label)}: {change}.")
        return merged


class ExactValues:
    """A serializer for Django's signing. The default, JSON, has no datetime or timedelta."""

    dumps, loads = staticmethod(codec.encode), staticmethod(codec.decode)


def _by_key(value: Any) -> Any:
    if isinstance(value, list):
        return [_by_key(each) for each in value]
    return value.pk if isinstance(value, Model) else value


def _in_words(field: forms.Field, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in field.empty_values:
        return "blank"
    if isinstance(field, forms.ChoiceField):
        return _labels(field, {*map(str, value if isinstance(value, list) else [value])})
    return f"“{field.prepare_value(value)}”"


def _labels(field: Any, values: set[str]) -> str:
    labels = {str(value): str(label) for value, label in field.choices}
    return ", ".join(sorted(labels.get(each, "one that has been deleted") for each in values))
