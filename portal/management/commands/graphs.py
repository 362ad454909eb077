from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from consistency.models import Graph
from consistency.operations.runs.pausing import set_paused
from portal.deployment import deployments, find_deployment
from portal.management.base import ServerCommand, actor, add_config_option
from portal.management.output import load_graphs_quietly


class Command(ServerCommand):
    help = "List the graphs, or pause or resume one. A paused graph accepts runs but starts none."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("verb", choices=["list", "pause", "resume"])
        parser.add_argument("names", nargs="*", metavar="graph")
        add_config_option(parser)

    def handle(self, *args: Any, verb: str, names: list[str], **options: Any) -> None:
        if verb != "list" and not names:
            raise CommandError(f"Name the graph to {verb}.")
        load_graphs_quietly()
        chosen = [find_deployment(name) for name in names]
        if verb != "list":
            for deployment in chosen:
                set_paused(deployment.name, verb == "pause", actor())
        paused = set(Graph.objects.filter(is_paused=True).values_list("graph_id", flat=True))
        for deployment in chosen or deployments().values():
            state = "paused" if deployment.name in paused else "active"
            self.stdout.write(f"{deployment.name}\t{state}\t{deployment.options.queue}")
