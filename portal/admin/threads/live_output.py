"""The latest output of a running run, in the stream modes that its client asked for."""

import json
import uuid
from typing import Any

from redis.exceptions import RedisError

from consistency.queue.follow import latest_events
from portal.admin.showing import as_json
from portal.admin.threads.conversation import text_in
from portal.masking import Mask
from portal.text import shortened

MOST_LINES = 12
LONGEST_LINE = 1500


async def output_of(run_id: uuid.UUID, mask: Mask) -> list[tuple[str, str]] | None:
    """Each line with its source, oldest first. None if Redis does not answer."""
    try:
        events = await latest_events(run_id)
    except RedisError:
        return None
    lines: dict[Any, tuple[str, Any]] = {}
    for event in events:
        mode = event.name.partition("|")[0]
        if mode == "messages":
            token, metadata = json.loads(event.data)
            _, so_far = lines.get(token.get("id"), ("", ""))
            text = so_far + text_in(token.get("content", ""))
            lines[token.get("id")] = (metadata or {}).get("langgraph_node", "model"), text
        elif mode in ("messages/partial", "messages/complete"):
            (message,) = json.loads(event.data)
            lines[mode, message.get("id")] = "model", text_in(message.get("content", ""))
        elif mode == "updates":
            for node, update in json.loads(event.data).items():
                wrote = ", ".join(update) if isinstance(update, dict) else ""
                lines[event.position, node] = node, f"wrote {wrote}" if wrote else "finished"
        elif mode == "custom":
            lines[event.position] = mode, json.loads(event.data)
    # Masked only now, since a secret may be spread over several tokens.
    latest = mask.hide([line for line in lines.values() if line[1]][-MOST_LINES:])
    return [(source, _in_line(value, mask)) for source, value in latest]


def _in_line(value: Any, mask: Mask) -> str:
    if isinstance(value, str):
        value = mask.excerpt(value)  # The latest tokens may hold only a part of a secret.
        return value if len(value) <= LONGEST_LINE else f"…{value[-LONGEST_LINE:]}"
    return shortened(" ".join(as_json(value).split()), LONGEST_LINE)
