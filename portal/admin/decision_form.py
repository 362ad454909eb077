"""The form under a pending action."""

from typing import Any

from django import forms

from consistency.approvals.decide import PLAIN_YES
from consistency.values.jsonform import from_json
from portal.admin.wording import Wording


class DecisionForm(forms.Form):
    verdict = forms.ChoiceField(choices=[("approve", "Approve"), ("reject", "Reject")])
    # Text areas, because Enter in a one-line field would press Approve.
    answer = forms.CharField(required=False, strip=False, widget=forms.Textarea({"rows": 3}))
    answer_format = forms.ChoiceField(
        required=False,
        choices=[("text", "Text, exactly as typed"), ("json", "JSON")],
        widget=forms.RadioSelect,
    )
    comment = forms.CharField(required=False, max_length=2000, widget=forms.Textarea({"rows": 2}))

    def __init__(self, wording: Wording, data: Any = None) -> None:
        self.takes_answer = wording.takes_answer
        self.wants_text = (wording.schema or {}).get("type") == "string"
        usual_format = "text" if self.wants_text or not wording.schema else "json"
        super().__init__(data, initial={"answer_format": usual_format})

    def clean(self) -> dict[str, Any]:
        fields = self.cleaned_data
        typed = fields.get("answer", "")
        if fields.get("verdict") != "approve" or not typed.strip():
            return fields | {"answer": PLAIN_YES}
        if not self.takes_answer:
            raise forms.ValidationError("This action takes no typed answer.")
        return fields | {"answer": self._read(typed, fields.get("answer_format"))}

    def _read(self, typed: str, answer_format: str | None) -> Any:
        if answer_format == "json":
            try:
                return from_json(typed.encode())
            except ValueError as error:
                raise forms.ValidationError(str(error)) from error
        if answer_format != "text":
            raise forms.ValidationError("Choose whether the answer is text or JSON.")
        # To a node that asks `if interrupt(...)`, the text "false" is a yes.
        word = typed.strip().lower()
        if word in ("true", "false", "null") and not self.wants_text:
            raise forms.ValidationError(
                f'Choose JSON, and type {word} for the value or "{word}" for the word.'
            )
        return typed.replace("\r\n", "\n")  # Browsers send each line break as two characters.
