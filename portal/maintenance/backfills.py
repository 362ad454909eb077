"""The job that migrates stored threads."""

import asyncio

from consistency.versions.batches import do_next_batch
from portal.deployment import deployments
from portal.live.topics import Topic, announce


async def work_on_backfills() -> None:
    while (rest := await do_next_batch(deployments())) is not None:
        announce(Topic.MIGRATIONS)
        await asyncio.sleep(rest)
