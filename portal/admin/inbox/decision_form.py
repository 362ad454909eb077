"""The form under a pending action."""

import hashlib
from dataclasses import dataclass
from typing import Any

from django import forms

from consistency.approvals.kind import Proposal
from consistency.base.values.jsonform import to_json, to_plain
from consistency.operations.decide import PLAIN_YES
from portal.admin.fields.typed import ABSENT, TypedField, differs, fields_for, filled_in, read_json
from portal.admin.inbox.wording import Wording


@dataclass(frozen=True)
class ArgumentEdit:
    proposal: str
    argument: str
    before: Any
    after: Any


class DecisionForm(forms.Form):
    """Cleans to the arguments of `approve`, `reject` and `respond`."""

    verdict = forms.ChoiceField(choices=[(each, each) for each in ("approve", "reject", "respond")])
    # The revision of the action that the operator saw. Each edit makes a new one.
    revision = forms.IntegerField(required=False)
    # A digest of the changes that the operator has been shown, as the server read them.
    reviewed = forms.CharField(required=False)
    answer = forms.CharField(required=False, strip=False, widget=forms.Textarea({"rows": 3}))
    answer_format = forms.ChoiceField(
        required=False,
        choices=[("text", "Text, exactly as typed"), ("json", "JSON")],
        widget=forms.RadioSelect,
    )
    comment = forms.CharField(
        required=False, max_length=2000, widget=forms.Textarea({"rows": 2, "data-key": "c"})
    )

    def __init__(self, wording: Wording, data: Any = None) -> None:
        self.wording = wording
        schema = wording.unmasked_schema
        self.wants_text = (schema or {}).get("type") == "string"
        usual_format = "text" if self.wants_text or not schema else "json"
        super().__init__(data, initial={"answer_format": usual_format})
        self.changes: list[ArgumentEdit] = []
        self.digest = ""
        self.has_kept_edits = False
        has_schema = wording.takes_answer and schema
        self._answer = self._add("answer", fields_for(ABSENT, schema) if has_schema else [])
        self._arguments: dict[int, dict[str, TypedField]] = {}
        for number, proposal in enumerate(wording.unmasked):
            if proposal.is_editable and not proposal.is_refused:
                fields = fields_for(proposal.args, proposal.schema)
                shown = [each for each in fields if not self._is_secret(each)]
                self._arguments[number] = self._add(f"edit-{number}", shown)
            if proposal.is_refusable and not proposal.is_refused:
                self.fields[f"refuse-{number}"] = forms.BooleanField(required=False)

    def keep(self, typed: dict[str, str]) -> None:
        """Put what the operator typed back into the form, without validating it."""
        self.initial.update({name: typed[name] for name in self.fields if name in typed})
        self.has_kept_edits = any(
            field.has_changed(field.initial, typed[name].replace("\r\n", "\n"))
            for name, field in self.fields.items()
            if name in typed and name.startswith(("edit-", "refuse-"))
        )

    def _is_secret(self, field: TypedField) -> bool:
        """An input would reveal a secret, so a secret argument gets none and keeps its value."""
        mask = self.wording.mask
        holds_one = field.value is not ABSENT and mask.touches(field.value)
        return holds_one or not mask.names.isdisjoint(field.path)

    def _add(self, prefix: str, fields: list[TypedField]) -> dict[str, TypedField]:
        named = {f"{prefix}-{number}": field for number, field in enumerate(fields)}
        for field in fields:
            field.conceal(self.wording.mask)
            if not field.path and prefix != "answer":
                field.label = "value"
        self.fields.update(named)
        return named

    @property
    def answer_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self._answer]

    @property
    def editors(self) -> list[tuple[Proposal, list[forms.BoundField], forms.BoundField | None]]:
        """Each proposal that can be changed, its fields, and its box for refusing it."""
        found = [
            (
                proposal,
                [self[name] for name in self._arguments.get(number, ())],
                self[f"refuse-{number}"] if f"refuse-{number}" in self.fields else None,
            )
            for number, proposal in enumerate(self.wording.proposals)
        ]
        return [each for each in found if each[1] or each[2]]

    @property
    def needs_review(self) -> bool:
        return bool(self.changes) and self.cleaned_data["reviewed"] != self.digest

    def clean(self) -> dict[str, Any]:
        fields = self.cleaned_data
        if fields.get("verdict") in ("reject", "respond"):
            # What was typed for an approval must not stand in the way of a rejection.
            for name in self.errors.keys() - {"comment"}:
                del self.errors[name]
        if fields.get("verdict") == "respond" and not (fields.get("comment") or self.errors):
            raise forms.ValidationError("Type the reply first.")
        if fields.get("verdict") != "approve" or self.errors:
            return fields
        proposals = self.wording.proposals
        refused = [number for number in range(len(proposals)) if fields.get(f"refuse-{number}")]
        if refused and len(refused) == sum(not each.is_refused for each in proposals):
            raise forms.ValidationError("That leaves nothing to approve. Press Reject instead.")
        edits = {
            number: edit
            for number in self._arguments
            if number not in refused and (edit := self._edit_of(number))
        }
        self.changes += [
            ArgumentEdit(proposals[n].name, "", "runs", "does not run") for n in refused
        ]
        self.digest = hashlib.sha256(to_json([list(edits.items()), refused])).hexdigest()
        return fields | {"answer": self._given_answer(), "edits": edits, "refused": refused}

    def _changed(self, fields: dict[str, TypedField]) -> list[tuple[TypedField, Any]]:
        entries = [(field, self.cleaned_data[name]) for name, field in fields.items()]
        return [(field, entry) for field, entry in entries if differs(field.value, entry)]

    def _edit_of(self, number: int) -> dict[str, Any]:
        proposal, changed = self.wording.unmasked[number], self._changed(self._arguments[number])
        mask = self.wording.mask
        for field, entry in changed:
            before = None if field.value is ABSENT else field.value
            names = mask.text(proposal.name), mask.text(".".join(field.path))
            self.changes.append(ArgumentEdit(*names, before, mask.hide(entry)))
        args = filled_in(to_plain(proposal.args), [(field.path, entry) for field, entry in changed])
        if any(not field.path for field, _ in changed):
            return {"value": args}
        return {field.path[0]: args[field.path[0]] for field, _ in changed}

    def _given_answer(self) -> Any:
        typed, filled = self.cleaned_data["answer"], self._changed(self._answer)
        if typed.strip():
            if not self.wording.takes_answer:
                raise forms.ValidationError("This action takes no typed answer.")
            if filled:
                raise forms.ValidationError("Fill in the fields or type the answer, not both.")
            return self._read(typed, self.cleaned_data["answer_format"])
        is_object = any(field.path for field in self._answer.values())
        if filled or (is_object and not self.wording.asked):
            return filled_in({}, [(field.path, entry) for field, entry in filled])
        return PLAIN_YES

    def _read(self, typed: str, answer_format: str | None) -> Any:
        if answer_format == "json":
            return read_json(typed)
        if answer_format != "text":
            raise forms.ValidationError("Choose whether the answer is text or JSON.")
        # To a node that asks `if interrupt(...)`, the text "false" is a yes.
        word = typed.strip().lower()
        if word in ("true", "false", "null") and not self.wants_text:
            raise forms.ValidationError(
                f'Choose JSON, and type {word} for the value or "{word}" for the word.'
            )
        return typed.replace("\r\n", "\n")  # Browsers send each line break as two characters.
