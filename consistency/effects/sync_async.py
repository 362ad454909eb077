"""Sync and async effects share one implementation: coroutines that wait through a runner."""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from consistency.base.connections.loops import run_sync

T = TypeVar("T")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


class AsyncRunner:
    """For an async effect."""

    async def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return await work

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_async(function):
            return await function(*args, **kwargs)
        result = await asyncio.to_thread(function, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result


class SyncRunner(AsyncRunner):
    """Blocks at each wait, so the coroutine never suspends and stays on the caller's thread."""

    def finish(self, steps: Coroutine[Any, Any, T]) -> T:
        try:
            steps.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        raise AssertionError("A blocking effect has suspended.")

    async def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return run_sync(work)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        return run_sync(result) if inspect.iscoroutine(result) else result
