from typing import Any

from django.core.management import CommandError
from django.core.management.commands import migrate
from django.db import transaction

from consistency.refusals import Refused
from portal.startup.supported import check_postgres


class Command(migrate.Command):
    help = "Create or update the tables, in one transaction."

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            check_postgres()
        except Refused as refusal:
            raise CommandError(str(refusal)) from refusal
        return super().execute(*args, **options)

    def handle(self, *args: Any, **options: Any) -> None:
        # Django records some migrations only after committing them. Stopped in between, it would
        # apply that one again the next time, and fail.
        with transaction.atomic():
            super().handle(*args, **options)
