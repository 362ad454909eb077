"""A dry run: migrates real threads in memory, and counts the outcomes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from consistency.base.values.errors import UnreadableValue
from consistency.records.graph_schemas import load_schema
from consistency.schemas.errors import StateMismatch
from consistency.versions.decoded_step import decode_step
from consistency.versions.live_checkpoints import open_live_checkpoints
from consistency.versions.operations import MISSING, is_same
from consistency.versions.route import unmigrated_route
from consistency.versions.sweep import Code, Trial, next_batch

# These bound the memory used, since a migration's error may differ from thread to thread.
MOST_CAUSES, EXAMPLES = 100, 10
OTHER_CAUSES = ("StateMismatch", "Other causes.")


@dataclass
class Sample:
    """One thread's root state before and after. `after` is None if the migration failed."""

    thread: int
    thread_id: str
    before: dict[str, Any]
    after: dict[str, Any] | None

    def changes(self) -> list[tuple[str, Any, Any]]:
        """Each field that differs, with `MISSING` on the side that lacks it."""
        after = self.before if self.after is None else self.after
        pairs = [
            (k, self.before.get(k, MISSING), after.get(k, MISSING)) for k in self.before | after
        ]
        return [(name, old, new) for name, old, new in pairs if not is_same(old, new)]


@dataclass
class Cause:
    error: str
    message: str
    # The primary key of the first thread that failed this way.
    first: int
    threads: int = 0
    examples: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)


@dataclass
class Rehearsal:
    fine: int = 0
    causes: dict[tuple[str, str], Cause] = field(default_factory=dict)
    # Samples of successful migrations, by the id of the stored schema.
    samples: dict[int | None, list[Sample]] = field(default_factory=dict)

    @property
    def failed(self) -> int:
        return sum(cause.threads for cause in self.causes.values())


async def rehearse(
    code: Code, shapes: list[int], samples: int, progress: Callable[[int], None] = lambda _: None
) -> Rehearsal:
    report, after = Rehearsal(), 0
    while trials := await next_batch(code, shapes, after):
        for trial in trials:
            await _count(report, trial, code, samples)
        after = trials[-1].stored.row.id
        progress(report.fine + report.failed)
    return report


async def _count(report: Rehearsal, trial: Trial, code: Code, wanted: int) -> None:
    result, row = trial.result, trial.stored.row
    if isinstance(result, StateMismatch):
        key = (type(result).__name__, str(result))
        if key not in report.causes and len(report.causes) >= MOST_CAUSES:
            key = OTHER_CAUSES
        cause = report.causes.setdefault(key, Cause(*key, row.id))
        cause.threads += 1
        cause.examples = [*cause.examples, row.thread_id][:EXAMPLES]
        samples = cause.samples
    else:
        report.fine += 1
        if not result.original:
            return
        samples = report.samples.setdefault(row.shape_id, [])
    if len(samples) < wanted and (sample := await sample_of(code, trial)):
        samples.append(sample)


async def sample_of(code: Code, trial: Trial) -> Sample | None:
    stored, schema = trial.stored, trial.schema
    if not (stored.head and schema):
        return None
    async with code.for_thread(stored.row) as graph:
        written_by = await load_schema(stored.head.shape or schema.id)
        route = unmigrated_route(graph, written_by, schema, "")
        try:
            decoded = await decode_step(stored.head, route)
        except UnreadableValue:
            return None
        sample = Sample(stored.row.id, stored.row.thread_id, decoded.state, None)
        # The trial has already reported any error that is raised here.
        with contextlib.suppress(Exception):
            live = await open_live_checkpoints(stored.head, stored.row.namespaces, graph, schema)
            live.migrate()
            sample.before, sample.after = live.before[0].state, live.after[0].state
    return sample
