"""Limits on one key's requests and one client's queue. Each web process keeps its own tally."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass

from django.conf import settings

from consistency.base.connections import postgres

PENDING = """
SELECT count(*) AS total FROM consistency_run
WHERE finished_at IS NULL AND status = 'pending' AND client_id = %(client)s
"""
# A key may send this many seconds' worth of requests at once.
BURST_SECONDS = 5
# A process counts the queue again each time that it has added this share of the limit.
UNCOUNTED_SHARE = 0.01
# A full queue is not counted again for this long, so that refusals stay cheap.
FULL_SECONDS = 1.0


class TooManyRequests(Exception):
    """Answered with 429. There may be room again in a second."""


@dataclass
class Queue:
    counted: int = 0
    added_since: int = 0
    is_full_until: float = 0.0
    is_being_counted: bool = False


# For each key, when its requests so far would end if they came evenly at the allowed rate.
_paid_until: defaultdict[int | None, float] = defaultdict(float)
_queues: defaultdict[int, Queue] = defaultdict(Queue)


def admit_request(key: int | None) -> None:
    rate, now = settings.INTERLOCK_REQUESTS_PER_SECOND, time.monotonic()
    paid_until = max(_paid_until[key], now) + 1 / rate
    if paid_until - now > BURST_SECONDS:
        raise TooManyRequests(f"A key may send {rate} requests a second. Try again shortly.")
    _paid_until[key] = paid_until


async def admit_run(client: int) -> None:
    limit, queue = settings.INTERLOCK_QUEUED_RUNS, _queues[client]
    is_due = queue.added_since >= math.floor(limit * UNCOUNTED_SHARE)
    may_be_full = queue.counted + queue.added_since >= limit
    # One request counts while the others use the last count, or they would use up the pool.
    may_count = not queue.is_being_counted and time.monotonic() >= queue.is_full_until
    if (is_due or may_be_full) and may_count:
        queue.is_being_counted, added_before = True, queue.added_since
        try:
            queue.counted = (await postgres.fetch_one(PENDING, client=client)).total
        finally:
            queue.is_being_counted = False
        queue.added_since -= added_before
        if queue.counted >= limit:
            queue.is_full_until = time.monotonic() + FULL_SECONDS
    if queue.counted + queue.added_since >= limit:
        raise TooManyRequests(
            f"A client may have {limit:,} runs waiting. Let some start, or cancel them first."
        )
    queue.added_since += 1
