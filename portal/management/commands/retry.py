import uuid
from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from consistency.connections.loops import run_sync
from consistency.models import Run
from consistency.runs.retry import retry_run
from portal.management.base import ServerCommand


class Command(ServerCommand):
    help = "Restart a failed run from its last good step, and print the new run's id."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("run_id", type=uuid.UUID)

    def handle(self, *args: Any, run_id: uuid.UUID, **options: Any) -> None:
        run = Run.objects.filter(run_id=run_id).only("id").first()
        if run is None:
            raise CommandError(f"Run {run_id} not found.")
        self.stdout.write(str(run_sync(retry_run(run.id)).run_id))
