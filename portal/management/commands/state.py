import contextlib
import json
import sys
from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from django.core.management import CommandError

from consistency.versions.backfill import DEFAULT_RATE
from portal.management.base import ServerCommand, add_config_option
from portal.management.output import load_graphs_quietly
from portal.management.state import accepting, backfilling, checking, undoing
from portal.management.state.report import Report

VERBS = {
    "check": (checking.check, "compare this code with the shapes of the stored threads"),
    "rehearse": (checking.rehearse, "migrate real threads in memory, and change nothing"),
    "migrate": (backfilling.migrate, "migrate all threads, on the workers"),
    "undo": (undoing.undo, "undo the migration of threads that have not changed since"),
    "accept-erased": (
        accepting.accept_erased,
        "allow calls that may repeat an effect of an erased thread, whose key cannot be migrated",
    ),
}
SOME_THREADS_FAIL, CANNOT_BE_DONE = 1, 2


class Command(ServerCommand):
    help = (
        "Migrate stored threads to this code. Exits with 1 if some threads fail or are skipped, "
        "and with 2 if the command could not be carried out."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="verb", required=True)
        verbs = {name: subparsers.add_parser(name, help=text) for name, (_, text) in VERBS.items()}
        for verb in verbs.values():
            verb.add_argument("graphs", nargs="*", metavar="GRAPH", help="default: every graph")
            verb.add_argument("--json", action="store_true", help="print one JSON object")
            add_config_option(verb)
        verbs["rehearse"].add_argument(
            "--samples", type=_count, default=1, help="diffs to show for each shape and cause"
        )
        verbs["migrate"].add_argument(
            "--rate", type=_count, help=f"threads per second, at most; default: {DEFAULT_RATE}"
        )
        waiting = verbs["migrate"].add_mutually_exclusive_group()
        waiting.add_argument("--no-wait", action="store_true", help="start the backfill and exit")
        waiting.add_argument("--pause", action="store_true", help="pause; run again to resume")
        verbs["undo"].add_argument(
            "--to", type=_count, metavar="VERSION", help="undo every migration above this version"
        )
        verbs["accept-erased"].add_argument(
            "--effect", required=True, metavar="NAME", help="the effect's name in the ledger"
        )

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except CommandError as error:
            if options["json"]:
                self.stdout.write(json.dumps({"ok": False, "error": str(error)}))
            error.returncode = CANNOT_BE_DONE
            raise

    def handle(self, *args: Any, verb: str, graphs: list[str], **options: Any) -> None:
        load_graphs_quietly()
        # Migrations and factories may print too.
        with contextlib.redirect_stdout(sys.stderr):
            report: Report = VERBS[verb][0](list(dict.fromkeys(graphs)), options)
        self.stdout.write(report.as_json() if options["json"] else report.as_text())
        if not report.is_ok:
            sys.exit(SOME_THREADS_FAIL)


def _count(text: str) -> int:
    digits = text.replace(",", "").replace("_", "").strip()
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10):
        raise ArgumentTypeError("expected a whole number from 0 to 999,999,999")
    return int(digits)
