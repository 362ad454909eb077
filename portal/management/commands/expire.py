from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from consistency.base.connections.loops import run_sync
from portal.deployment import catalog
from portal.management.base import ServerCommand, add_config_option
from portal.management.output import load_graphs_quietly
from portal.retention.sweep import expire


class Command(ServerCommand):
    help = "Delete what is past its retention limit or its thread's ttl, as workers do."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="count, but delete nothing")
        add_config_option(parser)

    def handle(self, *args: Any, dry_run: bool, **options: Any) -> None:
        load_graphs_quietly()
        report = run_sync(expire(catalog().options, dry_run=dry_run))
        self.stdout.write("Due now; nothing was deleted:" if dry_run else "Deleted:")
        for name, count in report.counts.items():
            self.stdout.write(f"{count:>11,}  {name}")
        if report.failures:
            raise CommandError("\n".join(["Some could not be deleted:", *report.failures]))
