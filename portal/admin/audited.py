"""A model's admin whose additions, changes and deletions go to the audit log."""

from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest

from portal.access.changes import record_change, record_creation, snapshot
from portal.admin.stale_forms import StaleFormAdmin


class AuditedAdmin(StaleFormAdmin):
    """Django runs each of these forms in a transaction, so the entry commits with the change."""

    def save_form(self, request: HttpRequest, form: Any, change: bool) -> Any:
        form.before = snapshot(form.instance) if change else None
        return super().save_form(request, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        by, row = request.user.get_username(), form.instance
        if not change:
            record_creation(by, row)
            return
        after = snapshot(row)
        changed = [name for name in after if after[name] != form.before[name]]
        # `changed_data` adds the names of secret fields, which a snapshot leaves out.
        if fields := sorted({*changed, *form.changed_data}):
            before, after = ({name: of[name] for name in changed} for of in (form.before, after))
            record_change(by, "changed", row, fields=fields, before=before, after=after)

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        record_change(request.user.get_username(), "deleted", obj, before=snapshot(obj))
        super().delete_model(request, obj)

    @transaction.atomic
    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> None:
        for row in queryset:
            self.delete_model(request, row)


class UndeletableAdmin(AuditedAdmin):
    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
