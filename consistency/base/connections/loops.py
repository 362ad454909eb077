"""Event loops on their own threads, and things that exist once per loop."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_running_tasks: set[asyncio.Task[Any]] = set()


def per_loop(create: Callable[[], T]) -> Callable[[], T]:
    """Call `create` once for each event loop: asyncio connections cannot be shared among loops."""
    for_loop = functools.cache(lambda loop: create())
    return lambda: for_loop(asyncio.get_running_loop())


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that outlives its caller and inherits none of its context variables."""
    task = asyncio.create_task(work, context=Context())
    _running_tasks.add(task)  # asyncio itself keeps only a weak reference.
    task.add_done_callback(_running_tasks.discard)
    return task


class LoopThread:
    def __init__(self, name: str) -> None:
        self.loop = uvloop.new_event_loop()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def _run(self) -> None:
        while True:
            # asyncio lets these escape the loop, but a node's `sys.exit()` must fail only its run.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)


@functools.cache
def _side_loop() -> LoopThread:
    return LoopThread("side-loop")


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Call an async function from an admin view, a command or a sync node."""
    return _side_loop().submit(work).result()
