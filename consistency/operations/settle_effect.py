"""An operator records whether an effect with an unknown outcome happened."""

import uuid
from typing import Any

from langgraph.graph import START

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, NotFound
from consistency.base.graph import description_at
from consistency.base.langgraph_internals.names import PREVIOUS
from consistency.effects import updates as effect_updates
from consistency.effects.records import Status
from consistency.effects.results import check_result
from consistency.effects.unsettled import unsettled_effect
from consistency.operations.runs.retry import add_retry
from consistency.queue import status
from consistency.records.audit import log
from consistency.records.runs.models import Priority, Run, RunStatus, Stop
from consistency.records.runs.rows import RunRow, run_by_key
from consistency.records.threads.rows import thread_by_key

LOCK = """
SELECT name, thread_id, provider_key, status, sender, settled_by, result_schema, EXISTS (
    SELECT FROM consistency_effectevent WHERE effect_id = effect.id AND what = 'unstorable'
) AS has_returned
FROM consistency_effect AS effect WHERE id = %(effect)s FOR NO KEY UPDATE
"""
LATE_RESULT = """
SELECT detail FROM consistency_effectevent
WHERE effect_id = %(effect)s AND is_late AND what = 'returned' ORDER BY id DESC LIMIT 1
"""
# The graph schema of the run's last step or, after a rollback, the graph's latest schema.
GRAPH_SCHEMA = """
SELECT node, description FROM consistency_effect AS effect
JOIN consistency_run AS run ON run.id = effect.run_id
JOIN consistency_graphshape AS shape USING (graph_id)
WHERE effect.id = %(effect)s AND kind = 'node'
ORDER BY shape.id = (
    SELECT shape_id FROM consistency_checkpoint WHERE thread_id = effect.thread_id AND ns = ''
    ORDER BY fence DESC LIMIT 1
) DESC, shape.created_at DESC LIMIT 1
"""

# In place of a result: use the one that a fenced-out worker reported.
LATE: Any = object()


async def settle(
    effect_id: int,
    *,
    happened: bool,
    by: str,
    result: Any = None,
    comment: str = "",
    seen_try: uuid.UUID | None = None,
) -> None:
    """Record the verdict, and retry each run that failed because the outcome was unknown.

    `seen_try` is the effect's `sender` as the operator saw it. If the effect has been tried again
    since, the verdict is refused.
    """
    async with postgres.transaction():
        effect = await postgres.fetch_one(LOCK, effect=effect_id)
        if effect is None:
            raise NotFound("There is no such effect.")
        if effect.status != Status.UNKNOWN:
            who = effect.settled_by
            raise Conflict(
                f"{who} has already settled this." if who else "Its outcome is not unknown."
            )
        if seen_try not in (None, effect.sender):
            raise Conflict("It has been tried again since you opened this page. Look again.")
        late = await postgres.fetch_one(LATE_RESULT, effect=effect_id)
        if not happened and (late or effect.has_returned):
            raise Conflict("The call is on record as having returned, so the effect did happen.")
        payload = None
        if happened and result is LATE:
            if late is None:
                raise Conflict("No worker has reported a result.")
            payload = late.detail
        elif happened:
            check_result(result, effect.result_schema, await state_fields(effect_id))
            payload = payloads.dump(result)
        threads = await effect_updates.settle(
            effect_id, payload, happened=happened, is_typed=result is LATE, by=by, comment=comment
        )
        await log.record(
            by,
            "effect.settled",
            f"effect {effect_id}",
            thread=effect.thread_id,
            name=effect.name,
            key=effect.provider_key,
            happened=happened,
            result="as a worker reported it" if result is LATE else result,
            comment=comment,
        )
        for thread in threads:
            await _retry_if_failed(thread)


async def state_fields(effect_id: int) -> dict[str, Any] | None:
    """The fields that a node's result may set, or None if the graph's schema does not say."""
    found = await postgres.fetch_one(GRAPH_SCHEMA, effect=effect_id)
    if found is None:
        return None
    subgraph, _, node = found.node.rpartition("|")
    schema = description_at(found.description, subgraph)
    if node not in schema.get("nodes", ()) or PREVIOUS in schema["fields"]:
        return None  # A graph that a node builds for itself, or one in the functional API.
    return {name: field for name, field in schema["fields"].items() if name != START} or None


def is_cancelled(run: Run | RunRow) -> bool:
    """A cancelled run stays stopped, however its effects are settled."""
    return run.stop in (Stop.INTERRUPT, Stop.ROLLBACK)


async def _retry_if_failed(thread_key: int) -> None:
    thread = await thread_by_key(thread_key, lock=True)
    assert thread.last_run  # The run that called the effect, or a later one.
    run = await run_by_key(thread.last_run)
    if run.status == RunStatus.RUNNING:
        # The run has just met the unknown outcome. It would fail later, and nothing would retry it.
        raise Conflict("A run that needs this effect is still ending. Try again in a moment.")
    has_failed = run.status == RunStatus.ERROR and not is_cancelled(run)
    if has_failed and not await unsettled_effect(thread_key):
        await add_retry(thread, run, Priority.STARTED)
    await status.advance(thread_key)
