"""Rules: the policies that an admin sets."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.models import Group
from django.template.defaultfilters import pluralize
from unfold.widgets import UnfoldAdminSelectWidget

from consistency.models import Rule
from portal.admin.audited import AuditedAdmin
from portal.admin.fields.amounts import looks_like_amount, read_amount
from portal.admin.fields.choices import choices_of
from portal.admin.fields.spans import SpanField, in_words
from portal.deployment import deployments

ON_WAITING_ACTIONS = (
    "A change also applies to the actions that are waiting. If you lower, switch off or delete a "
    "rule, each action that already has the approvals that it then needs goes ahead at once."
)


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
            self.fields[name] = forms.ChoiceField(
                label=self.fields[name].label,
                choices=choices_of(options, getattr(self.instance, name), blank=blank),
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
        (None, {"fields": ["name", "is_active"], "description": ON_WAITING_ACTIONS}),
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
        return f"{rule.approvals} approval{pluralize(rule.approvals)}{who}{when}"
