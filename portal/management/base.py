"""What the commands that need Postgres and Redis have in common."""

import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import psutil
from django.conf import settings
from django.core.management import BaseCommand, CommandError
from django.db import OperationalError, ProgrammingError
from psycopg.errors import UndefinedTable

from consistency.base.connections.postgres import DatabaseDown
from consistency.base.encryption_keys import keyring
from consistency.base.errors import Refused
from consistency.records.threads.models import Client
from portal.startup.checks import checked_and_recorded


class ServerCommand(BaseCommand):
    requires_system_checks = []

    def execute(self, *args: Any, **options: Any) -> Any:
        if settings.UP_FILE_PROBLEM:
            raise CommandError(f"Cannot find the servers of `up`: {settings.UP_FILE_PROBLEM}")
        for name in ("DATABASE_URL", "REDIS_URL"):
            if not getattr(settings, name):
                raise CommandError(
                    f"Set {name}, or set INTERLOCK_DATA_DIR to the data folder of `interlock up`."
                )
        if config := options.get("config"):
            settings.INTERLOCK_CONFIG = config.absolute()
            os.environ["INTERLOCK_CONFIG"] = str(settings.INTERLOCK_CONFIG)  # For child processes.
        try:
            keyring()
        except ValueError as error:
            raise CommandError(str(error)) from error
        try:
            with checked_and_recorded(self.__module__.rpartition(".")[2], self.check_database):
                return super().execute(*args, **options)
        except Refused as refusal:
            raise CommandError(str(refusal)) from refusal
        except (OperationalError, DatabaseDown) as error:
            raise CommandError(f"Cannot use the database: {error}") from error
        except (ProgrammingError, UndefinedTable) as error:
            if not isinstance(error.__cause__ or error, UndefinedTable):
                raise
            raise CommandError("The database lacks a table. Run `interlock migrate`.") from error

    def check_database(self) -> None:
        """Override this to refuse to start, before the process marks its key as in use."""


def actor() -> str:
    """How the audit log names whoever runs a command."""
    return f"{psutil.Process().username()} (command line)"


def client_named(name: str) -> int:
    if client := Client.objects.filter(name=name.strip()).first():
        return int(client.id)
    raise CommandError(f"There is no client {name!r}. `interlock keys create NAME` makes one.")


def add_config_option(parser: ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a langgraph.json")
