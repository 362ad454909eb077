"""`state undo`. Without `--to`, the loaded code decides which migrations are undone."""

from dataclasses import asdict
from typing import Any

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Invalid, NotFound
from consistency.models import GraphShape, StateMigration
from consistency.versions import undo as undoing
from consistency.versions.chain import UNVERSIONED, chain_of
from consistency.versions.sweep import typical_graph
from consistency.versions.undo import Selection
from portal.deployment import Deployment
from portal.management.base import actor
from portal.management.state.report import Report, chosen, progress_bar


def undo(names: list[str], options: dict[str, Any]) -> Report:
    report = Report()
    for selection in (
        _chosen_by_code(names) if options["to"] is None else _above_version(names, options["to"])
    ):
        with progress_bar(selection.graph_id, None) as show:
            undone = run_sync(undoing.undo(selection, actor(), show))
        report.graphs.append(asdict(undone))
        report.say(
            f"{undone.graph}: {undone.restored:,} restored, {undone.moved:,} have moved on, "
            f"{undone.busy:,} in use"
        )
        if undone.examples:
            report.is_ok = False
            report.say(f"Left as they are, among them: {', '.join(undone.examples)}", 1)
    if not report.graphs:
        report.say("Nothing to undo.")
    return report


def _above_version(names: list[str], version: int) -> list[Selection]:
    if len(names) != 1 or version < 1:
        raise Invalid("With --to, name one graph and a version from 1 up.")
    if not GraphShape.objects.filter(graph_id=names[0]).exists():
        raise NotFound(f"No graph named {names[0]!r} has ever run.")
    return [Selection(names[0], above_version=version)]


def _chosen_by_code(names: list[str]) -> list[Selection]:
    """If the code was rolled back, the migrations that it lacks. Otherwise its latest migration."""
    rolled_back, current = [], []
    for code in chosen(names):
        generation, oldest = run_sync(_generation_and_oldest(code))
        migrations = StateMigration.objects.filter(to_shape__graph_id=code.name)
        if migrations.filter(to_shape__generation__gt=generation).exists():
            rolled_back.append(Selection(code.name, above_generation=generation))
        elif migrations.filter(to_shape__generation=generation).exists():
            # `oldest` keeps threads from going back to a version that this code cannot migrate.
            current.append(Selection(code.name, above_generation=generation - 1, oldest=oldest))
    return rolled_back + current if names else rolled_back or current


async def _generation_and_oldest(code: Deployment) -> tuple[int, int]:
    async with typical_graph(code) as graph:
        chain = chain_of(graph) or UNVERSIONED
        return code.schema_of(graph).generation, min(chain.steps, default=chain.version)
