"""What it takes to fit one thread to the deployed graph. Planning changes nothing."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

from consistency import payloads
from consistency.approvals.kinds import kind_of
from consistency.approvals.question import Question
from consistency.checkpoints.records import UnstorableField
from consistency.checkpoints.shapes import Shape
from consistency.checkpoints.sharing import Cutter
from consistency.graph import Graph
from consistency.runs.order import Order
from consistency.threads.searchable import searchable_state
from consistency.values.errors import UnreadableValue
from consistency.versions import orders
from consistency.versions.errors import MigrationFailed, SchemaDrift
from consistency.versions.frontier import Frontier, open_frontier
from consistency.versions.operations import is_same
from consistency.versions.rewrite import Contents, Rewrite
from consistency.versions.stage import Stage
from consistency.versions.stored import StoredThread


async def plan_for(
    stored: StoredThread, graph: Graph, shape: Shape, supplied: Collection[str] = ()
) -> Rewrite:
    """Raises `StateMismatch` if the thread cannot be run by this graph."""
    row = stored.row
    rewrite = Rewrite(row.id, row.stamp, Contents(shape.id, row.searchable))
    if stored.head is None:
        return rewrite
    try:
        frontier = await open_frontier(stored.head, row.namespaces, graph, shape)
        frontier.migrate()
        frontier.check(supplied)
        if frontier.migrates:
            rewrite.original = Contents(row.shape_id or stored.head.shape, row.searchable)
            rewrite.contents.searchable = searchable_state(frontier.after[0].state)
            for before, after in zip(frontier.before, frontier.after, strict=True):
                _add_stage(before, after, rewrite.original, rewrite.contents)
            _add_the_rest(stored, frontier, rewrite.original, rewrite.contents)
    except UnreadableValue as error:
        raise SchemaDrift(str(error)) from error
    except UnstorableField as error:
        raise MigrationFailed(f"The migrated state cannot be stored. In {error}") from error
    return rewrite


def _add_stage(before: Stage, after: Stage, original: Contents, contents: Contents) -> None:
    step = before.step
    cutter = Cutter(set(before.blobs))
    record, writes = after.stored(cutter, contents.shape)
    contents.add_step(after.ns, record, contents.shape, writes)
    original.add_step(step.ns, step.record, step.shape, [*step.writes, *step.overruled])
    contents.add_blobs(cutter)
    if after.ns != step.ns:
        contents.moves.append({"old": step.ns, "new": after.ns})
        original.moves.append({"old": after.ns, "new": step.ns})


def _add_the_rest(
    stored: StoredThread, frontier: Frontier, original: Contents, contents: Contents
) -> None:
    root = frontier.before[0]
    for action in stored.actions:
        asked = Question.load(action.question)
        question = orders.moved_question(asked, frontier)
        was, now = action.question, question.dump()
        if not payloads.are_same(was, now):
            # An operator who has the old value on screen must look again.
            revised = {"is_revised": not is_same(question.value, asked.value)}
            name = kind_of(question).name
            contents.actions.append(revised | {"was": was, "question": now, "name": name})
            original.actions.append(revised | {"was": now, "question": was, "name": action.name})
    for run in stored.runs:
        order = orders.with_answers_moved(Order.load(run.work_order), frontier)
        if not run.attempt and order.shape == original.shape:
            # Only now is the state at hand that its input was meant for. If that does not help,
            # the run will be refused by itself when its turn comes.
            with contextlib.suppress(MigrationFailed, SchemaDrift):
                order = orders.with_data_migrated(order, root.route, root.state)
                order = replace(order, shape=contents.shape)
        if not payloads.are_same(moved := order.dump(), run.work_order):
            contents.orders.append({"id": run.id, "work_order": moved})
            original.orders.append({"id": run.id, "work_order": run.work_order})
    for use in stored.effect_uses:
        if (position := orders.moved_position(use.position, root.route)) != use.position:
            contents.effect_uses.append({"id": use.id, "position": position})
            original.effect_uses.append({"id": use.id, "position": use.position})
