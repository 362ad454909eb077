"""Applies a `versioned` graph's migrations to a history, in memory."""

from dataclasses import replace
from typing import Any

from consistency.checkpoints.shapes import Shape
from consistency.checkpoints.sharing import Cutter
from consistency.checkpoints.steps import Step
from consistency.graph import Graph
from consistency.langgraph_private import INTERRUPT
from consistency.objects.format import Row, Segment
from consistency.objects.history import History, key_of, shape_row
from consistency.versions.errors import MigrationFailed
from consistency.versions.frontier import Frontier, open_frontier
from consistency.versions.stage import open_stage
from consistency.versions.tasks import ALIASES


async def migrated(history: History, graph: Graph, shape: Shape) -> History:
    """Return `history` itself if there is nothing to do. Checkpoints keep their ids."""
    head = history.step("", history.head_id())
    if head is None or (await history.shape_of(head) or shape).generation == shape.generation:
        return history
    namespaces = [ns for ns in await history.namespaces(0) if ns]
    frontier = await open_frontier(head, namespaces, graph, shape)
    frontier.migrate()
    frontier.check()

    new, cutter = Segment(shapes=[shape_row(shape)]), Cutter(history.blobs.keys())
    # Questions show the ids by which LangGraph now takes their answers.
    ids = {old: now for s in frontier.after for now, old in s.progress.get(ALIASES, {}).items()}
    for stage in frontier.after:
        for write, value in stage.writes:
            for question in value if write.channel == INTERRUPT else ():
                question.id = ids.get(question.id, question.id)
        progress = {key: value for key, value in stage.progress.items() if key != ALIASES}
        record, writes = replace(stage, progress=progress).stored(cutter, shape.id)
        parts: dict[str, Any] = {"record": record, "writes": writes, "overruled": []}
        new.add_step(replace(stage.step, ns=stage.ns, shape=shape.id, **parts))
    new.add_blobs(cutter)

    replaced = {(stage.ns, stage.step.record.checkpoint_id) for stage in frontier.before}
    moves = frontier.moves

    def others(rows: list[Row]) -> list[Row]:
        kept = (row for row in rows if key_of(row) not in replaced)
        return [row | {"ns": moves.get(row["ns"], row["ns"])} for row in kept]

    old = history.whole()
    result = History(replace(old, checkpoints=others(old.checkpoints), writes=others(old.writes)))
    result.add(new)
    result.unrecorded = history.unrecorded
    return result


async def refuse_unfit(step: Step, graph: Graph, shape: Shape) -> None:
    """For an earlier checkpoint that a run may start from."""
    stage = await open_stage(step, graph, shape)
    if not stage.route.migrates:
        return
    kinds = {field["channel"] for field in stage.route.new.get("fields", {}).values()}
    if kinds & {"DeltaChannel", "TranscriptChannel"}:
        raise MigrationFailed(
            "This checkpoint is of an earlier version, and the graph has a field that is stored "
            "as a series of writes. It can be read in the thread's history, but not by its id."
        )
    frontier = Frontier([stage])
    frontier.migrate()
    frontier.check()
