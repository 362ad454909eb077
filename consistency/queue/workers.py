"""The record of which workers are alive."""

import json
import os
import socket
import uuid

from django.conf import settings

from consistency.base.connections import postgres
from consistency.records.runs.rows import RUNNING_COLUMNS, RunningRun

BEAT = f"""
WITH beat AS (
    INSERT INTO consistency_worker (id, host, pid, graphs, shapes, is_spare, is_consuming)
    VALUES (%(worker)s, %(host)s, %(pid)s, %(graphs)s::text[], %(shapes)s::jsonb, %(is_spare)s,
        %(is_consuming)s)
    ON CONFLICT (id) DO UPDATE
    SET heartbeat_at = now(), is_consuming = excluded.is_consuming, shapes = excluded.shapes
)
SELECT {RUNNING_COLUMNS} FROM consistency_run AS run
WHERE status = 'running' AND worker_id = %(worker)s
"""
FORGET = """
DELETE FROM consistency_worker WHERE id IN (
    SELECT id FROM consistency_worker AS worker
    WHERE (id = %(worker)s OR heartbeat_at < now() - make_interval(secs => %(lease)s))
        AND NOT EXISTS (
            SELECT FROM consistency_run WHERE status = 'running' AND worker_id = worker.id
        )
    FOR UPDATE SKIP LOCKED
)
"""
SERVED = """
SELECT DISTINCT unnest(graphs) AS graph_id FROM consistency_worker
WHERE is_consuming AND NOT is_spare AND heartbeat_at > now() - interval '3 s'
"""


async def beat(
    worker: uuid.UUID, shapes: dict[str, int | None], *, is_spare: bool, is_consuming: bool
) -> list[RunningRun]:
    """Record a heartbeat, which covers all of the worker's runs. Return the runs it still holds."""
    return await postgres.fetch_as(
        RunningRun,
        BEAT,
        worker=worker,
        host=socket.gethostname(),
        pid=os.getpid(),
        graphs=list(shapes),
        shapes=json.dumps(shapes),
        is_spare=is_spare,
        is_consuming=is_consuming,
    )


async def forget_workers(leaving: uuid.UUID | None = None) -> None:
    """Delete the workers that have left or have long been silent, once they hold no run."""
    await postgres.fetch(FORGET, worker=leaving, lease=float(settings.INTERLOCK_LEASE_SECONDS))


async def served_graphs() -> set[str]:
    return {row.graph_id for row in await postgres.fetch(SERVED)}
