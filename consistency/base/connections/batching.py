"""Group commit: while one round trip is in flight, collect the requests for the next."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from consistency.base.connections.loops import spawn

Item = TypeVar("Item")
Result = TypeVar("Result")

LARGEST_BATCH = 256


class Batcher(Generic[Item, Result]):
    """Sends items in the order given. `send` returns a result, or an exception, for each."""

    def __init__(
        self, send: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]]
    ) -> None:
        self._send = send
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._is_sending = False

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if not self._is_sending:
            self._is_sending = True
            spawn(self._send_all())
        return future

    async def _send_all(self) -> None:
        while self._waiting:
            # LangGraph sends a step's writes and then its checkpoint. Yield, to batch both.
            await asyncio.sleep(0)
            batch = self._waiting[:LARGEST_BATCH]
            del self._waiting[:LARGEST_BATCH]
            try:
                results = await self._send([item for item, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        self._is_sending = False


def split_by_size(
    items: list[Item], size_of: Callable[[Item], int], limit: int
) -> list[list[Item]]:
    """Each batch ends with the item that brings it to `limit`."""
    batches: list[list[Item]] = []
    size = limit
    for item in items:
        if size >= limit:
            batches.append([])
            size = 0
        batches[-1].append(item)
        size += size_of(item)
    return batches
