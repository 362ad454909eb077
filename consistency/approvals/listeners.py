"""Telling the rest of the product what happens to actions."""

from collections.abc import Awaitable, Callable
from enum import StrEnum


class ActionEvent(StrEnum):
    OPENED = "opened"
    # Claimed, released, edited, brought under a rule, or approved by one of several.
    UPDATED = "updated"
    # An edit or a rule has given it to a group that it was not for when it opened.
    ASSIGNED = "assigned"
    ESCALATED = "escalated"
    # Approved or rejected by an operator, or answered by a client.
    DECIDED = "decided"
    EXPIRED = "expired"
    SUPERSEDED = "superseded"


# Each is called inside the change's transaction, with the ids of the actions, and must be quick.
listeners: list[Callable[[ActionEvent, list[int]], Awaitable[None]]] = []


async def announce(change: ActionEvent, actions: list[int]) -> None:
    for listener in listeners if actions else ():
        await listener(change, actions)
