"""The signal that tells the rest of the product what happens to actions."""

from enum import StrEnum

from consistency.base.signal import Signal


class ActionEvent(StrEnum):
    OPENED = "opened"
    # Claimed, released, edited, brought under a rule, or approved by one of several.
    UPDATED = "updated"
    # An edit or a rule has added a group that may decide the action.
    ASSIGNED = "assigned"
    ESCALATED = "escalated"
    # Approved or rejected by an operator, or answered by a client.
    DECIDED = "decided"
    EXPIRED = "expired"
    SUPERSEDED = "superseded"


# Receivers get the event and the ids of the actions.
actions_changed: Signal[[ActionEvent, list[int]], None] = Signal()


async def announce(event: ActionEvent, actions: list[int]) -> None:
    if actions:
        await actions_changed.send(event, actions)
