import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from portal.stack.data_dir import DataDir
from portal.stack.errors import StackError
from portal.stack.local import LocalStack


class Command(BaseCommand):
    help = "Run web and workers, with a private Postgres and Redis unless their URLs are set."

    # Django's system checks import the whole site, which only the child processes need.
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--config",
            type=Path,
            metavar="FILE",
            help="a langgraph.json (default: the current folder's, else the bundled agents)",
        )
        parser.add_argument("--port", type=int, default=8000, help="the web port (default: 8000)")
        parser.add_argument(
            "--data-dir",
            type=Path,
            metavar="DIR",
            default=os.environ.get("INTERLOCK_DATA_DIR") or ".interlock",
            help="for data and secrets (default: $INTERLOCK_DATA_DIR, else .interlock)",
        )
        parser.add_argument(
            "--workers", type=int, metavar="N", default=1, help="worker processes (default: 1)"
        )
        parser.add_argument(
            "--demo", action="store_true", help="leave a booking waiting in the inbox"
        )

    def handle(self, *args: Any, port: int, workers: int, demo: bool, **options: Any) -> None:
        if not 1 <= port <= 65535:
            raise CommandError("--port must be between 1 and 65535.")
        if workers < 1:
            raise CommandError("--workers must be at least 1.")
        stack = LocalStack(DataDir(options["data_dir"]), options["config"], port, workers, demo)
        try:
            stack.run()
        except (StackError, OSError) as error:
            raise CommandError(error) from None
