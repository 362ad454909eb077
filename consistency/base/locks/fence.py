"""The fencing token: a number, unique across all threads, that every write must still match.

A failover can keep a run's fence and lose steps that the run stored under it. So each write also
names its era (see `eras.py`). In a later era, Postgres refuses the write until the worker has
checked that all the run's earlier writes survived.
"""

import uuid
from dataclasses import dataclass, field
from typing import Any

from consistency.base.connections import postgres
from consistency.base.eras import is_current_era

HELD_ROW = f"""FROM consistency_thread WHERE id = %(thread)s AND fence = %(fence)s
    AND {is_current_era("%(era)s::uuid")}"""
# FOR SHARE makes a takeover wait for this write, or this write see the takeover.
HELD = f"held AS MATERIALIZED (SELECT {HELD_ROW} FOR SHARE)"
# A write returns its transaction id as a receipt. The rows that it wrote have that id as `xmin`.
RECEIPT = "pg_current_xact_id()::xid::text AS receipt"
# The receipt of a write whose rows `FIND_RECEIPTS` cannot find. Such a write counts as lost in a
# failover, unless a later write survived.
NO_TRACE = ""
# Postgres gives a lost transaction's id out again, so rows of the new era do not count.
FIND_RECEIPTS = """
SELECT era, %(receipts)s::text[] <@ ARRAY(
    SELECT written_by::text FROM (
        SELECT xmin FROM consistency_checkpoint WHERE thread_id = thread.id AND fence = thread.fence
        UNION ALL
        SELECT xmin FROM consistency_pendingwrite
        WHERE thread_id = thread.id AND fence = thread.fence
        UNION ALL
        SELECT unnest(ARRAY[use.xmin, event.xmin]) FROM consistency_effectuse AS use
        JOIN consistency_effectevent AS event USING (effect_id) WHERE use.thread_id = thread.id
    ) AS rows(written_by)
    WHERE age(written_by) > (SELECT age(xmin) FROM consistency_era WHERE id = 1)
) AS is_whole
FROM consistency_thread AS thread, consistency_era() WHERE id = %(thread)s AND fence = %(fence)s
"""


@dataclass
class Receipts:
    """The latest writes that Postgres has acknowledged under one fence."""

    # None if everything is written in one transaction, which is lost whole or not at all.
    era: uuid.UUID | None = None
    ids: frozenset[str] = frozenset()
    are_lost: bool = False

    def now(self) -> "Receipts":
        return Receipts(self.era, self.ids)

    def add(self, receipt: str, sent_with: "Receipts | None" = None) -> None:
        """A standby replays commits in order, so a receipt replaces those known at sending."""
        self.ids = self.ids.difference(sent_with.ids if sent_with else ()) | {receipt}
        # This reply may predate the check that moved us to a new era. If so, check again.
        self.era = sent_with.era if sent_with else self.era


@dataclass(frozen=True)
class Fence:
    """The right to write to a thread. A fence without a number only allows reading."""

    thread: int
    number: int | None = None
    run_id: str = ""
    receipts: Receipts = field(default_factory=Receipts, compare=False)

    async def fetch(self, statement: str, /, **params: Any) -> list[Any]:
        """Run a statement that reads `HELD_ROW`. It must return no row if the fence is stale."""
        while True:
            sent = self.receipts.now()
            own = {"thread": self.thread, "fence": self.number, "era": sent.era}
            rows = await postgres.fetch(statement, **own | params)
            if rows and (receipt := getattr(rows[0], "receipt", None)) is not None:
                self.receipts.add(receipt, sent)
            if rows or not await self.survived_era(sent.era):
                return rows

    async def is_current(self) -> bool:
        return bool(await postgres.until_it_answers(lambda: self.fetch(f"SELECT {HELD_ROW}")))

    async def lock(self) -> bool:
        """Lock the thread's row for this transaction. False if the fence is stale."""
        return bool(await self.fetch(f"SELECT {HELD_ROW} FOR NO KEY UPDATE"))

    async def survived_era(self, era: uuid.UUID | None) -> bool:
        """Whether to retry a write refused in `era`: the era has ended, and no write was lost."""
        receipts, sought = self.receipts, self.receipts.now()
        if era is None or receipts.are_lost or era != sought.era:
            return era is not None and not receipts.are_lost
        place = {"thread": self.thread, "fence": self.number}
        found = await postgres.fetch_one(FIND_RECEIPTS, receipts=[*sought.ids], **place)
        if found is None or found.era == era:
            return False
        if receipts == sought and found.is_whole:
            receipts.era = found.era
        elif receipts == sought:
            receipts.are_lost = True
        return not receipts.are_lost
