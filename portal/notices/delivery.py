"""Delivering the outbox, at least once. Any worker does this."""

import asyncio
import contextlib
import logging
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, cast

import httpx
from django.db.models.functions import Now

from consistency.base import payloads
from consistency.base.connections import orm, postgres
from consistency.base.connections.loops import spawn
from consistency.base.encrypted_columns import seal_text, unseal_text
from consistency.base.eras import MAY_ACT
from portal.notices import mail, run_webhooks, webhooks
from portal.notices.errors import NotDelivered
from portal.notices.models import Channel, Notice, NoticeStatus
from portal.notices.rows import ClaimedNotice
from portal.notices.wording import slack_message
from portal.text import visible

logger = logging.getLogger(__name__)

MINUTE, HOUR = 60, 3600
RETRY_AFTER = (5, MINUTE, 5 * MINUTE, 30 * MINUTE, *(n * HOUR for n in (2, 5, 10, 14, 20, 24)))
TIMEOUT = 20
# Seconds after which another worker repeats a try, in case the first worker has died.
LEASE = 60
# A worker's concurrent tries for each destination, so that a slow one holds up no other.
LANES = 4
LONGEST_RESULT = 300
KEPT_FOR = timedelta(days=30)

DUE = f"""
SELECT id, (SELECT count(*) FROM (
    SELECT FROM portal_notice
    WHERE destination_id = destination.id AND status = 'pending' AND due_at <= now()
    LIMIT %(lanes)s
) AS due) AS count
FROM portal_destination AS destination WHERE is_active AND {MAY_ACT}
"""
CLAIM = """
WITH notice AS (
    UPDATE portal_notice
    SET due_at = now() + make_interval(secs => %(lease)s), tries = tries + 1,
        round_tries = round_tries + 1
    WHERE id = (
        SELECT id FROM portal_notice
        WHERE destination_id = %(destination)s AND status = 'pending' AND due_at <= now()
            AND (SELECT is_active FROM portal_destination WHERE id = %(destination)s)
        ORDER BY due_at LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
    ) RETURNING *
), delivery AS (
    INSERT INTO portal_delivery (notice_id, number) SELECT id, tries FROM notice RETURNING id
)
SELECT notice.id, message_id, recipient, run_key, body, tries, round_tries, delivery.id AS delivery,
    name, channel, recipients, url, secret, allowed_networks
FROM delivery, notice JOIN portal_destination AS destination ON destination.id = destination_id
"""
# If another worker or a resend has taken the notice over, only the try's result is recorded.
RECORD = """
WITH delivery AS (UPDATE portal_delivery SET result = %(result)s WHERE id = %(delivery)s)
UPDATE portal_notice
SET status = %(status)s, due_at = now() + make_interval(secs => %(pause)s),
    finished_at = CASE WHEN %(status)s <> 'pending' THEN now() END
WHERE id = %(notice)s AND tries = %(tries)s AND round_tries > 0
"""

_lanes: Counter[int] = Counter()
_mail_threads = ThreadPoolExecutor(16, "mail")


async def deliver_due_notices() -> None:
    """Start the tries, and return without waiting for them."""
    for destination in await postgres.fetch(DUE, lanes=LANES):
        for _ in range(min(destination.count, LANES - _lanes[destination.id])):
            _lanes[destination.id] += 1
            spawn(_lane(destination.id))


@orm.atomic
def forget_old_notices() -> None:
    old = Notice.objects.filter(finished_at__lt=Now() - KEPT_FOR).values_list("id", flat=True)
    batch = list(old.select_for_update(skip_locked=True)[:500])
    Notice.objects.filter(id__in=batch).only("id").delete()


async def deliver_next(destination: int) -> bool:
    """Make one try. Return False if no notice is due."""
    found = await postgres.fetch_as(
        ClaimedNotice, CLAIM, destination=destination, lease=float(LEASE)
    )
    if not found:
        return False
    (notice,) = found
    status, pause = NoticeStatus.DELIVERED, None
    try:
        async with asyncio.timeout(TIMEOUT):
            result = await _send(notice)
    except Exception as error:
        failure = _as_failure(error)
        result = visible(failure)[:LONGEST_RESULT]
        if failure.is_final or notice.round_tries > len(RETRY_AFTER):
            status = NoticeStatus.FAILED
            logger.warning("Gave up on notice %s to %r: %s", notice.id, notice.name, result)
        else:
            status = NoticeStatus.PENDING
            wait = max(RETRY_AFTER[notice.round_tries - 1], failure.retry_after)
            # The jitter spreads out the retries of notices that failed together.
            pause = wait * random.uniform(1, 1.1)
    place = {"notice": notice.id, "tries": notice.tries, "delivery": notice.delivery}
    result = seal_text(result)
    await postgres.until_it_answers(
        lambda: postgres.fetch(RECORD, **place, status=status.value, result=result, pause=pause)
    )
    return True


async def _lane(destination: int) -> None:
    try:
        with contextlib.suppress(postgres.DatabaseDown):
            while await deliver_next(destination):
                pass
    finally:
        _lanes[destination] -= 1


async def _send(notice: ClaimedNotice) -> str:
    message_id = f"msg_{notice.message_id.hex}"
    signing: dict[str, Any] = {"message_id": message_id, "secret": unseal_text(notice.secret)}
    if notice.channel == Channel.RUNS:
        url, body = await run_webhooks.url_and_body(notice)
        return await webhooks.post(url, body, **signing, networks=notice.allowed_networks)
    body = payloads.load(cast(bytes, notice.body))
    if notice.channel == Channel.EMAIL:
        if notice.recipient not in notice.recipients:
            raise NotDelivered("The address is no longer one of the recipients.", is_final=True)
        return await asyncio.get_running_loop().run_in_executor(
            _mail_threads, mail.send, notice.recipient, body, message_id
        )
    if notice.channel == Channel.SLACK:
        body = slack_message(body)
    return await webhooks.post(unseal_text(notice.url), body, **signing)


def _as_failure(error: Exception) -> NotDelivered:
    if isinstance(error, NotDelivered):
        return error
    if isinstance(error, TimeoutError | httpx.TimeoutException):
        return NotDelivered("No answer in time.")
    if isinstance(error, OSError | httpx.NetworkError):
        return NotDelivered(f"{type(error).__name__}: {error}")
    if not isinstance(error, httpx.TransportError | postgres.DatabaseDown):
        logger.error("A notice could not be sent.", exc_info=error)
    # Record only the error's class, because its message may quote the receiver's reply.
    return NotDelivered(type(error).__name__)
