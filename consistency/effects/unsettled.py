"""Effects that a run leaves with no outcome. They block its thread until they are settled."""

from consistency.base.connections import postgres
from consistency.base.errors import Conflict
from consistency.records.threads.blockers import FIRST_UNKNOWN, OPEN_EFFECTS

GIVE_UP = """
UPDATE consistency_effect SET status = 'unknown' WHERE status = 'started' AND id = ANY(ARRAY(
    SELECT effect_id FROM consistency_effectuse WHERE thread_id = %(thread)s AND is_open
))
"""


async def unsettled_effect(thread: int) -> str | None:
    """The name of an effect with an unknown outcome that blocks the thread, if any."""
    effect = await postgres.fetch_one(FIRST_UNKNOWN, thread=thread)
    return effect and str(effect.name)


async def give_up_on_open_effects(thread: int) -> str | None:
    """Mark the ending run's unfinished effects as unknown, and return the name of one."""
    if not await postgres.fetch(OPEN_EFFECTS, thread=thread):
        return None
    await postgres.fetch(GIVE_UP, thread=thread)
    return await unsettled_effect(thread)


async def refuse_if_unsettled(thread: int) -> None:
    if name := await unsettled_effect(thread):
        raise Conflict(
            f"The outcome of {name} is unknown. "
            "The thread takes no runs until an operator settles it in the effect ledger."
        )
