"""Lets higher layers react to a change in a lower one. `portal/apps.py` connects the receivers.

Django's own signals would run async receivers concurrently on one connection, and do not know about
the async pool's transactions.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, ParamSpec, TypeVar

from consistency.base.connections import postgres

P = ParamSpec("P")
T = TypeVar("T")


class Signal(Generic[P, T]):
    def __init__(self) -> None:
        self._in_transaction: list[Callable[P, Awaitable[T]]] = []
        self._after_commit: list[Callable[P, object]] = []

    def connect(self, receiver: Callable[P, Awaitable[T]]) -> None:
        """What the receiver writes commits together with the change, as an outbox needs."""
        self._in_transaction.append(receiver)

    def after_commit(self, receiver: Callable[P, object]) -> None:
        """The receiver is called on the event loop, and must not block. A crash may skip it."""
        self._after_commit.append(receiver)

    async def send(self, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        for callback in self._after_commit:
            postgres.after_commit(partial(callback, *args, **kwargs))
        return [await receiver(*args, **kwargs) for receiver in self._in_transaction]
