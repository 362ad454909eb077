"""Django's users and groups, with each change and each new password in the audit log."""

from typing import Any

from django.contrib import admin
from django.contrib.auth import admin as stock
from django.contrib.auth.models import Group, User
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.views.decorators.debug import sensitive_post_parameters
from unfold import forms

from portal.access.changes import record_change
from portal.access.roles import ROLES
from portal.admin.audited import AuditedAdmin

admin.site.unregister([User, Group])


@admin.register(User)
class UserAdmin(stock.UserAdmin[User], AuditedAdmin):
    form = forms.UserChangeForm
    add_form = forms.UserCreationForm
    change_password_form = forms.AdminPasswordChangeForm
    add_fieldsets = [(None, {"fields": ["username", "password1", "password2", "groups"]})]
    readonly_fields = ["last_login", "date_joined"]

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        # Users exist only to log in to the admin, so a new user is staff. Groups give permissions.
        obj.is_staff = obj.is_staff or not change
        super().save_model(request, obj, form, change)

    @transaction.atomic
    def user_change_password(self, request: HttpRequest, id: str, form_url: str = "") -> Any:
        before = getattr(self.get_object(request, id), "password", None)
        response = super().user_change_password(request, id, form_url)
        user: Any = self.get_object(request, id)
        if request.method == "POST" and user.password != before:
            record_change(request.user.get_username(), "password_changed", user)
        return response


@admin.register(Group)
class GroupAdmin(stock.GroupAdmin, AuditedAdmin):
    """The ready-made groups are read-only, since the next `migrate` would undo a change."""

    def has_change_permission(self, request: HttpRequest, obj: Group | None = None) -> bool:
        return not (obj and obj.name in ROLES) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Group | None = None) -> bool:
        return not (obj and obj.name in ROLES) and super().has_delete_permission(request, obj)


@sensitive_post_parameters()
@transaction.atomic
def change_own_password(request: Any) -> HttpResponse:
    if request.method == "POST":
        # Django saves the whole account, which would undo a change made since this request read it.
        request.user.refresh_from_db(from_queryset=User.objects.select_for_update(no_key=True))
    before = request.user.password
    response = admin.site.password_change(request)
    if request.user.password != before:
        record_change(request.user.get_username(), "password_changed", request.user)
    return response
