"""API clients and their keys. Neither can be deleted, since threads and decisions name them."""

import uuid
from datetime import datetime
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.auth.models import User
from django.db import IntegrityError
from django.db.models import Count, Max, Q, QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget, UnfoldAdminTextInputWidget

from consistency.models import Client
from consistency.records.principal import Scope
from portal.access.keys import issue_key, revoke_keys
from portal.access.models import ApiKey, default_scopes
from portal.admin.audited import UndeletableAdmin
from portal.admin.columns import created
from portal.admin.pages import render_page
from portal.admin.showing import ago, badge, time_left


def last_used(row: Any) -> str:
    return ago(row.last_used_at) if row.last_used_at else "never"


@admin.register(Client)
class ClientAdmin(UndeletableAdmin):
    list_display = ["name", "active_keys", last_used, created]
    search_fields = ["name"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Client]:
        unexpired = Q(keys__expires_at=None) | Q(keys__expires_at__gt=Now())
        usable = Q(keys__owner=None) | Q(keys__owner__is_active=True)
        active = Count("keys", filter=Q(keys__revoked_at=None) & unexpired & usable)
        used = Max("keys__last_used_at")
        return Client.objects.annotate(key_count=active, last_used_at=used).order_by("name")

    def active_keys(self, client: Any) -> str:
        keys = reverse("admin:portal_apikey_changelist", query={"client__id__exact": client.id})
        return format_html('<a class="il-link" href="{}">{}</a>', keys, client.key_count)


class KeyForm(forms.ModelForm[ApiKey]):
    scopes = forms.MultipleChoiceField(
        choices=Scope.choices,
        initial=default_scopes,
        widget=UnfoldAdminCheckboxSelectMultipleWidget,
    )
    expires_at = forms.DateTimeField(
        label="Expires",
        required=False,
        widget=UnfoldAdminTextInputWidget,
        help_text=f"Such as 2030-01-31 or 2030-01-31 18:00, in {settings.TIME_ZONE}. "
        "Blank for never.",
    )
    token = forms.UUIDField(required=False, widget=forms.HiddenInput)

    class Meta:
        help_texts = {"name": "What the key is for."}

    def clean_owner(self) -> User | None:
        owner: User | None = self.cleaned_data["owner"]
        if owner and not owner.is_active and "owner" in self.changed_data:
            raise forms.ValidationError(f"{owner} is deactivated, so the key would not work.")
        return owner

    def clean_expires_at(self) -> datetime | None:
        moment: datetime | None = self.cleaned_data["expires_at"]
        if "expires_at" not in self.changed_data:
            return self.instance.expires_at
        if moment and moment <= timezone.now():
            raise forms.ValidationError("That time has passed. To stop a key now, revoke it.")
        return moment


@admin.register(ApiKey)
class KeyAdmin(UndeletableAdmin):
    form = KeyForm
    fields = ["client", "name", "owner", "scopes", "expires_at", "token"]
    list_display = ["__str__", "name", "client", "owner", "allowed", "state", last_used]
    list_select_related = ["client", "owner"]
    list_filter = ["client"]
    search_fields = ["prefix", "name", "client__name"]
    actions = ["revoke"]
    change_form_outer_after_template = "portal/parts/revoke.html"

    @admin.display(description="scopes")
    def allowed(self, key: ApiKey) -> str:
        return ", ".join(key.scopes)

    @admin.display(description="status")
    def state(self, key: ApiKey) -> str:
        if key.status == "active" and key.expires_at:
            return time_left(key.expires_at)
        return badge(key.status, "active" if key.status == "active" else "revoked")

    @admin.action(description="Revoke the selected keys", permissions=["change"])
    def revoke(self, request: HttpRequest, keys: QuerySet[ApiKey]) -> HttpResponse:
        count = revoke_keys(keys, request.user.get_username())
        messages.success(request, f"{count} key{pluralize(count)} revoked.")
        return redirect("admin:portal_apikey_changelist")

    def get_readonly_fields(self, request: HttpRequest, obj: ApiKey | None = None) -> list[str]:
        return ["client"] if obj else []

    def has_change_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return not (obj and obj.revoked_at) and super().has_change_permission(request, obj)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        key = self.get_object(request, object_id) if request.method == "POST" else None
        if key and key.revoked_at and self.has_change_permission(request):
            messages.error(request, "Nothing was saved. This key has been revoked.")
            return redirect(request.path)
        return super().change_view(request, object_id, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: KeyForm, change: bool) -> None:
        if change:
            obj.save()
        else:
            obj.form_token = form.cleaned_data["token"]
            obj.secret = issue_key(obj)

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {**super().get_changeform_initial_data(request), "token": uuid.uuid4()}

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        """A reload posts the form again, but the form's unique token can make only one key."""
        try:
            return super().add_view(request, *args, **kwargs)
        except IntegrityError:
            token = request.POST.get("token")
            key = ApiKey.objects.filter(form_token=token).first() if token else None
            if key is None:
                raise
            return render_page(request, "new_key", "New API key", key=key)

    def response_add(self, request: HttpRequest, obj: Any, *args: Any) -> HttpResponse:
        """Not a redirect, which would have to carry the secret in a URL, cookie or session."""
        return render_page(request, "new_key", "New API key", key=obj, secret=obj.secret)
