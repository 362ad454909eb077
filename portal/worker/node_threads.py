"""The threads on which sync nodes run. A thread cannot be killed, so the stuck ones are counted."""

import time
from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

# Room for runs that fan out. Threads are started only when needed.
THREADS_PER_RUN = 4

current_fence: ContextVar[int | None] = ContextVar("current_fence", default=None)


class NodeThreads(ThreadPoolExecutor):
    def __init__(self, runs: int) -> None:
        self.size = max(runs * THREADS_PER_RUN, 32)
        super().__init__(self.size, thread_name_prefix="node")
        self._fences: dict[Future[Any], int] = {}
        self._stuck_since: dict[Future[Any], float] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        if fence := current_fence.get():
            self._fences[future] = fence
            future.add_done_callback(self._fences.pop)
        return future

    def stuck_for(self, live_fences: Container[int]) -> list[float]:
        """Seconds by which each thread has outlived its attempt, since this method first saw it."""
        now = time.monotonic()
        self._stuck_since = {
            future: self._stuck_since.get(future, now)
            for future, fence in self._fences.copy().items()
            if fence not in live_fences
        }
        return [now - since for since in self._stuck_since.values()]
