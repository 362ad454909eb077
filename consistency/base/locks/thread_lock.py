"""A Redis lock for each thread. It makes writers take turns; only the fence guarantees safety."""

import asyncio
import contextlib
import inspect
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

from redis.asyncio import Redis
from redis.exceptions import RedisError

from consistency.base.connections.loops import spawn

RENEW = """
if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return 0
"""
# If the client resends this, the key may hold the first try's token, which counts as taken.
# A script, since `SET NX GET` needs Redis 7.
TAKE = "if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then return 1 end" + RENEW
RELEASE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end
return 0
"""
FIRST_PAUSE, LONGEST_PAUSE = 0.002, 0.05
# How long Redis gets to answer when the caller has no time left to wait.
MIN_REDIS_WAIT = 1.0


class LockTimeoutError(TimeoutError):
    """Another holder kept the lock, or Redis did not answer, until the timeout."""


class LockLostError(RuntimeError):
    """The lock expired or was taken while held, so another holder may have run at the same time."""


def lock_key(thread_id: object) -> str:
    return f"interlock:lock:{thread_id}"


@dataclass
class HeldLock:
    lock: "RedisThreadLock"
    key: str
    token: str
    is_entitled: Callable[[], Awaitable[bool]] | None
    is_lost: bool = False
    # When the last successful command was sent: the lock lasts at least `ttl` from then.
    renewed_at: float = -math.inf

    async def take(self) -> bool:
        return await self._extend(TAKE)

    async def renew(self) -> bool:
        """Extend the lock, or take it again if it is gone and the holder is still entitled."""
        if await self._extend(RENEW):
            return True
        if self.is_entitled is None or not await self.is_entitled():
            self.is_lost = True
        return not self.is_lost and await self.take()

    async def _extend(self, script: str) -> bool:
        asked_at = time.monotonic()
        is_ours = bool(
            await self.lock.redis.eval(script, 1, self.key, self.token, self.lock.ttl_ms)
        )
        if is_ours:
            self.renewed_at = asked_at
        return is_ours


class RedisThreadLock:
    """`redis` is a `redis.asyncio` client; `ttl` is how long a dead holder blocks, in seconds."""

    def __init__(self, redis: Redis, ttl: float | timedelta = 30) -> None:
        if not inspect.iscoroutinefunction(getattr(redis, "execute_command", None)):
            kind = f"{type(redis).__module__}.{type(redis).__name__}"
            raise TypeError(f"The lock needs an async client, redis.asyncio.Redis, not {kind}.")
        self.redis = redis
        self.ttl = _seconds(ttl)
        if not 0 < self.ttl < math.inf:
            raise ValueError("The lock's ttl must be a positive number of seconds.")
        self.ttl_ms = math.ceil(self.ttl * 1000)

    @contextlib.asynccontextmanager
    async def acquire(
        self,
        thread_id: object,
        timeout: float | timedelta = 10,
        *,
        token: str | None = None,
        is_entitled: Callable[[], Awaitable[bool]] | None = None,
    ) -> AsyncIterator[HeldLock]:
        """Hold the lock for the block, waiting up to `timeout` seconds for it.

        If the lock is lost, the block is cancelled and `LockLostError` raised. A holder with
        another proof of ownership, such as a fence, passes `is_entitled`. Its block then keeps
        running if Redis is emptied or down.
        """
        held = HeldLock(self, lock_key(thread_id), token or secrets.token_hex(16), is_entitled)
        block = asyncio.timeout(None)
        try:
            await self._wait_for(held, thread_id, _seconds(timeout))
            async with block:
                renewal = asyncio.create_task(self._renew_until_lost(held, block))
                try:
                    yield held
                finally:
                    renewal.cancel()
        except TimeoutError:
            if not block.expired():
                raise
        finally:
            # Release even after a cancelled wait, whose last command may have reached Redis. A
            # separate task does it, so that neither a silent Redis nor a second cancel interferes.
            await asyncio.wait([spawn(self._try_release(held, thread_id))], timeout=MIN_REDIS_WAIT)
        if block.expired() or (held.is_lost and is_entitled is None):
            raise LockLostError(f"The lock on thread {thread_id} was lost.")

    async def release(self, thread_id: object, token: str) -> bool:
        return bool(await self.redis.eval(RELEASE, 1, lock_key(thread_id), token))

    async def _wait_for(self, held: HeldLock, thread_id: object, timeout: float) -> None:
        if not timeout >= 0:
            raise ValueError("The lock's timeout must be zero or more seconds.")
        give_up_at, pause = time.monotonic() + timeout, FIRST_PAUSE
        while True:
            try:
                async with asyncio.timeout(max(give_up_at - time.monotonic(), MIN_REDIS_WAIT)):
                    if await held.take():
                        return
            except TimeoutError:
                message = f"Thread {thread_id} could not be locked: Redis did not answer."
                raise LockTimeoutError(message) from None
            left = give_up_at - time.monotonic()
            if left <= 0:
                raise LockTimeoutError(f"Thread {thread_id} was still locked after {timeout} s.")
            await asyncio.sleep(min(pause, left))
            pause = min(pause * 2, LONGEST_PAUSE)

    async def _renew_until_lost(self, held: HeldLock, block: asyncio.Timeout) -> None:
        task = cast(asyncio.Task[None], asyncio.current_task())
        while not held.is_lost:
            await asyncio.sleep(self.ttl / 3)
            try:
                async with asyncio.timeout(None if held.is_entitled else self.ttl / 3):
                    await held.renew()
            except Exception:
                would_expire = time.monotonic() + self.ttl / 3 > held.renewed_at + self.ttl
                if would_expire and held.is_entitled is None:
                    held.is_lost = True
            if task.cancelling():
                return  # The block has ended. `wait_for` in a library may swallow the cancel.
        block.reschedule(0)

    async def _try_release(self, held: HeldLock, thread_id: object) -> None:
        with contextlib.suppress(RedisError, TimeoutError):  # The lock will expire.
            async with asyncio.timeout(max(self.ttl, MIN_REDIS_WAIT)):
                # If the block stalled the event loop past the ttl, only this notices the loss.
                if not await self.release(thread_id, held.token):
                    held.is_lost = True


def _seconds(duration: float | timedelta) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def lock_token(worker: object, fence: int) -> str:
    """Derived rather than random, so that another process can free the lock of a dead worker."""
    return f"{worker}:{fence}"
