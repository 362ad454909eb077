from typing import Any

from django.core.management.commands import migrate
from django.db import transaction


class Command(migrate.Command):
    help = "Create or update the tables, in one transaction."

    def handle(self, *args: Any, **options: Any) -> None:
        # Django records some migrations only after committing them. Stopped in between, it would
        # apply that one again the next time, and fail.
        with transaction.atomic():
            super().handle(*args, **options)
