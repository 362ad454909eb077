from argparse import ArgumentParser, ArgumentTypeError
from datetime import date
from typing import Any

from django.core.management import CommandError

from consistency.records.audit.chain import BrokenChain, ChainHead, verify
from consistency.records.audit.export import FORMATS, Selection, export
from portal.management.base import ServerCommand, actor


class Command(ServerCommand):
    help = "Check the audit log against its hash chain, or export it."

    def add_arguments(self, parser: ArgumentParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True)
        checking = verbs.add_parser("verify", help="check every entry, and print the head")
        checking.add_argument("--head", type=_head, help="a head printed earlier, to check for")
        exporting = verbs.add_parser("export", help="print the entries, oldest first")
        exporting.add_argument("--format", choices=FORMATS, default="jsonl")
        exporting.add_argument("--search", default="", help="an actor, subject, client or thread")
        exporting.add_argument("--event", default="", help="such as action.approved, or action")
        exporting.add_argument("--since", type=_day, metavar="YYYY-MM-DD")
        exporting.add_argument("--until", type=_day, metavar="YYYY-MM-DD")

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        if verb == "export":
            chosen = Selection(*(options[name] for name in ("search", "event", "since", "until")))
            for piece in export(chosen, options["format"], actor()):
                self.stdout.write(piece, ending="")
            return
        try:
            head, erased = verify(options["head"])
        except BrokenChain as fault:
            raise CommandError(f"The audit log is broken. {fault}") from fault
        self.stdout.write(f"The audit log is intact. Entries: {head.position}. Erased: {erased}.")
        self.stdout.write(f"Head: {head}")


def _head(text: str) -> ChainHead:
    try:
        return ChainHead.parse(text)
    except ValueError:
        raise ArgumentTypeError("expected POSITION:HASH, as `verify` prints it") from None


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError("expected a date such as 2026-01-31") from None
