"""The threads on which sync nodes run. A thread cannot be killed, so the stuck ones are counted."""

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

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        if fence := current_fence.get():
            self._fences[future] = fence
            future.add_done_callback(self._fences.pop)
        return future

    def count_stuck(self, live_fences: Container[int]) -> int:
        """Threads still working for an attempt that has ended."""
        return sum(fence not in live_fences for fence in list(self._fences.values()))
