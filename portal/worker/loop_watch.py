"""Noticing, from another thread, that an async node blocks the run loop, and whose node it is."""

import asyncio
from collections.abc import Collection
from typing import Any

from portal.worker.node_threads import current_fence

# Looks are counted and not timed, so that a process that was frozen does not blame its loop.
BLOCKED_AFTER_LOOKS = 10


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
        self._looks = 0

    def look(self) -> None:
        task, self._task = self._task, asyncio.current_task(self._loop)
        self._looks = self._looks + 1 if task is self._task else 0
        self._loop.call_soon_threadsafe(setattr, self, "_looks", 0)

    @property
    def is_blocked(self) -> bool:
        return self._looks >= BLOCKED_AFTER_LOOKS

    @property
    def culprit(self) -> int | None:
        """The fence of the attempt that blocks the loop, unless that is some other code."""
        return self._task.fence if isinstance(self._task, AttemptTask) else None

    def is_wedged(self, owned: Collection[int], in_flight: Collection[int]) -> bool:
        """A node may block the loop, but not past the end of its own attempt."""
        suspects = [self.culprit] if self.culprit else list(in_flight)
        return self.is_blocked and any(fence not in owned for fence in suspects)
