import asyncio
import contextlib
import os
import signal
import sys
import time
import uuid
from datetime import timedelta

import pytest
import redis as sync_redis
from redis.asyncio import Redis

from consistency import LockLostError, LockTimeoutError, RedisThreadLock
from consistency.base.locks.thread_lock import lock_key
from portal.stack.ports import free_port
from portal.stack.redis import PrivateRedis

COUNTING_PROCESS = """
import asyncio, sys
from redis.asyncio import Redis
from consistency import RedisThreadLock

async def main(url, thread):
    redis = Redis.from_url(url)
    async def add_one():
        async with RedisThreadLock(redis, 30).acquire(thread, 60):
            await redis.set(thread, int(await redis.get(thread) or 0) + 1)
    await redis.rpush("ready", 1)
    await redis.blpop("go")
    await asyncio.gather(*(add_one() for _ in range(20)))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = PrivateRedis(tmp_path_factory.mktemp("redis"), "password", free_port())
    started.start()
    yield started
    started.stop()


@pytest.fixture
async def redis(server):
    async with Redis.from_url(server.url, socket_timeout=None) as client:
        yield client


@pytest.fixture
def freeze(server):
    yield lambda: os.kill(server.pid, signal.SIGSTOP)
    os.kill(server.pid, signal.SIGCONT)


@pytest.fixture
def thread():
    return str(uuid.uuid4())


async def forever():
    await asyncio.wait_for(asyncio.Event().wait(), 10)


async def until(condition):
    async with asyncio.timeout(10):
        while not await condition():
            await asyncio.sleep(0.01)


async def test_tasks_in_two_processes_lose_no_update(server, redis, thread):
    command = sys.executable, "-c", COUNTING_PROCESS, server.url, thread
    processes = [await asyncio.create_subprocess_exec(*command) for _ in range(2)]
    for _ in processes:
        assert await redis.blpop("ready", timeout=60)
    await redis.rpush("go", 1, 1)

    assert [await process.wait() for process in processes] == [0, 0]
    assert await redis.get(thread) == b"40"


@pytest.mark.parametrize("decode_responses", [False, True])
async def test_lock_excludes_only_its_own_thread_and_is_freed(server, thread, decode_responses):
    async with Redis.from_url(server.url, decode_responses=decode_responses) as redis:
        lock = RedisThreadLock(redis, timedelta(minutes=1))
        async with lock.acquire(thread, 0) as held, lock.acquire("another", 0):
            assert 50_000 < await redis.pttl(lock_key(thread)) <= 60_000
            assert await held.take()  # As when the client sends a command again.
            with pytest.raises(LockTimeoutError, match=f"{thread} was still locked after 0.02 s"):
                async with lock.acquire(thread, timedelta(milliseconds=20)):
                    pass
            assert await redis.exists(lock_key(thread))
        assert not await redis.exists(lock_key(thread))


async def test_lock_renews_itself_past_several_ttls(redis, thread):
    lock = RedisThreadLock(redis, 1.5)
    async with lock.acquire(thread):
        with pytest.raises(LockTimeoutError):
            async with lock.acquire(thread, 4.6):
                pass


async def test_dead_holders_lock_expires(redis, thread):
    await redis.set(lock_key(thread), "dead", px=50)
    async with RedisThreadLock(redis).acquire(thread, 10) as held:
        assert await redis.get(held.key) == held.token.encode()


async def test_holder_that_lost_the_lock_is_stopped_and_leaves_the_new_one_alone(redis, thread):
    with pytest.raises(LockLostError, match=thread):
        async with RedisThreadLock(redis, 0.1).acquire(thread):
            await redis.set(lock_key(thread), "usurper", px=60_000)
            await forever()

    assert await redis.get(lock_key(thread)) == b"usurper"
    assert await redis.pttl(lock_key(thread)) > 55_000


async def test_block_that_stalls_the_loop_past_the_ttl_hears_of_its_loss(redis, thread):
    with pytest.raises(LockLostError):
        async with RedisThreadLock(redis, 0.02).acquire(thread):
            time.sleep(0.05)


async def test_entitled_holder_takes_an_emptied_lock_again_until_it_is_not(redis, thread):
    entitled, retaken = True, False

    async def is_entitled():
        return entitled

    with pytest.raises(LockLostError):
        async with RedisThreadLock(redis, 0.3).acquire(thread, is_entitled=is_entitled) as held:
            await redis.delete(held.key)
            await until(lambda: redis.exists(held.key))
            entitled, retaken = False, True
            await redis.delete(held.key)
            await forever()
    assert retaken


async def test_wait_ends_when_redis_hangs(redis, thread, freeze):
    freeze()
    with pytest.raises(LockTimeoutError, match="Redis did not answer"):
        async with asyncio.timeout(10), RedisThreadLock(redis).acquire(thread, 0.1):
            pass


async def test_holder_is_stopped_when_redis_hangs(redis, thread, freeze):
    with pytest.raises(LockLostError):
        async with asyncio.timeout(10), RedisThreadLock(redis, 0.2).acquire(thread):
            freeze()
            await forever()


async def test_cancelled_waiter_takes_nothing_and_cancelled_holder_frees_the_lock(redis, thread):
    async def hold(token):
        async with RedisThreadLock(redis).acquire(thread, token=token):
            await forever()

    holder = asyncio.create_task(hold("holder"))
    await until(lambda: redis.exists(lock_key(thread)))
    waiter = asyncio.create_task(hold("waiter"))
    await redis.ping()

    for task, token_left in ((waiter, b"holder"), (holder, None)):
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await redis.get(lock_key(thread)) == token_left


async def test_waiter_cancelled_before_the_reply_gives_back_what_it_took(server, redis, thread):
    async def cancel_after_first_command(*arguments):
        redis.eval = real_eval
        await real_eval(*arguments)
        raise asyncio.CancelledError

    real_eval, redis.eval = redis.eval, cancel_after_first_command
    with pytest.raises(asyncio.CancelledError):
        async with RedisThreadLock(redis).acquire(thread):
            pass

    assert not await redis.exists(lock_key(thread))


async def test_timeout_raised_by_the_block_stays_itself(redis, thread):
    own = TimeoutError("The provider is slow.")
    with pytest.raises(TimeoutError) as raised:
        async with RedisThreadLock(redis).acquire(thread):
            raise own

    assert raised.value is own
    assert not await redis.exists(lock_key(thread))


async def test_lock_is_taken_with_a_set_that_redis_6_understands(redis, thread):
    async with redis.monitor() as monitor:
        async with RedisThreadLock(redis, 30).acquire(thread, token="token"):
            pass
        while not (command := (await monitor.next_command())["command"]).startswith("SET"):
            pass

    assert command == f"SET {lock_key(thread)} token NX PX 30000"


async def test_wrong_arguments_are_named(server, redis, thread):
    with pytest.raises(TypeError, match=r"redis\.asyncio\.Redis, not redis\.client\.Redis"):
        RedisThreadLock(sync_redis.Redis.from_url(server.url))
    for ttl in (0, -1, float("nan"), float("inf"), timedelta()):
        with pytest.raises(ValueError, match="ttl"):
            RedisThreadLock(redis, ttl)
    with pytest.raises(ValueError, match="timeout"):
        async with RedisThreadLock(redis).acquire(thread, float("nan")):
            pass


async def test_renewal_ends_with_the_block_even_if_its_cancel_is_swallowed(redis, thread):
    asking = asyncio.get_running_loop().create_future()

    async def is_entitled():
        # As `asyncio.wait_for` may in Python 3.11, and with it the Postgres pool.
        asking.set_result(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return False

    async with RedisThreadLock(redis, 0.1).acquire(thread, is_entitled=is_entitled):
        await redis.delete(lock_key(thread))
        renewal = await asking

    await asyncio.wait([renewal])
    assert renewal.exception() is None
