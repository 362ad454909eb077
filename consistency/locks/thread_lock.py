"""A lock per thread in Redis. It gives order; only the fence gives safety."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from redis.asyncio import Redis
from redis.exceptions import RedisError

RENEW = """
if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return 0
"""
RELEASE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end
return 0
"""
FIRST_PAUSE, LONGEST_PAUSE = 0.002, 0.05


class LockTimeoutError(TimeoutError):
    """Someone else held the lock for the whole wait."""


class LockLostError(RuntimeError):
    """The lock expired or was taken while held, so the block was cancelled."""


def lock_key(thread_id: object) -> str:
    return f"interlock:lock:{thread_id}"


@dataclass
class HeldLock:
    lock: "RedisThreadLock"
    key: str
    token: str
    is_entitled: Callable[[], Awaitable[bool]] | None
    is_lost: bool = False
    renewed_at: float = field(default_factory=time.monotonic)

    async def take(self) -> bool:
        # GET as well, since a retried command may find the token that its first try set.
        holder = await self.lock.redis.set(
            self.key, self.token, nx=True, get=True, px=self.lock.ttl_ms
        )
        return holder in (None, self.token, self.token.encode())

    async def renew(self) -> bool:
        """Extend the lock, or take it again if it is gone and the holder is still entitled."""
        if await self.lock.redis.eval(RENEW, 1, self.key, self.token, self.lock.ttl_ms):
            return True
        self.is_lost = self.is_entitled is None or not await self.is_entitled()
        return not self.is_lost and await self.take()


class RedisThreadLock:
    """`redis` is a `redis.asyncio` client; `ttl` is how long a dead holder blocks, in seconds."""

    def __init__(self, redis: Redis, ttl: float = 30) -> None:
        if ttl <= 0:
            raise ValueError("The lock's ttl must be a positive number of seconds.")
        self.redis = redis
        self.ttl = ttl
        self.ttl_ms = max(1, round(ttl * 1000))

    @contextlib.asynccontextmanager
    async def acquire(
        self,
        thread_id: object,
        timeout: float = 10,
        *,
        token: str | None = None,
        is_entitled: Callable[[], Awaitable[bool]] | None = None,
    ) -> AsyncIterator[HeldLock]:
        """Hold the lock for the block, waiting up to `timeout` seconds for it.

        If the lock is lost, the block is cancelled and `LockLostError` raised. A holder with
        another proof of ownership passes `is_entitled`, and outlives an emptied or absent Redis.
        """
        held = HeldLock(self, lock_key(thread_id), token or secrets.token_hex(16), is_entitled)
        give_up_at, pause = time.monotonic() + timeout, FIRST_PAUSE
        while not await held.take():
            left = give_up_at - time.monotonic()
            if left <= 0:
                raise LockTimeoutError(f"Thread {thread_id} was still locked after {timeout} s.")
            await asyncio.sleep(min(pause, left))
            pause = min(pause * 2, LONGEST_PAUSE)
        held.renewed_at = time.monotonic()
        try:
            async with asyncio.timeout(None) as block:
                renewal = asyncio.create_task(self._keep(held, block))
                try:
                    yield held
                finally:
                    renewal.cancel()
        except TimeoutError:
            if block.expired():
                raise LockLostError(f"The lock on thread {thread_id} was lost.") from None
            raise
        finally:
            with contextlib.suppress(RedisError):  # It expires by itself.
                await self.release(thread_id, held.token)

    async def release(self, thread_id: object, token: str) -> bool:
        return bool(await self.redis.eval(RELEASE, 1, lock_key(thread_id), token))

    async def _keep(self, held: HeldLock, block: asyncio.Timeout) -> None:
        while not held.is_lost:
            await asyncio.sleep(self.ttl / 3)
            asked_at = time.monotonic()
            try:
                async with asyncio.timeout(None if held.is_entitled else self.ttl / 3):
                    if await held.renew():
                        held.renewed_at = asked_at
            except (RedisError, TimeoutError):
                would_expire = time.monotonic() + self.ttl / 3 > held.renewed_at + self.ttl
                held.is_lost = would_expire and held.is_entitled is None
        block.reschedule(0)
