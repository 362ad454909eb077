"""The job that deletes what has expired."""

import logging

from portal.deployment import catalog
from portal.retention.sweep import expire

logger = logging.getLogger(__name__)


async def expire_old_data() -> None:
    if failures := (await expire(catalog().options)).failures:
        logger.warning("Retention failed %s times, first on %s", len(failures), failures[0])
