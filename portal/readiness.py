"""Whether a run could succeed right now, and if not, why."""

import asyncio
import functools

from django.db.migrations.loader import MigrationLoader
from psycopg.errors import UndefinedTable
from redis.exceptions import RedisError

from consistency.connections import postgres, redis
from consistency.runs.workers import served_graphs
from portal.deployment import deployments

APPLIED = "SELECT app, name FROM django_migrations"


async def problems() -> dict[str, str]:
    """A sentence for each part that is not ready."""
    database, cache = await asyncio.gather(_database_problems(), _redis_problems())
    return database | cache


async def _database_problems() -> dict[str, str]:
    try:
        if missing := await _unapplied_migrations():
            return {"migrations": f"Run `interlock migrate`. Not applied: {', '.join(missing)}."}
        if unserved := sorted(deployments().keys() - await served_graphs()):
            return {"workers": f"No worker is consuming runs of: {', '.join(unserved)}."}
    except postgres.DatabaseDown:
        return {"database": "Postgres does not answer."}
    return {}


async def _redis_problems() -> dict[str, str]:
    try:
        await redis.client().ping()
    except RedisError:
        return {"redis": "Redis does not answer."}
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
