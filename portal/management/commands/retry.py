import uuid
from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from consistency.base.connections.loops import run_sync
from consistency.models import Run
from consistency.operations.runs.retry import retry_run
from portal.deployment import find_deployment
from portal.management.base import ServerCommand, actor, add_config_option
from portal.management.output import load_graphs_quietly


class Command(ServerCommand):
    help = "Restart a failed run from its last good step, and print the new run's id."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("run_id", type=uuid.UUID)
        add_config_option(parser)

    def handle(self, *args: Any, run_id: uuid.UUID, **options: Any) -> None:
        run = Run.objects.filter(run_id=run_id).only("id", "graph_id").first()
        if run is None:
            raise CommandError(f"Run {run_id} not found.")
        load_graphs_quietly()
        find_deployment(run.graph_id)  # The run's spec may hold the project's own classes.
        self.stdout.write(str(run_sync(retry_run(run.id, actor())).run_id))
