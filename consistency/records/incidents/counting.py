"""Counting what goes wrong with locks. A run that has no trouble never calls this."""

import contextlib

from consistency.base.connections import postgres
from consistency.base.connections.loops import spawn
from consistency.base.locks.errors import FencedOut
from consistency.records.incidents.models import Incident

COUNT = """
INSERT INTO consistency_incidentcount AS old (minute, kind, count)
VALUES ('epoch', %(kind)s, 1), (date_trunc('minute', now()), %(kind)s, 1)
ON CONFLICT (minute, kind) DO UPDATE SET count = old.count + 1
"""
DELETE_OLD_COUNTS = """DELETE FROM consistency_incidentcount
    WHERE minute > 'epoch' AND minute < now() - interval '2 days'"""


async def _count(kind: Incident) -> None:
    with contextlib.suppress(postgres.DatabaseDown):
        await postgres.fetch(COUNT, kind=kind.value)


def count_soon(kind: Incident) -> None:
    """Outside the caller's transaction, which may be about to roll back."""
    spawn(_count(kind))


def stale_write() -> FencedOut:
    """The error to raise when the fence has refused a write."""
    count_soon(Incident.STALE_WRITE)
    return FencedOut()
