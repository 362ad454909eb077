"""The actions that were approved and not carried out, and dismissing them."""

from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid
from consistency.queue import status
from consistency.records.audit import log
from consistency.records.threads.rows import thread_if_exists

# A condition on `due`. Another thread may have done an effect whose key is global.
IS_UNFINISHED = """due.closed_at IS NULL AND due.listed_at IS NOT NULL AND NOT EXISTS (
    SELECT FROM consistency_effect WHERE id = due.effect_id AND status = 'done'
)"""
UNFINISHED = f"FROM consistency_dueeffect AS due WHERE {IS_UNFINISHED}"
# A condition on `thread`.
HAS_UNFINISHED = f"EXISTS (SELECT {UNFINISHED} AND due.thread_id = thread.id)"
THREAD = "SELECT thread_id FROM consistency_pendingaction WHERE id = %(action)s"
DISMISS = f"""
UPDATE consistency_dueeffect AS due SET closed_at = now()
WHERE thread_id = %(thread)s AND action_id = %(action)s AND {IS_UNFINISHED} RETURNING name
"""


async def dismiss(action: int, by: str, reason: str) -> None:
    if not reason.strip():
        raise Invalid("Give a reason.")
    async with postgres.transaction():
        found = await postgres.fetch_one(THREAD, action=action)
        thread = found and await thread_if_exists(found.thread_id, lock=True)
        if not (
            thread and (rows := await postgres.fetch(DISMISS, thread=thread.id, action=action))
        ):
            raise Conflict("It has been carried out or dismissed since you opened this page.")
        detail = {"effects": [row.name for row in rows if row.name], "reason": reason.strip()}
        await log.record(by, "action.dismissed", f"action {action}", thread=thread.id, **detail)
        await status.advance(thread.id)
