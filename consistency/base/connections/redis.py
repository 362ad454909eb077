"""The Redis client. Redis may lose anything at any time without making a result wrong."""

import asyncio
import logging
from collections.abc import Callable

from django.conf import settings
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError, RedisError

from consistency.base.connections.loops import per_loop
from consistency.base.connections.outages import Outage

outage = Outage(logging.getLogger(__name__), "Redis")

TIMEOUT = 2.0


@per_loop
def client() -> Redis:
    return Redis.from_pool(
        BlockingConnectionPool.from_url(
            settings.REDIS_URL,
            max_connections=16,
            timeout=TIMEOUT,
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            # The one retry replaces a connection that a restart has left dead.
            retry=Retry(NoBackoff(), 1, supported_errors=(ConnectionError,)),
        )
    )


async def is_usable() -> bool:
    """Tests with a write, since a Redis that is full or read-only still answers a ping."""
    try:
        await client().set("interlock:probe", "", px=100)
    except RedisError as error:
        outage.report(error)
        return False
    outage.end()
    return True


async def listen(
    channel: str, on_message: Callable[[bytes], None], on_subscribed: Callable[[], None]
) -> None:
    """Stay subscribed for ever. Messages sent before each `on_subscribed` may have been missed."""
    while True:
        try:
            async with client().pubsub() as subscription:
                await subscription.subscribe(channel)
                is_pinged = False
                while True:
                    message = await subscription.get_message(timeout=TIMEOUT * 2)
                    if message is None and is_pinged:
                        raise ConnectionError("no answer to a ping")
                    is_pinged = message is None
                    if message is None:
                        await subscription.ping()
                    elif message["type"] == "message":
                        on_message(message["data"])
                    elif message["type"] == "subscribe":
                        outage.end()
                        on_subscribed()
        except (RedisError, OSError) as error:
            outage.report(error)
            await asyncio.sleep(0.2)
