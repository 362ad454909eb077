"""Destinations: where notices go."""

import json
from typing import Any

import httpx
from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern
from django.views.decorators.http import require_POST

from portal.access.changes import record_change
from portal.admin.audited import UndeletableAdmin
from portal.admin.notices.destination_form import FIELDS_OF, OWN_FIELDS, DestinationForm
from portal.admin.pages import render_page, route
from portal.admin.showing import badge
from portal.notices.models import Channel, Destination, Event
from portal.notices.outbox import add_test_notice


@admin.register(Destination)
class DestinationAdmin(UndeletableAdmin):
    form = DestinationForm
    list_display = ["name", "channel", "sends_to", "state"]
    list_select_related = ["client"]
    search_fields = ["name"]
    ordering = ["name"]
    change_form_outer_after_template = "portal/parts/destination_tools.html"
    secret_fields = {"url": "URL", "secret": "Signing secret"}

    @property
    def conditional_fields(self) -> dict[str, str]:
        """On the form for a new one, show only the fields of the chosen channel."""
        conditions = {}
        for name in OWN_FIELDS:
            channels = json.dumps([each for each in FIELDS_OF if name in FIELDS_OF[each]])
            conditions[name] = f"typeof channel == 'undefined' || {channels}.includes(channel)"
        return conditions

    def get_fields(self, request: HttpRequest, obj: Destination | None = None) -> list[str]:
        if obj is None:
            return ["name", "channel", *OWN_FIELDS, "is_active"]
        own = FIELDS_OF[obj.channel]
        if not self.has_change_permission(request, obj):
            own = [name for name in own if hasattr(obj, name)]
        return ["name", "sends_to", *own, "is_active"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["sends_to", "client"] if obj else []

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {"events": [Event.OPENED, Event.ESCALATED]}

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # A filter on the URL or the secret would reveal it piece by piece.
        return False

    def sends_to(self, destination: Destination) -> str:
        if destination.channel == Channel.RUNS:
            return "The URL that each run gives"
        return ", ".join(destination.recipients) or httpx.URL(destination.url).host

    @admin.display(description="status")
    def state(self, destination: Destination) -> str:
        return badge("active" if destination.is_active else "paused")

    def get_urls(self) -> list[URLPattern]:
        change = "portal.change_destination"
        return [
            route("<int:key>/test/", require_POST(_send_test), change, name="destination-test"),
            route(
                "<int:key>/secret/", require_POST(_show_secret), change, name="destination-secret"
            ),
            *super().get_urls(),
        ]


def _send_test(request: HttpRequest, key: int) -> HttpResponse:
    destinations = Destination.objects.filter(is_active=True).exclude(channel=Channel.RUNS)
    add_test_notice(get_object_or_404(destinations, id=key), request.user.get_username())
    messages.success(request, "A test is on its way. Its result will be under Notices.")
    return redirect("admin:portal_destination_change", key)


def _show_secret(request: HttpRequest, key: int) -> HttpResponse:
    destination = get_object_or_404(Destination, id=key)
    record_change(request.user.get_username(), "secret_shown", destination)
    return render_page(request, "signing_secret", "Signing secret", destination=destination)
