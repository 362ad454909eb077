"""An operator's word on an effect whose outcome is unknown."""

import uuid
from typing import Any

from consistency import payloads
from consistency.approvals.answers import check_schema
from consistency.connections import postgres
from consistency.effects.records import Happening, Status
from consistency.effects.unsettled import unsettled_effect
from consistency.refusals import Conflict, NotFound
from consistency.runs import status
from consistency.runs.models import Priority, RunStatus, Stop
from consistency.runs.retry import add_retry
from consistency.runs.rows import run_by_key
from consistency.threads.rows import thread_by_key

LOCK = """
SELECT status, settled_by, result_schema, EXISTS (
    SELECT FROM consistency_effectevent WHERE effect_id = effect.id AND what = 'unstorable'
) AS has_returned
FROM consistency_effect AS effect WHERE id = %(effect)s FOR NO KEY UPDATE
"""
LATE_RESULT = """
SELECT detail FROM consistency_effectevent
WHERE effect_id = %(effect)s AND is_late AND what = 'returned' ORDER BY id DESC LIMIT 1
"""
SETTLE = """
WITH effect AS (
    UPDATE consistency_effect
    SET status = %(status)s, result = %(result)s, settled_by = %(by)s, finished_at = now(),
        is_result_typed = %(is_typed)s,
        expires_at = CASE WHEN %(status)s = 'done' THEN now() + ttl END
    WHERE id = %(effect)s
), event AS (
    INSERT INTO consistency_effectevent (effect_id, sender, what, detail, by)
    VALUES (%(effect)s, %(sender)s, %(what)s, %(detail)s, %(by)s)
), use AS (
    UPDATE consistency_effectuse SET is_open = false WHERE effect_id = %(effect)s AND is_open
    RETURNING thread_id
)
SELECT DISTINCT thread_id FROM use ORDER BY 1
"""

# In place of a result: use the one that a fenced-out worker reported.
LATE: Any = object()


async def settle(
    effect_id: int, *, happened: bool, by: str, result: Any = None, comment: str = ""
) -> None:
    """Record the verdict, and carry on each run that failed for want of it."""
    async with postgres.transaction():
        effect = await postgres.fetch_one(LOCK, effect=effect_id)
        if effect is None:
            raise NotFound("There is no such effect.")
        if effect.status != Status.UNKNOWN:
            who = effect.settled_by
            raise Conflict(
                f"{who} has already settled this." if who else "Its outcome is not unknown."
            )
        late = await postgres.fetch_one(LATE_RESULT, effect=effect_id)
        if not happened and (late or effect.has_returned):
            raise Conflict("The call is on record as having returned, so the effect did happen.")
        if happened and result is LATE:
            if late is None:
                raise Conflict("No worker has reported a result.")
            payload = late.detail
        elif happened:
            check_schema(result, effect.result_schema, "It must be what the effect would return.")
            payload = payloads.dump(result)
        threads = await postgres.fetch(
            SETTLE,
            effect=effect_id,
            status=(Status.DONE if happened else Status.NOT_PERFORMED).value,
            result=payload if happened else None,
            is_typed=result is LATE,
            by=by,
            sender=uuid.uuid4(),
            what=(Happening.SETTLED_DONE if happened else Happening.SETTLED_NOT_DONE).value,
            detail=payloads.dump({"message": comment}),
        )
        for row in threads:
            await _carry_on(row.thread_id)


async def _carry_on(thread_key: int) -> None:
    thread = await thread_by_key(thread_key, lock=True)
    run = await run_by_key(thread.last_run)
    # A cancelled run stays stopped.
    has_failed = run.status == RunStatus.ERROR and run.stop not in (Stop.INTERRUPT, Stop.ROLLBACK)
    if has_failed and not await unsettled_effect(thread_key):
        await add_retry(thread, run, Priority.STARTED)
    await status.advance(thread_key)
