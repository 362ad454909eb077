"""The form for a destination. Which fields count depends on its channel."""

import re
from email.utils import getaddresses
from ipaddress import ip_network
from typing import Any

from django import forms
from django.contrib.auth.models import Group
from django.core.validators import validate_email
from unfold import widgets

from portal.admin.fields.choices import choices_of
from portal.deployment import deployments
from portal.notices import mail
from portal.notices.addresses import parse_url
from portal.notices.models import Channel, Destination, Event, new_secret

MOST_RECIPIENTS = 50
ABOUT_ACTIONS = ["events", "graph_id", "group", "has_arguments"]
FIELDS_OF: dict[str, list[str]] = {
    Channel.EMAIL: ["recipients", *ABOUT_ACTIONS],
    Channel.SLACK: ["new_url", *ABOUT_ACTIONS],
    Channel.WEBHOOK: ["new_url", *ABOUT_ACTIONS, "replaces_secret"],
    Channel.RUNS: ["client", "allowed_networks", "replaces_secret"],
}
OWN_FIELDS = ["client", "allowed_networks", "recipients", "new_url", *ABOUT_ACTIONS]


class ListField(forms.CharField):
    """Items with commas, semicolons or line breaks between them."""

    widget = widgets.UnfoldAdminTextareaWidget({"rows": 2})

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list) else value

    def has_changed(self, initial: Any, data: Any) -> bool:
        return super().has_changed(self.prepare_value(initial), data)


class DestinationForm(forms.ModelForm[Destination]):
    recipients = ListField(required=False, help_text="Email addresses, with commas between them.")
    # Not the model's field, so that the stored URL never reaches the page.
    new_url = forms.CharField(
        label="URL",
        required=False,
        widget=widgets.UnfoldAdminTextInputWidget({"autocomplete": "off"}),
        help_text="Once it is saved, only its host is shown. Leave it blank to keep it.",
    )
    events = forms.MultipleChoiceField(
        choices=Event.choices,
        required=False,
        widget=widgets.UnfoldAdminCheckboxSelectMultipleWidget,
    )
    graph_id = forms.ChoiceField(
        label="Graph", required=False, widget=widgets.UnfoldAdminSelectWidget
    )
    group = forms.ChoiceField(
        required=False,
        widget=widgets.UnfoldAdminSelectWidget,
        help_text="Only actions that a policy or rule gives to this group.",
    )
    allowed_networks = ListField(
        required=False,
        help_text="Private addresses that this client's webhooks may reach, such as 10.1.2.0/24.",
    )
    replaces_secret = forms.BooleanField(
        label="Replace the signing secret",
        required=False,
        widget=widgets.UnfoldBooleanSwitchWidget,
        help_text="The old one stops being used at once.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        groups = Group.objects.values_list("name", flat=True)
        for name, known in (("graph_id", deployments()), ("group", groups)):
            field: Any = self.fields[name]
            field.choices = choices_of(known, getattr(self.instance, name), blank="Any")

    def clean_recipients(self) -> list[str]:
        typed = re.sub(r"\s*[;\r\n][\s;]*", ",", self.cleaned_data["recipients"]).strip(", ")
        found = [address for _, address in getaddresses([typed])] if typed else []
        if len(found) != typed.count("@"):
            raise forms.ValidationError("Give whole email addresses, with commas between them.")
        if len(found) > MOST_RECIPIENTS:
            raise forms.ValidationError(f"Give at most {MOST_RECIPIENTS}, or use a mailing list.")
        for address in found:
            validate_email(address)
        return list({address.lower(): address for address in found}.values())

    def clean_new_url(self) -> str:
        typed = self.cleaned_data["new_url"]
        try:
            return typed and str(parse_url(typed))
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error

    def clean_allowed_networks(self) -> list[str]:
        typed = re.findall(r"[^\s,;]+", self.cleaned_data["allowed_networks"])
        try:
            return [str(ip_network(each)) for each in typed]
        except ValueError as error:
            raise forms.ValidationError(f"{error}. Give addresses, or networks.") from error

    def clean(self) -> None:
        super().clean()
        given, saved = self.cleaned_data, self.instance
        channel = saved.channel if saved.pk else given.get("channel")
        if channel is None:
            return
        # Ignore the other channels' fields. They are hidden, but may hold text typed earlier.
        for name in {*OWN_FIELDS, "replaces_secret"} - {*FIELDS_OF[channel]}:
            self.errors.pop(name, None)
            given.pop(name, None)
        kept = {"new_url": saved.url, "client": saved.client_id}
        for name in {"recipients", "new_url", "events", "client"} & {*FIELDS_OF[channel]}:
            if not (given.get(name) or kept.get(name) or name in self.errors):
                self.add_error(name, "This field is required.")
        if channel == Channel.EMAIL and given.get("is_active") and not mail.is_set_up():
            self.add_error(None, mail.NOT_SET_UP)
        saved.url = given.get("new_url") or saved.url
        if given.get("replaces_secret"):
            saved.secret = new_secret()
