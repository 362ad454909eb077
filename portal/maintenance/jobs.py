"""Upkeep that any worker may do. Each chore claims its rows, so that workers share the work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from consistency.base.connections import postgres
from consistency.base.connections.outages import Outage
from consistency.operations.deadlines import review_due_actions
from portal.maintenance.archives import tend_archives
from portal.maintenance.backfills import work_on_backfills
from portal.maintenance.retention import expire_old_data
from portal.maintenance.temporary_threads import erase_temporary_threads
from portal.monitoring.tallying import tally_runs
from portal.notices.delivery import deliver_due_notices, forget_old_notices
from portal.schedules.crons import pin_shapes
from portal.schedules.firing import fire_due_crons
from portal.store.items import sweep_expired_items

logger = logging.getLogger(__name__)

INTERVAL = 1.0
CHORES: dict[str, Callable[[], Awaitable[None]]] = {
    "Reviewing actions": review_due_actions,
    "Delivering notices": deliver_due_notices,
    "Forgetting old notices": forget_old_notices,
    "Erasing stateless runs": erase_temporary_threads,
    "Tallying runs": tally_runs,
    "Expiring old data": expire_old_data,
    "Firing crons": fire_due_crons,
    "Sweeping the store": sweep_expired_items,
    "Backfilling state": work_on_backfills,
    "Archiving threads": tend_archives,
}


async def run_maintenance() -> None:
    repeated = (_repeat(name, chore) for name, chore in CHORES.items())
    await asyncio.gather(_once("Noting the shapes of crons", pin_shapes), *repeated)


async def _once(name: str, chore: Callable[[], Awaitable[None]]) -> None:
    outage = Outage(logger, name)
    while True:
        with outage.surviving(postgres.DatabaseDown):
            return await chore()
        await asyncio.sleep(INTERVAL)


async def _repeat(name: str, chore: Callable[[], Awaitable[None]]) -> None:
    outage = Outage(logger, name)
    while True:
        await asyncio.sleep(INTERVAL)
        with outage.surviving(postgres.DatabaseDown):
            await chore()
