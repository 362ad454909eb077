"""The periodic jobs of a worker. Each job claims its rows, so that workers share the work."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from django.conf import settings

from consistency.base.connections import postgres
from consistency.base.connections.outages import Outage
from consistency.operations.deadlines import review_due_actions
from portal.maintenance.archives import archive_interval, tend_archives
from portal.maintenance.backfills import work_on_backfills
from portal.maintenance.retention import expire_old_data
from portal.maintenance.temporary_threads import erase_temporary_threads
from portal.monitoring.tallying import tally_runs
from portal.notices.delivery import deliver_due_notices, forget_old_notices
from portal.schedules.crons import pin_schemas
from portal.schedules.firing import fire_due_crons
from portal.store.items import sweep_expired_items

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    name: str
    run: Callable[[], Awaitable[None]]
    # Seconds from the end of one call to the start of the next.
    interval: float
    # For a job that may take long: rest for this many times as long, up to `LONGEST_REST`.
    rest_factor: float = 0


LONGEST_REST = 900
# A worker that is restarted often must still get to each job.
FIRST_CALL_WITHIN = 1.0


def jobs() -> list[Job]:
    archiving = Job("Archiving threads", tend_archives, archive_interval())
    return [
        Job("Reviewing actions", review_due_actions, 1),
        Job("Delivering notices", deliver_due_notices, 1),
        Job("Firing crons", fire_due_crons, 1),
        Job("Backfilling state", work_on_backfills, 1),
        Job("Tallying runs", tally_runs, 2),
        Job("Erasing stateless runs", erase_temporary_threads, 2),
        Job("Sweeping the store", sweep_expired_items, 10),
        Job("Forgetting old notices", forget_old_notices, 10),
        Job("Expiring old data", expire_old_data, 60, rest_factor=50),
        *([archiving] if settings.INTERLOCK_ARCHIVE_URL else []),
    ]


async def run_maintenance() -> None:
    await asyncio.gather(_once("Noting the schemas of crons", pin_schemas), *map(_repeat, jobs()))


async def _once(name: str, run: Callable[[], Awaitable[None]]) -> None:
    outage = Outage(logger, name)
    while True:
        with outage.surviving(postgres.DatabaseDown):
            return await run()
        await asyncio.sleep(1)


async def _repeat(job: Job) -> None:
    outage, rest = Outage(logger, job.name), FIRST_CALL_WITHIN
    while True:
        await asyncio.sleep(rest)
        began = time.monotonic()
        with outage.surviving(postgres.DatabaseDown):
            await job.run()
        rest = max(job.interval, min(job.rest_factor * (time.monotonic() - began), LONGEST_REST))
