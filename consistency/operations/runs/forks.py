"""Deciding whether a run that names a checkpoint forks its thread. The thread's row is locked."""

from consistency.approvals import guards
from consistency.approvals.gates import PASS
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Forbidden
from consistency.base.langgraph_internals.names import RESUME
from consistency.records.audit import log
from consistency.records.runs.rows import NewRun, RunRow, Start
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.models import ThreadStatus
from consistency.records.threads.rows import ThreadRow
from consistency.state.fork_point import path_to
from consistency.storage.checkpoints import queries
from consistency.storage.encoding.steps import Step

# This reads the pending writes, because a copied thread has those and has no decisions.
HAS_ANSWERS = f"""
SELECT FROM consistency_pendingwrite
WHERE thread_id = %(thread)s AND channel IN ('{RESUME}', '{PASS}') LIMIT 1
"""


async def place_run(thread: ThreadRow, new: NewRun, start: Start, *, is_answer: bool) -> None:
    """Set where the run starts in its spec. Naming the latest checkpoint changes nothing."""
    spec = new.spec
    path = await path_to(thread.id, start.checkpoint_id)
    # A subgraph with `checkpointer=True` outlasts the step of the graph that called it.
    is_latest = all([await _is_head(step) for step in (path if ":" in path[-1].ns else path[-1:])])
    is_busy = thread.status == ThreadStatus.BUSY
    # As in LangGraph, a run continues from an edit or fork point that has no later checkpoint.
    is_fresh = path[-1].record.metadata.get("source") in ("update", "fork")
    if is_latest and not is_busy and (is_fresh or not start.always_forks):
        if spec.edit and path[-1].ns:
            spec.edit["ns"] = path[-1].ns
        return
    if is_answer:
        raise Conflict(
            "checkpoint: only a question at the thread's latest checkpoint can be answered. "
            "To answer an earlier one anew, start a run from there with no command: it asks again."
        )
    if is_latest and is_busy and spec.input is None:
        raise Conflict("checkpoint: another run is already continuing from that checkpoint.")
    await guards.refuse_fork(new)
    if any(ns and ":" not in ns for ns in await queries.namespaces(thread.id)):
        raise Conflict(
            "checkpoint: the thread has a subgraph compiled with checkpointer=True, whose own "
            "memory a fork cannot turn back."
        )
    goes_on = spec.input is None and not start.may_reuse_answers
    if goes_on and await postgres.fetch(HAS_ANSWERS, thread=thread.id):
        raise Forbidden(
            "A fork with no input could act a second time on answers that this thread was given. "
            "Such a fork needs a key with the `steer` scope."
        )
    spec.fork = start.checkpoint_id


async def audit_going_back(by: str, run: RunRow, spec: RunSpec) -> None:
    subject = f"run {run.run_id}"
    if spec.fork:
        await log.record(by, "thread.forked", subject, thread=run.thread, at=spec.fork)
    if chosen := spec.repeat_effects:
        effects = "all" if chosen is True else chosen
        await log.record(by, "effects.repeated", subject, thread=run.thread, effects=effects)


async def _is_head(step: Step) -> bool:
    (head,) = await queries.newest(step.thread, step.ns, 1)
    return head.place == step.place
