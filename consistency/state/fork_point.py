"""Starts a fork by storing a copy of an old checkpoint as the thread's latest.

After that the fork is an ordinary run, also after a crash. The old checkpoint stays unchanged,
since its other children replay delta channels from it. Of its pending writes, only a command's
update is copied, so no answer or gate approval is used twice. The copy lists the effect calls that
the fork goes back over.
"""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from langgraph.checkpoint.base.id import uuid6
from langgraph.constants import START

from consistency.approvals.gates import PASS
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, NotFound
from consistency.base.graph import Graph
from consistency.base.langgraph_internals.due_nodes import is_update
from consistency.base.langgraph_internals.names import NULL_TASK_ID
from consistency.base.langgraph_internals.namespaces import with_task_ids
from consistency.base.langgraph_internals.task_ids import ALIASES, Position
from consistency.base.locks.fence import Fence
from consistency.base.values.errors import UnreadableValue
from consistency.effects.history import fork_rewind
from consistency.effects.places import ORIGIN
from consistency.effects.rewind import REWIND
from consistency.records.graph_schemas import GraphSchema
from consistency.schemas.errors import SchemaDrift
from consistency.storage.checkpoints import queries
from consistency.storage.checkpoints.commit import Commit, commit
from consistency.storage.checkpoints.origins import RAN_BEFORE, nodes_before
from consistency.storage.encoding.blobs import BlobSplitter, pack
from consistency.storage.encoding.records import CheckpointRecord, write_field
from consistency.storage.encoding.steps import Step
from consistency.versions.decoded_step import DecodedStep, decode_stored_step, nodes_seen_in
from consistency.versions.live_checkpoints import LiveCheckpoints

# By id alone, since a migration may have moved it to another namespace.
NAMESPACE_OF = """
SELECT ns FROM consistency_checkpoint WHERE thread_id = %(thread)s AND checkpoint_id = %(id)s
"""


async def path_to(thread: int, checkpoint_id: str) -> list[Step]:
    """The checkpoint, preceded by the checkpoints of the graphs around it, from the root down."""
    inner = await _find(thread, checkpoint_id)
    parents = inner.record.metadata.get("parents", {})
    outer = [await _find(thread, each) for each in parents.values() if each != checkpoint_id]
    return [*sorted(outer, key=lambda step: len(step.ns)), inner]


async def store_fork_point(
    fence: Fence, checkpoint_id: str, graph: Graph, schema: GraphSchema, supplied: list[str]
) -> None:
    """Raises `StateMismatch`, with nothing stored, if the old state cannot be made to fit."""
    path = [
        replace(
            step, writes=[w for w in step.writes if is_update(w.task_id, w.channel)], overruled=[]
        )
        for step in await path_to(fence.thread, checkpoint_id)
    ]
    try:
        live = LiveCheckpoints([await decode_stored_step(step, graph, schema) for step in path])
    except UnreadableValue as error:
        raise SchemaDrift(str(error)) from error
    live.migrate()
    live.check(supplied)

    rewind = await fork_rewind(path)
    change, splitter = Commit(fence), BlobSplitter({each for s in live.before for each in s.blobs})
    parents: dict[str, str] = {}
    task_ids: dict[str, str] = {}
    for decoded in live.after:
        number = decoded.position.step + 1
        at = Position(_moved(decoded.ns, task_ids), str(uuid6(clock_seq=number)), number)
        record = await _copy_of(decoded, at, dict(parents), splitter)
        if rewind and not at.ns:
            record.progress[REWIND] = rewind.stamp(fence.thread, at.checkpoint_id)
        place = {"ns": at.ns, "checkpoint_id": at.checkpoint_id}
        columns: dict[str, Any] = {**place, "run_id": fence.run_id, "shape": schema.id}
        # A parent must be in the same namespace, so a subgraph's copy, in a new one, has none.
        parent_id = "" if at.ns else decoded.step.record.checkpoint_id
        change.checkpoints.append(
            (columns | {"parent_id": parent_id, "source": "fork"}, record.pack())
        )
        for idx, (write, value) in enumerate(decoded.writes):
            # Attributed to START, so that a second attempt does not mistake it for its own command.
            task = {"task_id": NULL_TASK_ID, "task_path": "", "node": START, "idx": idx}
            packed = pack([splitter.cut(write_field(write.channel, value))])
            change.writes.append((columns | task | {"channel": write.channel}, packed))
        if decoded is not live.after[-1]:
            # The fork is inside a node of this graph, so a gate before that node counts as passed.
            task = {"task_id": PASS, "task_path": "", "node": "", "idx": 0, "channel": PASS}
            change.writes.append((columns | task, pack([splitter.cut(write_field(PASS, True))])))
        parents[at.ns] = at.checkpoint_id
        described = decoded.route.new or nodes_seen_in(decoded.progress)
        for old in decoded.tasks:
            task_ids[old.id] = at.task(old.node, old.send, described).id
    change.blobs = splitter.new_blobs
    await commit(change)


async def _find(thread: int, checkpoint_id: str) -> Step:
    for row in await postgres.fetch(NAMESPACE_OF, thread=thread, id=checkpoint_id):
        for step in await queries.lineage(thread, row.ns, checkpoint_id):
            return step
    raise NotFound(f"Checkpoint {checkpoint_id} not found.")


def _moved(ns: str, task_ids: dict[str, str]) -> str:
    """A subgraph's namespace is named after the tasks around it, which now have other ids."""
    try:
        return with_task_ids(ns, task_ids)
    except KeyError:
        raise Conflict(
            "checkpoint: a subgraph that a `@task` calls cannot be forked. "
            "Fork from a checkpoint of the graph around it."
        ) from None


async def _copy_of(
    decoded: DecodedStep, at: Position, parents: dict[str, str], splitter: BlobSplitter
) -> CheckpointRecord:
    source = decoded.step.record
    if decoded.route.graph is None and source.deltas:
        raise Conflict(
            "checkpoint: this subgraph has a delta channel and is built inside its node, so it "
            "cannot be forked. Fork from a checkpoint of the graph around it."
        )
    values = decoded.stored_values(splitter)
    progress = {
        key: value for key, value in decoded.progress.items() if key not in (ALIASES, REWIND)
    } | {
        "ts": datetime.now(UTC).isoformat(),
        ORIGIN: [at.checkpoint_id, at.step],
        RAN_BEFORE: await nodes_before(decoded.step),
    }
    # With no `run_id`, or LangGraph would take the run's input as already applied.
    metadata = {"source": "fork", "step": at.step, "parents": parents}
    return CheckpointRecord(
        at.checkpoint_id, progress, metadata | {"forked_from": source.checkpoint_id}, values
    )
