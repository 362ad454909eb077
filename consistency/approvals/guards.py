"""Keeping API clients from getting past a policy. The thread's row is locked."""

from consistency.approvals.actions import OpenAction
from consistency.approvals.decisions import Reply
from consistency.approvals.governance import Rules, is_governed
from consistency.connections import postgres
from consistency.refusals import Conflict, Forbidden
from consistency.runs.rows import NewRun
from consistency.threads.models import ThreadStatus
from consistency.threads.rows import ThreadRow
from consistency.values.errors import UnreadableValue

OTHER_GRAPH = """
SELECT graph_id FROM consistency_run
WHERE thread_id = %(thread)s AND finished_at IS NULL AND graph_id <> %(graph_id)s LIMIT 1
"""


async def refuse_steering(thread: ThreadRow, new: NewRun) -> None:
    """A client could otherwise jump past a question before it is ever asked."""
    other = thread.graph_id if thread.graph_id != new.graph_id else ""
    if not (other or new.goes_round_edges) and thread.status != ThreadStatus.BUSY:
        return
    if not (new.has_policy or await is_governed(new.graph_id)):
        return
    if new.goes_round_edges:
        raise Forbidden(
            f"The graph {new.graph_id} has approval policies, so no key may steer it: "
            "no goto, command update, state edit or lifted gate."
        )
    # Another graph, which may be steered, could prepare the state for this one.
    if other or await postgres.fetch(OTHER_GRAPH, thread=thread.id, graph_id=new.graph_id):
        raise Conflict(
            f"The graph {new.graph_id} has approval policies, so it does not share a thread "
            "with another graph. Use a new thread."
        )


async def refuse_governed(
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
    rules = await Rules.of(graph_id)
    for reply in replies:
        if reply.action.policies(rules, reply.answer):
            raise Forbidden(
                f"{reply.action.kind.name} is governed by a policy: only an operator can decide it."
            )
    # A run that merely joins a busy thread's queue waits there for the decision.
    only_queues = thread.status == ThreadStatus.BUSY and new.strategy in ("enqueue", "reject")
    if replies or only_queues:
        return
    for action in actions:
        if _is_governed(action, rules):
            raise Conflict(
                "The thread waits for an operator to decide an action that a policy governs. "
                "It takes no other run until then."
            )


def _is_governed(action: OpenAction, rules: Rules) -> bool:
    try:
        return bool(action.policies(rules))
    except UnreadableValue:
        return bool(rules.rows) or action.approvals_needed > 0
