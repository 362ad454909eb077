"""Applies a `versioned` graph's migrations to a history, in memory."""

from dataclasses import replace
from typing import Any

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.names import INTERRUPT, REPLAYED_CHANNELS
from consistency.base.langgraph_internals.task_ids import ALIASES
from consistency.records.graph_schemas import GraphSchema
from consistency.schemas.errors import MigrationFailed
from consistency.storage.encoding.blobs import BlobSplitter
from consistency.storage.encoding.steps import Step
from consistency.storage.objects.format import Row, Segment
from consistency.storage.objects.history import History, key_of, shape_row
from consistency.versions.decoded_step import decode_stored_step
from consistency.versions.live_checkpoints import LiveCheckpoints, open_live_checkpoints


async def migrated(history: History, graph: Graph, schema: GraphSchema) -> History:
    """Return `history` itself if there is nothing to do. Checkpoints keep their ids."""
    head = history.step("", history.head_id())
    if head is None or (await history.schema_of(head) or schema).generation == schema.generation:
        return history
    namespaces = [ns for ns in await history.namespaces(0) if ns]
    live = await open_live_checkpoints(head, namespaces, graph, schema)
    live.migrate()
    live.check()

    new, splitter = Segment(shapes=[shape_row(schema)]), BlobSplitter(history.blobs.keys())
    # Questions show the ids by which LangGraph now takes their answers.
    ids = {old: now for s in live.after for now, old in s.progress.get(ALIASES, {}).items()}
    for stage in live.after:
        for write, value in stage.writes:
            for question in value if write.channel == INTERRUPT else ():
                question.id = ids.get(question.id, question.id)
        progress = {key: value for key, value in stage.progress.items() if key != ALIASES}
        record, writes = replace(stage, progress=progress).stored(splitter, schema.id)
        parts: dict[str, Any] = {"record": record, "writes": writes, "overruled": []}
        new.add_step(replace(stage.step, ns=stage.ns, shape=schema.id, **parts))
    new.add_blobs(splitter)

    replaced = {(stage.ns, stage.step.record.checkpoint_id) for stage in live.before}
    moves = live.moves

    def others(rows: list[Row]) -> list[Row]:
        kept = (row for row in rows if key_of(row) not in replaced)
        return [row | {"ns": moves.get(row["ns"], row["ns"])} for row in kept]

    old = history.whole()
    result = History(replace(old, checkpoints=others(old.checkpoints), writes=others(old.writes)))
    result.add(new)
    result.unrecorded = history.unrecorded
    return result


async def refuse_unfit(step: Step, graph: Graph, schema: GraphSchema) -> None:
    """For an earlier checkpoint that a run may start from."""
    stage = await decode_stored_step(step, graph, schema)
    if not stage.route.migrates:
        return
    kinds = {field["channel"] for field in stage.route.new.get("fields", {}).values()}
    if kinds.intersection(REPLAYED_CHANNELS):
        raise MigrationFailed(
            "This checkpoint is of an earlier version, and the graph has a field that is stored "
            "as a series of writes. It can be read in the thread's history, but not by its id."
        )
    live = LiveCheckpoints([stage])
    live.migrate()
    live.check()
