"""The `BaseStore` that graphs, factories and the API are given."""

import asyncio
from collections.abc import Iterable
from functools import partial

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Op,
    PutOp,
    Result,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)

from consistency.base.connections import postgres
from consistency.base.connections.loops import run_sync
from consistency.base.locks.fence import Fence
from consistency.records.principal import Principal
from portal.store.items import Items


class ClientStore(BaseStore):
    """A run's store has the run's fence, and waits out a database outage."""

    supports_ttl = True

    def __init__(
        self, principal: Principal, ttl_config: TTLConfig, fence: Fence | None = None
    ) -> None:
        self.ttl_config = ttl_config
        self._items = Items(principal, fence)
        self._loop = asyncio.get_running_loop()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return run_sync(self._apply_all(list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        if asyncio.get_running_loop() is self._loop:
            return await self._apply_all(list(ops))
        # A node has started an event loop of its own. A pool on that loop would never be closed.
        return await asyncio.to_thread(self.batch, ops)

    async def _apply_all(self, ops: list[Op]) -> list[Result]:
        for op in ops:
            validate_op_namespace(op)
        if self._items.fence is not None:
            return [await postgres.until_it_answers(partial(self._apply, op)) for op in ops]
        return [await self._apply(op) for op in ops]

    async def _apply(self, op: Op) -> Result:
        if isinstance(op, GetOp):
            return await self._items.get(op)
        if isinstance(op, SearchOp):
            return await self._items.search(op)
        if isinstance(op, PutOp):
            await self._items.put(op)
            return None
        return await self._items.namespaces(op)
