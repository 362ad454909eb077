import sys
from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from consistency.base.connections.loops import run_sync
from consistency.records.installation import restores
from portal.management.base import ServerCommand, actor, add_config_option
from portal.management.output import load_graphs_quietly
from portal.monitoring.held import about_to_send, last_activity
from portal.text import exact_time

QUESTION = "Has the original stopped for good, and may this copy do all that? [y/N] "


class Command(ServerCommand):
    help = (
        "Show what a restored database is about to send (`status`), or let it go on (`confirm`). "
        "`hold` marks a database as restored, for a restore made by copying Postgres's files."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("verb", choices=["status", "confirm", "hold"])
        add_config_option(parser)

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        if verb == "hold":
            run_sync(restores.hold(actor()))
        if not (since := run_sync(restores.held_since())):
            self.stdout.write(restores.NOTHING_HELD)
            return
        load_graphs_quietly()  # The graphs declare which fields must be masked.
        self.stdout.write(f"This database is a restored copy, first seen at {exact_time(since)}.")
        if ends_at := last_activity(since):
            self.stdout.write(f"Its last run was accepted at {exact_time(ends_at)}.")
        totals = self._show_what_is_held()
        if verb != "confirm":
            self.stdout.write("\nAll that is held until you run `interlock restore confirm`.")
            return
        if sys.stdin.isatty() and input(f"\n{QUESTION}").strip().lower() not in ("y", "yes"):
            raise CommandError("Not confirmed. Everything is still held.")
        run_sync(restores.confirm(actor(), **totals))
        self.stdout.write("\nConfirmed. Effects, crons and notices go ahead.")

    def _show_what_is_held(self) -> dict[str, int]:
        sections = about_to_send()
        for section in sections:
            self.stdout.write(f"\n{section.title}: {section.total:,}")
            if section.total:
                for line in (section.advice, *(each.text for each in section.lines)):
                    self.stdout.write(f"  {line}")
        return {section.key: section.total for section in sections}
