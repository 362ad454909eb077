"""SQL for unfinished effects: those that were approved, but not done when their turn stopped."""

from consistency.base.connections import postgres

# A condition on `due`. Another thread may have done an effect whose key is global.
IS_UNFINISHED = """due.closed_at IS NULL AND due.listed_at IS NOT NULL AND NOT EXISTS (
    SELECT FROM consistency_effect WHERE id = due.effect_id AND status = 'done'
)"""
UNFINISHED = f"FROM consistency_dueeffect AS due WHERE {IS_UNFINISHED}"
# A condition on `thread`.
HAS_UNFINISHED = f"EXISTS (SELECT {UNFINISHED} AND due.thread_id = thread.id)"
CLOSE = f"""
UPDATE consistency_dueeffect AS due SET closed_at = now()
WHERE thread_id = %(thread)s AND action_id = %(action)s AND {IS_UNFINISHED} RETURNING name
"""


async def close_unfinished(thread: int, action: int) -> list[str]:
    """Return the name of each effect that was closed, or "" where the name is not known."""
    return [row.name for row in await postgres.fetch(CLOSE, thread=thread, action=action)]
