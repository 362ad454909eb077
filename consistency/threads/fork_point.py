"""The first thing that a forking run stores: a copy of an old checkpoint, as the thread's head.

From there on it is a run like any other, also after a crash. The old checkpoint stays as it is,
since its other children replay deltas from it. Of its writes the copy has only a command's
update, so no answer or gate pass is used again. It lists the calls that it goes back over.
"""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from langgraph.checkpoint.base.id import uuid6
from langgraph.constants import START

from consistency.approvals.pauses import PASS
from consistency.checkpoints import steps
from consistency.checkpoints.commit import Change, commit
from consistency.checkpoints.origins import RAN_BEFORE, nodes_before
from consistency.checkpoints.records import Record, write_field
from consistency.checkpoints.shapes import Shape
from consistency.checkpoints.sharing import Cutter, pack
from consistency.checkpoints.steps import Step
from consistency.connections import postgres
from consistency.effects.history import fork_rewind
from consistency.effects.places import ORIGIN
from consistency.effects.rewind import REWIND
from consistency.graph import Graph
from consistency.langgraph_private import NULL_TASK_ID, PUSH
from consistency.locks.fence import Hold
from consistency.refusals import Conflict, NotFound
from consistency.runs.due import is_update
from consistency.values.errors import UnreadableValue
from consistency.versions.errors import SchemaDrift
from consistency.versions.frontier import Frontier
from consistency.versions.stage import Stage, nodes_seen_in, open_stage
from consistency.versions.tasks import ALIASES, Position

# By id alone, since a migration may have moved it to another namespace.
NAMESPACE_OF = """
SELECT ns FROM consistency_checkpoint WHERE thread_id = %(thread)s AND checkpoint_id = %(id)s
"""


async def path_to(thread: int, checkpoint_id: str) -> list[Step]:
    """The checkpoints of the graphs around this one, from the root down, and then itself."""
    inner = await _find(thread, checkpoint_id)
    parents = inner.record.metadata.get("parents", {})
    outer = [await _find(thread, each) for each in parents.values() if each != checkpoint_id]
    return [*sorted(outer, key=lambda step: len(step.ns)), inner]


async def store_fork_point(
    hold: Hold, checkpoint_id: str, graph: Graph, shape: Shape, supplied: list[str]
) -> None:
    """Raises `StateMismatch`, with nothing stored, if the old state cannot be made to fit."""
    path = [
        replace(
            step, writes=[w for w in step.writes if is_update(w.task_id, w.channel)], overruled=[]
        )
        for step in await path_to(hold.thread, checkpoint_id)
    ]
    try:
        frontier = Frontier([await open_stage(step, graph, shape) for step in path])
    except UnreadableValue as error:
        raise SchemaDrift(str(error)) from error
    frontier.migrate()
    frontier.check(supplied)

    rewind = await fork_rewind(path)
    change, cutter = Change(hold), Cutter({each for s in frontier.before for each in s.blobs})
    parents: dict[str, str] = {}
    task_ids: dict[str, str] = {}
    for stage in frontier.after:
        number = stage.position.step + 1
        at = Position(_moved(stage.ns, task_ids), str(uuid6(clock_seq=number)), number)
        record = await _copy_of(stage, at, dict(parents), cutter)
        if rewind and not at.ns:
            record.progress[REWIND] = rewind.stamp(hold.thread, at.checkpoint_id)
        place = {"ns": at.ns, "checkpoint_id": at.checkpoint_id}
        place |= {"run_id": hold.run_id}
        columns: dict[str, Any] = {**place, "shape": shape.id}
        # A parent is in the same namespace, and a subgraph's copy is in a new one.
        parent_id = "" if at.ns else stage.step.record.checkpoint_id
        change.checkpoints.append(
            (columns | {"parent_id": parent_id, "source": "fork"}, record.pack())
        )
        for idx, (write, value) in enumerate(stage.writes):
            # As the start's, so that a second attempt does not take it for the run's own command.
            task = {"task_id": NULL_TASK_ID, "task_path": "", "node": START, "idx": idx}
            packed = pack([cutter.cut(write_field(write.channel, value))])
            change.writes.append((columns | task | {"channel": write.channel}, packed))
        if stage is not frontier.after[-1]:
            # The fork is inside one of this graph's nodes, so that node has begun.
            task = {"task_id": PASS, "task_path": "", "node": "", "idx": 0, "channel": PASS}
            change.writes.append((columns | task, pack([cutter.cut(write_field(PASS, True))])))
        parents[at.ns] = at.checkpoint_id
        described = stage.route.new or nodes_seen_in(stage.progress)
        for old in stage.tasks:
            send = old.path[1] if old.path[0] == PUSH else None
            task_ids[old.id] = at.task(old.node, send, described).id
    change.blobs = [
        ({"digest": digest.hex()}, pack([pieces])) for digest, pieces in cutter.new_blobs.items()
    ]
    await commit(change)


async def _find(thread: int, checkpoint_id: str) -> Step:
    for row in await postgres.fetch(NAMESPACE_OF, thread=thread, id=checkpoint_id):
        for step in await steps.lineage(thread, row.ns, checkpoint_id):
            return step
    raise NotFound(f"Checkpoint {checkpoint_id} not found.")


def _moved(ns: str, task_ids: dict[str, str]) -> str:
    """A subgraph's namespace is named after the tasks around it, which now have other ids."""
    parts = [part.partition(":") for part in ns.split("|")]
    if any(old and old not in task_ids for _, _, old in parts):
        raise Conflict(
            "checkpoint: a subgraph that a `@task` calls cannot be forked. "
            "Fork from a checkpoint of the graph around it."
        )
    return "|".join(name + colon + task_ids.get(old, "") for name, colon, old in parts)


async def _copy_of(stage: Stage, at: Position, parents: dict[str, str], cutter: Cutter) -> Record:
    source = stage.step.record
    if stage.route.graph is None and source.deltas:
        raise Conflict(
            "checkpoint: this subgraph has a delta channel and is built inside its node, so it "
            "cannot be forked. Fork from a checkpoint of the graph around it."
        )
    values = stage.stored_values(cutter)
    progress = {
        key: value for key, value in stage.progress.items() if key not in (ALIASES, REWIND)
    } | {
        "ts": datetime.now(UTC).isoformat(),
        ORIGIN: [at.checkpoint_id, at.step],
        RAN_BEFORE: await nodes_before(stage.step),
    }
    # With no `run_id`, or LangGraph would take the run's input as already applied.
    metadata = {"source": "fork", "step": at.step, "parents": parents}
    return Record(
        at.checkpoint_id, progress, metadata | {"forked_from": source.checkpoint_id}, values
    )
