"""Dismissing an action that was approved and not carried out."""

from consistency.approvals import updates as action_updates
from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid
from consistency.queue import status
from consistency.records.audit import log
from consistency.records.threads.rows import thread_if_exists
from consistency.unfinished.listed import close_unfinished


async def dismiss(action: int, by: str, reason: str) -> None:
    if not reason.strip():
        raise Invalid("Give a reason.")
    async with postgres.transaction():
        thread = await action_updates.thread_of(action)
        exists = thread and await thread_if_exists(thread, lock=True)
        if not (thread and exists and (names := await close_unfinished(thread, action))):
            raise Conflict("It has been carried out or dismissed since you opened this page.")
        detail = {"effects": list(filter(None, names)), "reason": reason.strip()}
        await log.record(by, "action.dismissed", f"action {action}", thread=thread, **detail)
        await status.advance(thread)
