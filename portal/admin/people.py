"""Django's users and groups, in the look of the other pages."""

from typing import Any

from django.contrib import admin
from django.contrib.auth import admin as stock
from django.contrib.auth.models import Group, User
from django.http import HttpRequest
from unfold import forms

from portal.access.roles import ROLES
from portal.admin.audited import AuditedAdmin, AuditedUserAdmin

admin.site.unregister([User, Group])


@admin.register(User)
class UserAdmin(AuditedUserAdmin):
    form = forms.UserChangeForm
    add_form = forms.UserCreationForm
    change_password_form = forms.AdminPasswordChangeForm
    add_fieldsets = [(None, {"fields": ["username", "password1", "password2", "groups"]})]

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        # A user is only for logging in here. What they may then do is up to their groups.
        obj.is_staff = obj.is_staff or not change
        super().save_model(request, obj, form, change)


@admin.register(Group)
class GroupAdmin(stock.GroupAdmin, AuditedAdmin):
    """The ready-made groups are read-only, since the next `migrate` would undo a change."""

    def has_change_permission(self, request: HttpRequest, obj: Group | None = None) -> bool:
        return not (obj and obj.name in ROLES) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Group | None = None) -> bool:
        return not (obj and obj.name in ROLES) and super().has_delete_permission(request, obj)
