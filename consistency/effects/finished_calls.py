"""What the ledger knows of the tool calls in a step that was never stored.

A `ToolNode` stores its calls' results together, so one call that is cut short loses them all.
A model that was told that a payment has no result would make it again.
"""

from collections.abc import Collection
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.types import Command

from consistency import payloads
from consistency.connections import postgres
from consistency.effects.forecast import Fate, forecast
from consistency.effects.intents import shortened
from consistency.values.errors import UnreadableValue
from consistency.values.jsonform import to_json, to_plain

TOOK_EFFECT = "This call took effect, but its turn ended before its result was stored."
DONE = """
SELECT name, arguments, result FROM consistency_effect
WHERE id = ANY(%(effects)s::bigint[]) AND status = 'done' AND kind = 'call' ORDER BY id
"""


async def recorded_answers(
    thread: int, calls: list[ToolCall], answered: Collection[Any]
) -> dict[Any, str]:
    """By call id. A record answers one call, which must have its name and arguments."""
    effects = [each.effect for each in await forecast(thread) if each.fate is Fate.REPLAYED]
    unused = await postgres.fetch(DONE, effects=effects)
    answers = {}
    # A record also has the defaults, so a call with fewer arguments could take another's.
    for call in sorted(calls, key=lambda call: (-len(call["args"]), call["id"] not in answered)):
        if record := next((each for each in unused if _is_of(call, each)), None):
            unused.remove(record)
            answers[call["id"]] = _text_of(record.result)
    return answers


def _is_of(call: ToolCall, record: Any) -> bool:
    if record.name != call["name"]:
        return False
    try:
        recorded = payloads.load(record.arguments)
    except UnreadableValue:
        return False
    return all(
        name in recorded and shortened(value) in (recorded[name], to_plain(recorded[name]))
        for name, value in call["args"].items()
    )


def _text_of(stored: bytes) -> str:
    try:
        result = payloads.load(stored)
    except UnreadableValue:
        return TOOK_EFFECT
    if isinstance(result, ToolMessage):
        return str(result.text)
    # These can hold state updates and artifacts, which are not for the model's eyes.
    parts = result if isinstance(result, list) else [result]
    if any(isinstance(part, Command | ToolMessage | tuple) for part in parts):
        return TOOK_EFFECT
    return result if isinstance(result, str) else to_json(result).decode()
