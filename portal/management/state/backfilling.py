"""`state migrate`: starts backfills and shows their progress. The workers migrate the threads."""

import time
from typing import Any

from consistency.base.connections.loops import run_sync
from consistency.models import Backfill
from consistency.records.graph_schemas import load_schema
from consistency.versions import backfill
from consistency.versions.models import BackfillStatus
from consistency.versions.survey import survey
from portal.deployment import Deployment
from portal.management.base import actor
from portal.management.state.report import Report, chosen, progress_bar

FIGURES = ("status", "rate", "total", "migrated", "unchanged", "quarantined")


def migrate(names: list[str], options: dict[str, Any]) -> Report:
    report, by = Report(), actor()
    if options["pause"]:
        keys = {code: run_sync(backfill.pause_backfill(code.name, by)) for code in chosen(names)}
    else:
        keys = _start(chosen(names), by, options["rate"])
    waits = not (options["pause"] or options["no_wait"])
    for code, key in keys.items():
        if key is None:
            report.say(f"{code.name}: nothing to {'pause' if options['pause'] else 'migrate'}")
            report.graphs.append({"graph": code.name, "backfill": None})
            continue
        row = _follow(code, key) if waits else Backfill.objects.get(id=key)
        report.say(
            f"{code.name}: {row.status}. {row.migrated:,} migrated, "
            f"{row.unchanged:,} fit as they were, {row.quarantined:,} quarantined"
        )
        if row.quarantined:
            report.say("The causes are at /admin/migrations/, and `state rehearse` lists them.", 1)
        if waits and (row.quarantined or row.status != BackfillStatus.FINISHED):
            report.is_ok = False
        figures = {name: getattr(row, name) for name in FIGURES}
        report.graphs.append({"graph": code.name, "backfill": key, **figures})
    return report


def _start(graphs: list[Deployment], by: str, rate: int | None) -> dict[Deployment, int | None]:
    """No backfill starts unless every graph that needs one has a worker running this code."""
    surveys = {code: run_sync(survey(code)) for code in graphs}
    is_open = set(Backfill.objects.filter(finished_at=None).values_list("graph_id", flat=True))
    due = [code for code in graphs if surveys[code].behind or code.name in is_open]
    for code in due:
        run_sync(backfill.require_worker(code, surveys[code].deployed))
    return {
        code: run_sync(backfill.start_backfill(code, by, rate)) if code in due else None
        for code in graphs
    }


def _follow(code: Deployment, key: int) -> Backfill:
    row = Backfill.objects.get(id=key)
    schema = run_sync(load_schema(row.shape_id))
    with progress_bar(code.name, row.total) as show:
        while row.status == BackfillStatus.RUNNING:
            time.sleep(0.25)
            row.refresh_from_db()
            is_served = run_sync(backfill.has_worker(code, schema))
            note = "" if is_served else "waiting for a worker with this code"
            show(row.done, row.expected, note)
    return row
