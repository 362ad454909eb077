import gc
from argparse import SUPPRESS, ArgumentParser
from typing import Any

from django.core.management import CommandError

from portal.deployment import deployments
from portal.management.base import ServerCommand, add_config_option
from portal.worker.launch import Launch
from portal.worker.process import WorkerProcess


class Command(ServerCommand):
    help = "Run graphs, as a Celery worker."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_config_option(parser)
        parser.add_argument("--queues", nargs="+", metavar="NAME", help="default: all queues")
        # For crash isolation: the process executes only these runs, and then exits.
        parser.add_argument("--only", nargs="+", type=int, help=SUPPRESS)

    def handle(
        self, *args: Any, queues: list[str] | None, only: list[int] | None, **options: Any
    ) -> None:
        launch = Launch()
        known = {deployment.options.queue for deployment in deployments().values()}
        queues = [name for names in queues or sorted(known) for name in names.split(",")]
        if unknown := set(queues) - known:
            raise CommandError(
                f"No graph uses the queue {min(unknown)!r}. There are: {', '.join(sorted(known))}."
            )
        served = {
            name: each for name, each in deployments().items() if each.options.queue in queues
        }
        gc.freeze()  # Objects from start-up are never freed, so the collector can skip them.
        WorkerProcess(served, queues, only, launch).serve()
