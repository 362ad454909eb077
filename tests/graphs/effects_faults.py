"""Makes a worker's waits short, and parks a run at the point that its `park` setting names.

A parked run goes no further, so one SIGKILL can catch many runs, each at its own point.
"""

import asyncio
from pathlib import Path

from agents.booking.graph import graph as booking  # noqa: F401
from consistency.effects import ledger, tries
from consistency.effects.store import PostgresStore
from consistency.storage.checkpoints.saver import FencedSaver

ledger.GRACE = 3
tries.RESEND_PAUSES = (0.01,) * len(tries.RESEND_PAUSES)

# By the id of each run.
settings, last_claimed = {}, {}


async def reach(point, run):
    wanted = settings[run].get("park")
    marker = Path(settings[run].get("journal", "") + ".parked")
    if wanted == f"{point} {last_claimed.get(run)}" and not marker.exists():
        marker.touch()
        await asyncio.Event().wait()


def run_of(writer):
    (fence,) = writer.fences.values() if isinstance(writer, FencedSaver) else [writer.fence]
    return fence.run_id


def around(cls, name, before, after):
    method = getattr(cls, name)

    async def parking(self, first, *args):
        run = run_of(self)
        if name == "claim":
            last_claimed[run] = first.name
        await reach(before, run)
        result = await method(self, first, *args)
        await reach(after, run)
        return result

    setattr(cls, name, parking)


async def noting_settings(self, config, read=FencedSaver.aget_tuple):
    settings.setdefault(run_of(self), config["configurable"])
    return await read(self, config)


FencedSaver.aget_tuple = noting_settings
around(PostgresStore, "claim", "before-intent", "after-intent")
around(PostgresStore, "conclude", "after-the-provider-accepted", "after-result")
around(PostgresStore, "link", None, "after-link")
around(FencedSaver, "aput", None, "after-checkpoint")
