"""Adds the nodes' names to LangGraph's error about parallel writes, which names only the field."""

from langgraph.errors import InvalidUpdateError

from consistency.base.connections import postgres
from consistency.base.langgraph_internals.error_texts import conflicting_field

WRITERS = """
SELECT array_agg(node ORDER BY task_path) AS nodes FROM (
    SELECT DISTINCT checkpoint_id, task_id, task_path, node FROM consistency_pendingwrite
    WHERE thread_id = %(thread)s AND channel = %(field)s AND task_path <> ''
) AS writer
GROUP BY checkpoint_id HAVING count(*) > 1 ORDER BY checkpoint_id DESC LIMIT 1
"""


async def with_writers_named(error: InvalidUpdateError, thread: int) -> InvalidUpdateError:
    field = conflicting_field(error)
    found = field and await postgres.fetch_one(WRITERS, thread=thread, field=field)
    if not found:
        return error
    nodes = [repr(node) for node in dict.fromkeys(found.nodes)]
    writers = f"Nodes {' and '.join(nodes)}" if nodes[1:] else f"Several tasks of node {nodes[0]}"
    return InvalidUpdateError(
        f"{writers} wrote {field!r} in the same step, and it has no reducer to merge them. "
        "Give the field a reducer and retry the run, or edit the state, or start a new turn."
    )
