import asyncio
import contextlib
import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError

from portal.graphs.catalog import load_catalog
from portal.graphs.config import ConfigError
from portal.management.base import add_config_option
from portal.review.audit import audit
from portal.review.output import as_json, as_text


class Command(BaseCommand):
    help = "Review the graphs' code offline. Exits with 1 on a problem, 2 if a graph is unreadable."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_config_option(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object")

    def handle(self, *args: Any, config: Path | None, **options: Any) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # Graph files and factories may print.
            try:
                graphs = load_catalog(config or settings.INTERLOCK_CONFIG).graphs
            except ConfigError as error:
                raise CommandError(str(error), returncode=2) from error
            reports = [asyncio.run(audit(each)) for each in graphs.values()]
        problems = sum(len(each.problems) for each in reports)
        unread = sum(bool(each.error) for each in reports)
        if options["json"]:
            whole = {"problems": problems, "graphs": [as_json(each) for each in reports]}
            self.stdout.write(json.dumps(whole, indent=2))
        else:
            for report in reports:
                self.stdout.write("\n".join(as_text(report)) + "\n\n")
            silenced = sum(len(each.silenced) for each in reports)
            self.stdout.write(
                f"Problems: {problems}. Silenced: {silenced}. "
                f"Graphs audited: {len(reports) - unread} of {len(reports)}."
            )
        if problems or unread:
            raise SystemExit(2 if unread else 1)
