import getpass
from typing import Any

from django.contrib.auth.management.commands import changepassword
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models.signals import pre_save

from portal.access.changes import record_change
from portal.management.base import actor


class Command(changepassword.Command):
    """Django's command, plus an entry in the audit log."""

    @transaction.atomic
    def handle(self, *args: Any, **options: Any) -> str | None:
        pre_save.connect(_reload_user, User)
        try:
            report = super().handle(*args, **options)
        finally:
            pre_save.disconnect(_reload_user, User)
        user = User.objects.get(username=options["username"] or getpass.getuser())
        record_change(actor(), "password_changed", user)
        return report


def _reload_user(instance: User, **_: Any) -> None:
    """Django would save the user as read before the prompt, and undo any change made since."""
    password = instance.password
    instance.refresh_from_db(from_queryset=User.objects.select_for_update(no_key=True))
    instance.password = password
