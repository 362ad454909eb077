"""Rules: the policies that an admin sets."""

import re
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.models import Group
from unfold.widgets import UnfoldAdminSelectWidget, UnfoldAdminTextInputWidget

from consistency.models import Rule
from portal.admin.amounts import looks_like_amount, read_amount
from portal.admin.audited import AuditedAdmin
from portal.deployment import deployments

UNITS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
SPELLINGS = {
    spelling: seconds
    for unit, seconds in UNITS.items()
    for spelling in (unit, f"{unit}s", unit[0], unit[:3], f"{unit[:3]}s")
} | {"hr": 3600, "hrs": 3600}
SPAN_PART = r"([0-9]{1,9})\s*([a-z]+)[\s,]*"


def in_words(span: timedelta) -> str:
    parts, left = [], int(span.total_seconds())
    for unit, seconds in UNITS.items():
        count, left = divmod(left, seconds)
        if count:
            parts.append(f"{count} {unit}{'s' * (count > 1)}")
    return " ".join(parts)


class SpanField(forms.Field):
    """Needs a unit. Django's own field reads "2" as two seconds, and "2:00" as two minutes."""

    widget = UnfoldAdminTextInputWidget

    def prepare_value(self, value: Any) -> Any:
        return in_words(value) if isinstance(value, timedelta) else value

    def to_python(self, value: Any) -> timedelta | None:
        text = (value or "").strip().lower()
        parts = re.findall(SPAN_PART, text)
        if not re.fullmatch(f"({SPAN_PART}){{0,4}}", text) or any(
            unit not in SPELLINGS for _, unit in parts
        ):
            raise forms.ValidationError("Enter a span such as 30 minutes, 4 hours or 2 days.")
        seconds = sum(int(count) * SPELLINGS[unit] for count, unit in parts)
        if seconds > timedelta.max.total_seconds() / 2:
            raise forms.ValidationError("This span is too long.")
        return timedelta(seconds=seconds) if text else None


class RuleForm(forms.ModelForm[Rule]):
    expires_in = SpanField(required=False, help_text="Such as 2 days. It is then rejected.")
    escalate_after = SpanField(required=False, help_text="Such as 4 hours.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        groups = list(Group.objects.values_list("name", flat=True))
        # Picked from lists, since a misspelt graph would govern nothing without saying so.
        self._offer("graph_id", "Every graph", list(deployments()))
        self._offer("group", "Any operator", groups)
        self._offer("escalate_to", "No other group", groups)

    def _offer(self, name: str, blank: str, options: list[str]) -> None:
        if name in self.fields:
            names = sorted({*options, getattr(self.instance, name)} - {""})
            self.fields[name] = forms.ChoiceField(
                label=self.fields[name].label,
                choices=[("", blank), *((each, each) for each in names)],
                required=False,
                widget=UnfoldAdminSelectWidget,
            )

    def clean_value(self) -> str:
        text: str = self.cleaned_data["value"]
        is_new_number = text != self.instance.value and looks_like_amount(text)
        return f"{read_amount(text):f}" if is_new_number else text


@admin.register(Rule)
class RuleAdmin(AuditedAdmin):
    form = RuleForm
    ordering = ["name"]
    list_display = ["name", "applies_to", "needs", "is_active"]
    fieldsets = [
        (None, {"fields": ["name", "is_active"]}),
        ("Applies to", {"fields": ["graph_id", "action", "field", "comparison", "value"]}),
        ("Who decides", {"fields": ["group", "approvals"]}),
        ("Deadlines", {"fields": ["expires_in", "escalate_after", "escalate_to"]}),
    ]

    def applies_to(self, rule: Rule) -> str:
        condition = f", if {rule.field} {rule.comparison} {rule.value}" if rule.field else ""
        return f"{rule.action or 'Every action'} in {rule.graph_id or 'every graph'}{condition}"

    def needs(self, rule: Rule) -> str:
        who = f" from {rule.group}" if rule.group else ""
        when = f" within {in_words(rule.expires_in)}" if rule.expires_in else ""
        return f"{rule.approvals} approval{'s' * (rule.approvals > 1)}{who}{when}"
