import json
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections import Counter
from pathlib import Path
from typing import Any

from django.core.management import CommandError

from consistency.base.connections.loops import run_sync
from consistency.base.connections.postgres import DatabaseDown
from portal.deployment import find_deployment
from portal.importing.importer import Importer, Result
from portal.importing.sources import opened
from portal.management.base import ServerCommand, actor, add_config_option, client_named
from portal.management.output import load_graphs_quietly
from portal.management.state.report import counted, progress_bar
from portal.text import visible


class Command(ServerCommand):
    help = "Bring threads in from a LangGraph checkpointer or an export. Safe to repeat."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "source",
            help="a postgresql:// URL, a SQLite file, module:name, or exported files' folder",
        )
        parser.add_argument("--client", required=True, help="the client that gets the threads")
        parser.add_argument("--graph", help="the deployed graph that the threads belong to")
        parser.add_argument("--thread", action="append", default=[], metavar="ID", dest="only")
        parser.add_argument("--state-version", type=_version, metavar="N", help="or `current`")
        for name in ("configurable", "context"):
            parser.add_argument(f"--{name}", type=_object, metavar="JSON", help="for resuming")
        add_config_option(parser)

    def handle(self, *args: Any, source: str, only: list[str], **options: Any) -> None:
        client = client_named(options["client"])
        load_graphs_quietly()
        sys.path.append(str(Path.cwd()))  # So that `module:name` is found in the current folder.
        deployment = find_deployment(options["graph"]) if options["graph"] else None
        config = {"configurable": options["configurable"]} if options["configurable"] else {}
        settings = {"config": config, "context": options["context"]}
        importer = Importer(client, actor(), deployment, options["state_version"], settings)
        results = run_sync(self._import_all(importer, source, only))
        for result, number in results.items():
            self.stdout.write(f"{counted(number)} {result}.")
        if results[Result.FAILED]:
            raise CommandError("The failed threads were not stored. Run this again to retry them.")

    async def _import_all(self, importer: Importer, name: str, only: list[str]) -> Counter[Result]:
        results = Counter[Result]()
        async with opened(name, only) as source:
            if not source.names:
                raise CommandError("The source has no threads.")
            if source.saver and not importer.deployment:
                raise CommandError("Give --graph: a checkpointer does not record the graph.")
            with progress_bar("Importing", len(source.names)) as show:
                for done, each in enumerate(source.names, 1):
                    try:
                        if source.saver:
                            results[await importer.from_saver(source.saver, each)] += 1
                        else:
                            results[await importer.from_file(each)] += 1
                    except DatabaseDown:
                        raise
                    except Exception as error:  # A checkpointer or graph may raise anything.
                        self.stderr.write(visible(f"{each}: {type(error).__name__}: {error}"))
                        results[Result.FAILED] += 1
                    show(done)
        return results


def _version(text: str) -> int | str:
    text = text.strip().lower()
    if text != "current" and not (text.isdecimal() and int(text) > 0):
        raise ArgumentTypeError("give a whole number from 1 up, or `current`")
    return text if text == "current" else int(text)


def _object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise ArgumentTypeError("give a JSON object") from None
