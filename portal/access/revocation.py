"""Noticing that the key behind an open stream or wait has stopped working, or lost a scope."""

import asyncio
import contextlib
from collections.abc import Collection

from consistency.base.connections import postgres
from consistency.base.connections.loops import per_loop, spawn
from portal.access.keys import principal_of

CHECK_EVERY = 1.0


class Revocations:
    """Checks the keys of all open responses with one statement a second, if there are any."""

    def __init__(self) -> None:
        self._waiting: dict[str, dict[asyncio.Future[None], set[str]]] = {}
        spawn(self._check())

    def of(self, key: str, scopes: Collection[str]) -> asyncio.Future[None]:
        """A future that completes when the key stops working or loses one of `scopes`.

        Cancel the future to stop watching.
        """
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, {})[future] = set(scopes)
        future.add_done_callback(lambda _: self._forget(key, future))
        return future

    def _forget(self, key: str, future: asyncio.Future[None]) -> None:
        del self._waiting[key][future]
        if not self._waiting[key]:
            del self._waiting[key]

    async def _check(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY)
            keys = [*self._waiting]
            with contextlib.suppress(postgres.DatabaseDown):
                found = await asyncio.gather(*map(principal_of, keys))
                for key, principal in zip(keys, found, strict=True):
                    for future, scopes in self._waiting.get(key, {}).items():
                        is_revoked = principal is None or not scopes.issubset(principal.scopes)
                        if is_revoked and not future.done():
                            future.set_result(None)


revocations = per_loop(Revocations)
