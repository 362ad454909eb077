"""`state check` and `state rehearse`, which change nothing."""

from dataclasses import asdict
from itertools import chain
from typing import Any

from django.db.models import Count

from consistency.base.connections.loops import run_sync
from consistency.base.values.jsonform import to_json
from consistency.models import Thread
from consistency.versions import rehearsal
from consistency.versions.operations import MISSING
from consistency.versions.rehearsal import Rehearsal, Sample
from consistency.versions.survey import Need, StoredSchema, needs, survey
from portal.deployment import Deployment, deployments
from portal.management.state.report import Report, chosen, counted, progress_bar
from portal.masking import mask_of
from portal.schedules.models import Cron
from portal.text import shortened

NOUNS = {"threads": "thread", "runs": "queued run", "effects": "recorded effect", "crons": "cron"}
LONGEST_VALUE = 120


def check(names: list[str], options: dict[str, Any]) -> Report:
    """Reads threads only where comparing graph schemas cannot tell whether they would migrate."""
    report = Report()
    for code in chosen(names):
        found = run_sync(survey(code))
        threads = sum(each.threads for each in found.stored)
        report.say(f"{code.name}: version {found.deployed.version}, {counted(threads)}")
        for each in found.stored:
            _say_schema(report, each)
        tried = _rehearse(code, [each for each in found.stored if each.is_risky], samples=0)
        report.say(f"{counted(tried.failed)} would be refused.", 1)
        causes = _say_causes(report, code, tried)
        needed = run_sync(needs(code, crons_by_schema()))
        migrations = [_say_need(report, code, need) for need in needed]
        shapes = [
            {"version": each.schema.version, "threads": each.threads, "is_current": each.is_current}
            | {"changes": list(map(asdict, each.differences))}
            for each in found.stored
        ]
        report.graphs.append(
            {"graph": code.name, "version": found.deployed.version, "threads": threads}
            | {"refused": tried.failed, "shapes": shapes, "causes": causes}
            | {"migrations": migrations}
        )
    if not names:
        _say_missing_graphs(report)
    return report


def rehearse(names: list[str], options: dict[str, Any]) -> Report:
    report = Report()
    for code in chosen(names):
        found = run_sync(survey(code))
        # A factory may build a different graph for each thread, so none of its threads is skipped.
        due = [each for each in found.stored if not each.is_current or code.fixed_schema_id is None]
        current = sum(each.threads for each in found.stored if each not in due)
        tried = _rehearse(code, due, options["samples"])
        also = f", {current:,} current already" if current else ""
        report.say(f"{code.name}: {tried.fine:,} fine, {tried.failed:,} fail{also}")
        samples = [_say_sample(report, code, s, 1) for each in tried.samples.values() for s in each]
        report.graphs.append(
            {"graph": code.name, "version": found.deployed.version, "current": current}
            | {"fine": tried.fine, "failed": tried.failed, "samples": samples}
            | {"causes": _say_causes(report, code, tried)}
        )
    return report


def _rehearse(code: Deployment, stored: list[StoredSchema], samples: int) -> Rehearsal:
    if not stored:
        return Rehearsal()
    schema_ids = [each.schema.id for each in stored]
    with progress_bar(code.name, sum(each.threads for each in stored)) as show:
        return run_sync(rehearsal.rehearse(code, schema_ids, samples, show))


def _say_schema(report: Report, stored: StoredSchema) -> None:
    if stored.is_current:
        report.say(f"{counted(stored.threads)} in the current shape", 1)
        return
    report.say(f"{counted(stored.threads)} in a shape of version {stored.schema.version}", 1)
    for each in stored.differences:
        place = f"In subgraph {each.subgraph!r}: " if each.subgraph else ""
        fix = f". Add {each.fix}" if each.fix else ""
        report.say(f"{each.verdict:9}{place}{each.text}{fix}", 2)


def _say_causes(report: Report, code: Deployment, tried: Rehearsal) -> list[dict[str, Any]]:
    causes = []
    for cause in sorted(tried.causes.values(), key=lambda each: -each.threads):
        report.is_ok = False
        message = run_sync(mask_of(cause.first, code.name)).text(cause.message)
        report.say(f"{counted(cause.threads)}: {cause.error}: {message}", 1)
        more = ", \N{HORIZONTAL ELLIPSIS}" if cause.threads > len(cause.examples) else ""
        report.say(", ".join(cause.examples) + more, 2)
        samples = [_say_sample(report, code, sample, 2) for sample in cause.samples]
        causes.append(
            {"error": cause.error, "message": message, "threads": cause.threads}
            | {"examples": cause.examples, "samples": samples}
        )
    return causes


def _say_sample(report: Report, code: Deployment, sample: Sample, depth: int) -> dict[str, Any]:
    mask, changes = run_sync(mask_of(sample.thread, code.name)), sample.changes()
    # A migration may have moved a secret, or derived a new value from it.
    mask.learn([sample.before, sample.after])
    report.say(f"Thread {sample.thread_id}{'' if changes else ', as stored'}:", depth)
    diff = [(sign, name, v) for name, *pair in changes for sign, v in zip("-+", pair, strict=True)]
    for sign, name, value in diff or [(" ", *item) for item in sample.before.items()]:
        if value is not MISSING:
            text = shortened(to_json(mask.field(name, value)).decode(), LONGEST_VALUE)
            report.say(f"{sign} {name}: {text}", depth + 1)
    before, after = mask.hide(sample.before), mask.hide(sample.after)
    return {"thread_id": sample.thread_id, "before": before, "after": after}


def crons_by_schema() -> dict[int, int]:
    return dict(Cron.objects.values_list("shape_id").annotate(Count("id")))


def _say_need(report: Report, code: Deployment, need: Need) -> dict[str, Any]:
    name = f"Migration {need.number}" + (f" of subgraph {need.subgraph!r}" if need.subgraph else "")
    users = ", ".join(counted(number, NOUNS[kind]) for kind, number in need.counts.items())
    report.say(f"{name} is needed by {users}." if users else f"{name} is not needed any more.", 1)
    effects = chain(code.effects, *code.effects_by_schema.values())
    erased = need.erased if any(each.scope == "global" for each in effects) else 0
    if erased:
        report.say(
            f"Warning: {counted(erased, 'effect')} of erased threads cannot be migrated. If it "
            "converts or adds a key field, removes a field or is a function, new calls under "
            "those global keys stop until `interlock state accept-erased` is run.",
            2,
        )
    counts = {kind: need.counts[kind] for kind in NOUNS} | {"erased_effects": erased}
    return {"number": need.number, "subgraph": need.subgraph, "is_needed": bool(users), **counts}


def _say_missing_graphs(report: Report) -> None:
    """The check still passes, since other workers may serve these graphs from another config."""
    strays = Thread.objects.exclude(graph_id__in=["", *deployments()]).values_list("graph_id")
    for name, threads in strays.annotate(Count("id")).order_by("graph_id"):
        report.say(f"{name}: not in this configuration, {counted(threads)}")
        report.graphs.append({"graph": name, "version": None, "threads": threads})
