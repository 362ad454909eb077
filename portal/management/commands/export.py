import hashlib
import re
import tempfile
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import CommandError

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Refused
from consistency.base.values.errors import UnreadableValue
from consistency.models import Thread
from consistency.operations.threads.exporting import export_thread
from consistency.records.principal import Principal
from consistency.records.threads.rows import find_thread
from portal.importing.sources import SUFFIX
from portal.management.base import ServerCommand, actor, add_config_option, client_named
from portal.management.output import load_graphs_quietly
from portal.management.state.report import counted, progress_bar
from portal.text import visible


class Command(ServerCommand):
    help = "Write a client's threads to a folder, one file each, for `interlock import`."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("folder", type=Path)
        parser.add_argument("--client", required=True)
        parser.add_argument("--graph", help="only the threads of this graph")
        parser.add_argument("--thread", action="append", default=[], metavar="ID", dest="only")
        add_config_option(parser)

    def handle(self, *args: Any, folder: Path, only: list[str], **options: Any) -> None:
        client = client_named(options["client"])
        load_graphs_quietly()  # A run's spec may hold the project's own classes.
        threads = Thread.objects.filter(client=client, is_temporary=False).order_by("id")
        threads = threads.filter(graph_id=options["graph"]) if options["graph"] else threads
        names, failed = only or list(threads.values_list("thread_id", flat=True)), 0
        with progress_bar("Exporting", len(names)) as show:
            for done, name in enumerate(names, 1):
                try:
                    thread = run_sync(find_thread(Principal(client), name))
                    export = run_sync(export_thread(thread, actor()))
                    _write(folder / _file_name(name), export.dump())
                except (Refused, UnreadableValue) as error:
                    self.stderr.write(visible(f"{name}: {error}"))
                    failed += 1
                show(done)
        self.stdout.write(f"{counted(len(names) - failed)} exported.")
        if failed:
            raise CommandError(f"{counted(failed)} could not be exported.")


def _file_name(thread_id: str) -> str:
    """The hash tells apart ids that differ only in case, or in characters that are replaced."""
    digest = hashlib.sha256(thread_id.encode()).hexdigest()[:12]
    return f"{re.sub('[^A-Za-z0-9-]', '_', thread_id)[:60]}-{digest}{SUFFIX}"


def _write(path: Path, data: bytes) -> None:
    """Write the file atomically, readable only by its owner."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(data)
        Path(file.name).replace(path)
    except OSError as error:
        raise CommandError(f"Cannot write to {path.parent}: {error.strerror}.") from error
