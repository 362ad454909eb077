"""Whether a run could succeed right now, and if not, why."""

import asyncio
import functools

from django.db.migrations.loader import MigrationLoader
from psycopg.errors import UndefinedTable

from consistency.connections import postgres, redis
from consistency.connections.loops import spawn
from consistency.runs.workers import served_graphs
from portal.deployment import deployments

APPLIED = "SELECT app, name FROM django_migrations"
PATIENCE = 3.0
NO_DATABASE = {"database": "Postgres does not answer."}
NO_REDIS = {"redis": "Redis does not answer, or refuses writes."}


async def problems() -> dict[str, str]:
    """A sentence for each part that is not ready."""
    # Apart from this task, since the driver takes its time over a cancelled statement.
    asking = asyncio.shield(spawn(_database_problems()))
    is_redis_usable = spawn(redis.is_usable())
    try:
        found = await postgres.within(PATIENCE, asking)
    except postgres.DatabaseDown:
        found = NO_DATABASE
    return found if await is_redis_usable else found | NO_REDIS


async def _database_problems() -> dict[str, str]:
    try:
        if missing := await _unapplied_migrations():
            return {"migrations": f"Run `interlock migrate`. Not applied: {', '.join(missing)}."}
        if unserved := sorted(deployments().keys() - await served_graphs()):
            return {"workers": f"No worker is consuming runs of: {', '.join(unserved)}."}
    except postgres.DatabaseDown:
        return NO_DATABASE
    return {}


async def _unapplied_migrations() -> list[str]:
    try:
        applied = {tuple(row) for row in await postgres.fetch(APPLIED)}
    except UndefinedTable:
        applied = set()
    return [f"{app}.{name}" for app, name in sorted(_known_migrations() - applied)]


@functools.cache
def _known_migrations() -> set[tuple[str, str]]:
    return set(MigrationLoader(None).graph.nodes)
