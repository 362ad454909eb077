from typing import Any

from django.core.management import CommandError
from django.core.management.commands import migrate
from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor

from consistency.base.errors import Refused
from portal.startup.supported import check_postgres
from portal.startup.table_locks import lock_tables


class Command(migrate.Command):
    help = "Create or update the tables, in one transaction."

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            check_postgres()
            return super().execute(*args, **options)
        except Refused as refusal:
            raise CommandError(str(refusal)) from refusal

    def handle(self, *args: Any, **options: Any) -> None:
        # One transaction, because Django records some migrations only after committing them. If it
        # were stopped in between, it would apply that migration again the next time, and fail.
        with transaction.atomic():
            executor = MigrationExecutor(connection)
            is_dry = options["plan"] or options["check_unapplied"]
            if not is_dry and executor.migration_plan(executor.loader.graph.leaf_nodes()):
                lock_tables()
            super().handle(*args, **options)
