"""What a run takes from its assistant."""

import contextlib
from typing import Any

from consistency.refusals import NotFound
from consistency.runs.order import Order
from portal.assistants.rows import details_of, find_assistant
from portal.deployment import Deployment, find_deployment


async def find_preset(client: int, name: str) -> tuple[Deployment, Order]:
    """The graph, and an order that holds only the assistant's settings."""
    with contextlib.suppress(NotFound):
        return find_deployment(name), Order(client=client)
    assistant = await find_assistant(client, name)
    details = details_of(assistant)
    return find_deployment(assistant.graph_id), Order(
        client=client,
        assistant_id=assistant.assistant_id if assistant.details else None,
        config=details["config"],
        context=details["context"] or None,
    )


def apply_preset(preset: Order, order: Order) -> None:
    """The run's own settings win, key by key."""
    order.client, order.assistant_id = preset.client, preset.assistant_id
    order.context = _overlaid(preset.context, order.context)
    order.config = preset.config | {
        section: _overlaid(preset.config.get(section), given)
        for section, given in order.config.items()
    }


def _overlaid(saved: Any, given: Any) -> Any:
    if isinstance(saved, dict) and isinstance(given, dict):
        return saved | given
    return saved if given is None else given
