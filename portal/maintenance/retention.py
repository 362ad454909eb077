"""The chore that deletes what has expired."""

import asyncio
import logging
import time

from portal.deployment import catalog
from portal.retention.sweep import expire

logger = logging.getLogger(__name__)

# Between these, a worker rests for 50 times as long as its sweep took.
SHORTEST_REST, LONGEST_REST = 60, 900


async def expire_old_data() -> None:
    began = time.monotonic()
    if failures := (await expire(catalog().options)).failures:
        logger.warning("Retention failed %s times, first on %s", len(failures), failures[0])
    await asyncio.sleep(min(max(SHORTEST_REST, 50 * (time.monotonic() - began)), LONGEST_REST))
