from typing import Any

from django.contrib.auth.management.commands import createsuperuser
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models.signals import post_save

from portal.access.changes import record_creation
from portal.management.base import actor


class Command(createsuperuser.Command):
    """Django's command, plus an entry in the audit log."""

    def handle(self, *args: Any, **options: Any) -> None:
        def record(instance: User, **_: Any) -> None:
            record_creation(actor(), instance)

        post_save.connect(record, User)
        try:
            with transaction.atomic():
                super().handle(*args, **options)
        finally:
            post_save.disconnect(record, User)
