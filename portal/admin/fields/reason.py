"""The form for an operation that the operator must justify."""

from django import forms


class ReasonForm(forms.Form):
    reason = forms.CharField(
        max_length=2000,
        widget=forms.Textarea({"rows": 2}),
        error_messages={"required": "Give a reason. It goes into the audit log."},
    )
