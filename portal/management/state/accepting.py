"""`state accept-erased`: a person accepts the risk of repeating effects of erased threads."""

from typing import Any

from consistency.base.connections.loops import run_sync
from consistency.versions.erased_keys import accept_erased_keys
from consistency.versions.sweep import typical_graph
from portal.deployment import Deployment
from portal.management.base import actor
from portal.management.state.report import Report, chosen, counted


def accept_erased(names: list[str], options: dict[str, Any]) -> Report:
    report, effect = Report(), options["effect"]
    for code in chosen(names):
        count = run_sync(_accept(code, effect, actor()))
        report.graphs.append({"graph": code.name, "accepted": count})
        report.say(f"{code.name}: accepted {counted(count, 'erased key')} of {effect}")
    return report


async def _accept(code: Deployment, effect: str, by: str) -> int:
    async with typical_graph(code) as graph:
        return await accept_erased_keys(code.schema_of(graph), effect, by)
