import getpass
from typing import Any

from django.contrib.auth.management.commands import changepassword
from django.contrib.auth.models import User
from django.db import transaction

from portal.access.changes import record_change
from portal.management.base import actor


class Command(changepassword.Command):
    """Django's own, with an entry in the audit log."""

    @transaction.atomic
    def handle(self, *args: Any, **options: Any) -> str | None:
        report = super().handle(*args, **options)
        user = User.objects.get(username=options["username"] or getpass.getuser())
        record_change(actor(), "password_changed", user)
        return report
