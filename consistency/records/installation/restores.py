"""Keeping a restored database from acting on the outside world until an admin confirms it."""

from datetime import datetime

from consistency.base.connections import postgres
from consistency.base.eras import HELD_SINCE
from consistency.base.errors import Conflict
from consistency.records.audit import log

# A condition on a pending run. A run from before the restore may have been finished by the original
# database. A run with attempts was requeued here when it reached an effect.
IS_HELD = f"({HELD_SINCE} IS NOT NULL AND (attempt > 0 OR created_at < {HELD_SINCE}))"
HELD_RUN = f"SELECT FROM consistency_run WHERE id = %(run)s AND {IS_HELD}"
SET_HOLD = """
UPDATE consistency_installation
SET held_since = CASE WHEN %(is_held)s THEN now() END, written_by = pg_current_xact_id()::xid::text
WHERE id = 1 AND (held_since IS NOT NULL) <> %(is_held)s RETURNING id
"""
NOTHING_HELD = "Nothing is held: this database is not a restored copy, or has been confirmed."
HELD = (
    "This database is a restored copy. Effects, crons and notices are held until an admin has "
    "seen what is about to be sent, and confirms on the Restore page or with "
    "`interlock restore confirm`."
)


async def held_since() -> datetime | None:
    since: datetime | None = (await postgres.fetch_one(f"SELECT {HELD_SINCE} AS since")).since
    return since


async def is_held(run: int) -> bool:
    return bool(await postgres.fetch(HELD_RUN, run=run))


async def confirm(by: str, **about_to_send: int) -> None:
    if not await _set_hold(False, by, "restore.confirmed", **about_to_send):
        raise Conflict(NOTHING_HELD)


async def hold(by: str) -> None:
    """For a copy of Postgres's files, which from the inside looks the same as a failover."""
    await _set_hold(True, by, "restore.held")


async def _set_hold(is_held: bool, by: str, event: str, **detail: int) -> bool:
    await held_since()  # The first query of a restored database's era is what sets the hold.
    async with postgres.transaction():
        if has_changed := bool(await postgres.fetch(SET_HOLD, is_held=is_held)):
            await log.record(by, event, "the database", **detail)
    return has_changed
