"""Django's users and groups, in the look of the other pages."""

from django.contrib import admin
from django.contrib.auth import admin as stock
from django.contrib.auth.models import Group, User
from unfold import forms

from portal.admin.audited import AuditedAdmin, AuditedUserAdmin

admin.site.unregister([User, Group])


@admin.register(User)
class UserAdmin(AuditedUserAdmin):
    form = forms.UserChangeForm
    add_form = forms.UserCreationForm
    change_password_form = forms.AdminPasswordChangeForm


@admin.register(Group)
class GroupAdmin(stock.GroupAdmin, AuditedAdmin):
    pass
