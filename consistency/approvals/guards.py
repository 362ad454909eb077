"""Keeps API clients from getting past a policy. The caller must hold the thread's row lock."""

from collections.abc import Collection

from consistency.approvals.actions import OpenAction
from consistency.approvals.governance import IS_GOVERNED, is_governed
from consistency.approvals.replies import Reply
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Forbidden
from consistency.base.values.errors import UnreadableValue
from consistency.records.runs.rows import NewRun
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.models import ThreadStatus
from consistency.records.threads.rows import ThreadRow

QUEUED_GRAPHS = """
SELECT DISTINCT graph_id FROM consistency_run WHERE thread_id = %(thread)s AND finished_at IS NULL
"""
# The specs of the run that wrote the thread's state, then of the last run, which may have written
# none.
TURN = f"""
SELECT EXISTS ({IS_GOVERNED}) AS is_governed, ARRAY(
    SELECT work_order FROM consistency_run WHERE id = ANY(ARRAY[%(last_run)s::bigint, (
        SELECT id FROM consistency_run WHERE run_id = (
            SELECT nullif(run_id, '')::uuid FROM consistency_checkpoint
            WHERE thread_id = %(thread)s AND ns = '' AND NOT is_hidden
            ORDER BY fence DESC, checkpoint_id DESC LIMIT 1
        )
    )]) ORDER BY id
) AS specs
"""
TURN_SETTINGS = ("assistant_id", "config", "context", "interrupt_before", "interrupt_after")


async def refuse_steering(new: NewRun) -> None:
    """A client could otherwise jump past a question before it is ever asked."""
    if new.goes_round_edges and await _has_policies(new):
        raise Forbidden(
            f"The graph {new.graph_id} has approval policies, so no key may steer it: "
            "no goto, command update, state edit or lifted gate."
        )


async def refuse_sharing(thread: ThreadRow, new: NewRun, with_policy: Collection[str]) -> None:
    """A client could steer another graph to prepare the state for a graph that has policies."""
    queued = await postgres.fetch(QUEUED_GRAPHS, thread=thread.id) if thread.head_run else []
    graphs = {thread.graph_id, new.graph_id, *(row.graph_id for row in queued)} - {""}
    for graph_id in sorted(graphs) if len(graphs) > 1 else ():
        if graph_id in with_policy or await is_governed(graph_id):
            raise Conflict(
                f"The graph {graph_id} has approval policies, so it does not share a thread "
                "with another graph. Use a new thread."
            )


async def join_turn(thread: ThreadRow, new: NewRun, *, is_answer: bool) -> None:
    """A run with no input continues a turn, and inherits the turn's requesters.

    Under policies it inherits the turn's settings too. Nodes read those, so other settings could
    change what an approval leads to, or remove a gate.
    """
    turn = await postgres.fetch_one(
        TURN, thread=thread.id, last_run=thread.last_run, graph_id=new.graph_id
    )
    specs, spec = list(map(RunSpec.load, turn.specs)), new.spec
    spec.requesters = sorted({each for one in (spec, *specs) for each in one.requesters})
    if not (new.has_policy or turn.is_governed):
        return
    if not is_answer and (new.delay or thread.status == ThreadStatus.BUSY):
        raise Conflict(
            f"The graph {new.graph_id} has approval policies, so a run with no input cannot be "
            "queued or delayed: it might carry on another turn."
        )
    for name in TURN_SETTINGS if specs else ():
        kept = getattr(specs[0], name)
        # The turn's assistant may have been given a new version since.
        preset = getattr(new.preset, name) if name != "assistant_id" else None
        if getattr(spec, name) not in (None, {}, kept, preset):
            raise Conflict(
                f"The graph {new.graph_id} has approval policies, so `{name}` cannot change "
                "during a turn. Leave it out, and the turn's own is used."
            )
        setattr(spec, name, kept)


def refuse_governed(
    thread: ThreadRow, actions: list[OpenAction], new: NewRun, replies: list[Reply]
) -> None:
    """While a governed action waits, a client may only answer the thread's other questions."""
    if not actions:
        return
    graph_id = actions[0].graph_id
    if replies and graph_id != new.graph_id:
        raise Conflict(
            f"The question was asked by the graph {graph_id}, so only it can be resumed."
        )
    for reply in replies:
        if reply.action.policies(reply.answer):
            raise Forbidden(
                f"{reply.action.kind.name} is governed by a policy: only an operator can decide it."
            )
    # A run that merely joins a busy thread's queue waits there for the decision.
    only_queues = thread.status == ThreadStatus.BUSY and new.strategy in ("enqueue", "reject")
    if not (replies or only_queues):
        refuse_while_governed(actions)


def refuse_while_governed(actions: list[OpenAction]) -> None:
    if any(map(_is_governed, actions)):
        raise Conflict(
            "The thread waits for an operator to decide an action that a policy governs. "
            "It takes no other run, and cannot be deleted, until then."
        )


async def refuse_fork(new: NewRun) -> None:
    """An old checkpoint may hold an approval's result, on which a fork would act again."""
    if await _has_policies(new):
        raise Conflict(
            f"The graph {new.graph_id} has approval policies, so a turn cannot be forked or "
            "copied: a run starts only from its thread's latest checkpoint."
        )


def _is_governed(action: OpenAction) -> bool:
    try:
        return bool(action.policies())
    except UnreadableValue:
        return bool(action.rules.rows) or action.approvals_needed > 0


async def _has_policies(new: NewRun) -> bool:
    return new.has_policy or await is_governed(new.graph_id)
