"""Importing one thread. It is stored, checked and put in the inbox in one transaction."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from langgraph.types import StateSnapshot

from consistency.approvals.open_questions import OpenQuestions
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid, NotFound
from consistency.base.graph import Graph
from consistency.base.locks.fence import Fence
from consistency.operations.threads.exporting import Export
from consistency.queue import status
from consistency.records.audit import log
from consistency.records.graph_schemas import GraphSchema, record_schema
from consistency.records.principal import Principal
from consistency.records.runs import updates as run_updates
from consistency.records.runs.adding import add_run
from consistency.records.runs.models import Priority, RunStatus
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.rows import NewRun
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import create_thread, find_thread
from consistency.state.thread_state import ThreadState
from consistency.storage.archives import tables
from consistency.storage.checkpoints import queries
from consistency.storage.checkpoints.saver import FencedSaver
from consistency.storage.objects.format import Segment
from consistency.storage.objects.history import History, schema_row
from consistency.versions.migrate_thread import migrate_thread


async def is_imported(client: int, thread_id: str, head_id: str) -> bool:
    """Raises if the id is taken by a thread that lacks the source's last checkpoint."""
    try:
        thread = await find_thread(Principal(client), thread_id)
    except NotFound:
        return False
    if not head_id or await queries.lineage(thread.id, "", head_id, or_hidden=True):
        return True
    raise Conflict(
        "A thread with this id already exists, and lacks the source's last checkpoint. "
        "If the source has moved on since the import, delete the thread here and import again."
    )


async def import_thread(
    client: int,
    export: Export,
    graph: Graph,
    schema: GraphSchema,
    spec: RunSpec,
    by: str,
    check: Callable[[int], Awaitable[None]] | None = None,
) -> bool:
    """Return whether the thread waits for an answer. `spec` has the settings for its next run.

    No node runs. `check` is given the new thread before it is migrated, and raises to refuse it.
    """
    rows = _under_graph(export.rows, schema.graph_id)
    await record_schema(schema)
    await tables.record_schemas(rows)
    async with postgres.transaction():
        await tables.extend_idle_timeout()
        thread = await create_thread(client, export.thread_id, export.metadata)
        spec = replace(spec, **export.gates)
        run = await add_run(thread, NewRun(schema.graph_id, spec), Priority.QUEUED)
        written_by = History(rows).head_schema()
        number = await run_updates.start_import(
            run, written_by.id if written_by else None, export.created_at
        )
        fence, rows = Fence(thread.id, number, str(run.run_id)), _with_fences_below(number, rows)
        await tables.insert_rows(thread.id, rows)
        if _stored_bytes(await tables.read_rows(thread.id)) != _stored_bytes(rows):
            raise Invalid("It does not read back as it was written.")
        if check:
            await check(thread.id)
        await migrate_thread(fence, graph, schema, spec)
        snapshot = await ThreadState(graph, thread.id, thread.thread_id).current(subgraphs=True)
        asked = OpenQuestions(FencedSaver({thread.thread_id: fence}), thread.thread_id)
        await _recall_questions(asked, snapshot)
        questions = asked.waiting_in(snapshot) if snapshot.tasks else []
        outcome = Outcome(status=RunStatus.SUCCESS, questions=questions, values=snapshot.values)
        await status.finish(fence, run.id, replace(outcome, is_at_rest=not snapshot.tasks))
        await log.record(by, "thread.imported", f"thread {thread.id}", thread=thread.id)
    return bool(questions)


async def _recall_questions(asked: OpenQuestions, snapshot: StateSnapshot) -> None:
    """Innermost first, which is the order in which they were saved."""
    for task in snapshot.tasks:
        if isinstance(task.state, StateSnapshot):
            await _recall_questions(asked, task.state)
    if snapshot.tasks:
        await asked.recall(snapshot.config)


def _under_graph(rows: Segment, graph_id: str) -> Segment:
    """A schema's id depends on its graph's name, which may differ from the name in the export."""
    shapes = {row["id"]: GraphSchema.of(graph_id, row["description"]) for row in rows.shapes}
    ids = {old: schema.id for old, schema in shapes.items()}
    checkpoints, writes = (
        [row | {"shape_id": ids.get(row["shape_id"])} for row in part]
        for part in (rows.checkpoints, rows.writes)
    )
    return Segment(checkpoints, writes, rows.blobs, list(map(schema_row, shapes.values())))


def _with_fences_below(fence: int, rows: Segment) -> Segment:
    """Renumber another database's fences to below `fence`, so that new steps sort after them."""
    top = max((row["fence"] for row in (*rows.checkpoints, *rows.writes)), default=0)
    checkpoints, writes = (
        [row | {"fence": row["fence"] - top + fence - 1} for row in part]
        for part in (rows.checkpoints, rows.writes)
    )
    return replace(rows, checkpoints=checkpoints, writes=writes)


def _stored_bytes(rows: Segment) -> list[list[tuple[bytes, bytes]]]:
    parts = rows.checkpoints, rows.writes, rows.blobs
    return [sorted((row["data"], row["refs"]) for row in part) for part in parts]
