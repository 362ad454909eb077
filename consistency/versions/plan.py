"""Plans the rewrite that fits one thread to the deployed graph. Planning stores nothing."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

from consistency.approvals.kinds import kind_of
from consistency.base import payloads
from consistency.base.graph import Graph
from consistency.base.values.errors import UnreadableValue
from consistency.records.graph_schemas import GraphSchema
from consistency.records.question import Question
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.searchable import searchable_state
from consistency.schemas.errors import MigrationFailed, SchemaDrift
from consistency.storage.encoding.blobs import BlobSplitter
from consistency.storage.encoding.records import UnstorableField
from consistency.versions import migrate_specs
from consistency.versions.decoded_step import DecodedStep
from consistency.versions.live_checkpoints import LiveCheckpoints, open_live_checkpoints
from consistency.versions.operations import is_same
from consistency.versions.rewrite import Contents, Rewrite
from consistency.versions.stored import StoredThread


async def plan_for(
    stored: StoredThread, graph: Graph, schema: GraphSchema, supplied: Collection[str] = ()
) -> Rewrite:
    """Raises `StateMismatch` if the thread cannot be run by this graph."""
    row = stored.row
    rewrite = Rewrite(row.id, row.stamp, Contents(schema.id, row.searchable))
    if stored.head is None:
        return rewrite
    try:
        live = await open_live_checkpoints(stored.head, row.namespaces, graph, schema)
        live.migrate()
        live.check(supplied)
        if live.migrates:
            rewrite.original = Contents(row.shape_id or stored.head.shape, row.searchable)
            rewrite.contents.searchable = searchable_state(live.after[0].state)
            for before, after in zip(live.before, live.after, strict=True):
                _add_step(before, after, rewrite.original, rewrite.contents)
            _add_related_rows(stored, live, rewrite.original, rewrite.contents)
    except UnreadableValue as error:
        raise SchemaDrift(str(error)) from error
    except UnstorableField as error:
        raise MigrationFailed(f"The migrated state cannot be stored. In {error}") from error
    return rewrite


def _add_step(
    before: DecodedStep, after: DecodedStep, original: Contents, contents: Contents
) -> None:
    step = before.step
    splitter = BlobSplitter(set(before.blobs))
    record, writes = after.stored(splitter, contents.shape)
    contents.add_step(after.ns, record, contents.shape, writes)
    original.add_step(step.ns, step.record, step.shape, [*step.writes, *step.overruled])
    contents.add_blobs(splitter)
    if after.ns != step.ns:
        contents.moves.append({"old": step.ns, "new": after.ns})
        original.moves.append({"old": after.ns, "new": step.ns})


def _add_related_rows(
    stored: StoredThread, live: LiveCheckpoints, original: Contents, contents: Contents
) -> None:
    root = live.before[0]
    for action in stored.actions:
        asked = Question.load(action.question)
        question = migrate_specs.moved_question(asked, live)
        was, now = action.question, question.dump()
        if not payloads.are_same(was, now):
            # An operator who has the old value on screen must look again.
            revised = {"is_revised": not is_same(question.value, asked.value)}
            name = kind_of(question).name
            contents.actions.append(revised | {"was": was, "question": now, "name": name})
            original.actions.append(revised | {"was": now, "question": was, "name": action.name})
    for run in stored.runs:
        spec = migrate_specs.with_answers_moved(RunSpec.load(run.work_order), live)
        if not run.attempt and spec.shape == original.shape:
            # Migrate a queued run's input now, while the old state that it was meant for is known.
            # If that fails, only that run is refused, when it starts.
            with contextlib.suppress(MigrationFailed, SchemaDrift):
                spec = migrate_specs.with_data_migrated(spec, root.route, root.state)
                spec = replace(spec, shape=contents.shape)
        if not payloads.are_same(moved := spec.dump(), run.work_order):
            contents.orders.append({"id": run.id, "work_order": moved})
            original.orders.append({"id": run.id, "work_order": run.work_order})
    for use in stored.effect_uses:
        if (position := migrate_specs.moved_position(use.position, root.route)) != use.position:
            contents.effect_uses.append({"id": use.id, "position": position})
            original.effect_uses.append({"id": use.id, "position": use.position})
