"""Detecting from another thread that an async node blocks the run loop, and in which attempt."""

import asyncio
from collections.abc import Collection
from typing import Any

from portal.worker.node_threads import current_fence

# A count and not a time, so that a process that was suspended does not blame its event loop.
BLOCKED_AFTER_SAMPLES = 10


class AttemptTask(asyncio.Task[Any]):
    """A task that knows which attempt started it. Python 3.11 hides a task's context."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> None:
        super().__init__(work, loop=loop, **options)
        context = options.get("context")
        self.fence = current_fence.get() if context is None else context.get(current_fence)


class LoopWatch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.set_task_factory(AttemptTask)
        self._loop = loop
        self._task: asyncio.Task[Any] | None = None
        self._samples = 0

    def sample(self) -> None:
        task, self._task = self._task, asyncio.current_task(self._loop)
        self._samples = self._samples + 1 if task is self._task else 0
        self._loop.call_soon_threadsafe(setattr, self, "_samples", 0)

    @property
    def is_blocked(self) -> bool:
        return self._samples >= BLOCKED_AFTER_SAMPLES

    @property
    def culprit(self) -> int | None:
        """The fence of the attempt that blocks the loop, or None if other code blocks it."""
        return self._task.fence if isinstance(self._task, AttemptTask) else None

    def is_wedged(self, owned: Collection[int], in_flight: Collection[int]) -> bool:
        """Whether the loop is blocked by an attempt that has ended, and so cannot be stopped."""
        suspects = [self.culprit] if self.culprit else list(in_flight)
        return self.is_blocked and any(fence not in owned for fence in suspects)
