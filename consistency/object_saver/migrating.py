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
from consistency.storage.objects.history import History, key_of, schema_row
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

    new, splitter = Segment(shapes=[schema_row(schema)]), BlobSplitter(history.blobs.keys())
    # Questions show the ids by which LangGraph now takes their answers.
    ids = {old: now for s in live.after for now, old in s.progress.get(ALIASES, {}).items()}
    for decoded in live.after:
        for write, value in decoded.writes:
            for question in value if write.channel == INTERRUPT else ():
                question.id = ids.get(question.id, question.id)
        progress = {key: value for key, value in decoded.progress.items() if key != ALIASES}
        record, writes = replace(decoded, progress=progress).stored(splitter, schema.id)
        parts: dict[str, Any] = {"record": record, "writes": writes, "overruled": []}
        new.add_step(replace(decoded.step, ns=decoded.ns, shape=schema.id, **parts))
    new.add_blobs(splitter)

    replaced = {(decoded.ns, decoded.step.record.checkpoint_id) for decoded in live.before}
    moves = live.moves

    def others(rows: list[Row]) -> list[Row]:
        kept = (row for row in rows if key_of(row) not in replaced)
        return [row | {"ns": moves.get(row["ns"], row["ns"])} for row in kept]

    old = history.whole()
    result = History(replace(old, checkpoints=others(old.checkpoints), writes=others(old.writes)))
    result.add(new)
    result.unrecorded = history.unrecorded
    return result


async def check_migratable(step: Step, graph: Graph, schema: GraphSchema) -> None:
    """Raise unless this earlier checkpoint, which a run may start from, can be migrated."""
    decoded = await decode_stored_step(step, graph, schema)
    if not decoded.route.migrates:
        return
    kinds = {field["channel"] for field in decoded.route.new.get("fields", {}).values()}
    if kinds.intersection(REPLAYED_CHANNELS):
        raise MigrationFailed(
            "This checkpoint is of an earlier version, and the graph has a field that is stored "
            "as a series of writes. It can be read in the thread's history, but not by its id."
        )
    live = LiveCheckpoints([decoded])
    live.migrate()
    live.check()
