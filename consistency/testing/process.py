"""A stand-in for a worker, which can be crashed at any of its writes."""

import asyncio
import threading

from consistency.base.locks.errors import FencedOut


class Process:
    """After the simulated crash, every write raises `FencedOut`."""

    def __init__(self) -> None:
        self.boundaries: list[str] = []
        self.crash_at: str | None = None
        self.attempt = 0
        self.has_crashed = False
        self.lock = threading.RLock()

    def reach(self, boundary: str) -> None:
        with self.lock:
            if not self.has_crashed:
                repeats = sum(each.partition(" #")[0] == boundary for each in self.boundaries)
                self.boundaries.append(f"{boundary} #{repeats + 1}" if repeats else boundary)
                self.has_crashed = self.boundaries[-1] == self.crash_at
            self.check()

    def check(self) -> None:
        if self.has_crashed:
            raise FencedOut

    async def settle(self) -> None:
        await asyncio.sleep(0)  # LangGraph may have scheduled a write that has not begun.
        self.check()
