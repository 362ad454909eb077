"""What the ledger knows of the tool calls in a step that was never stored.

A `ToolNode` stores its calls' results together, so one call that is cut short loses them all.
A model that was told that a payment has no result would make it again.
"""

from collections.abc import Collection
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.types import Command

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.values.errors import UnreadableValue
from consistency.base.values.jsonform import to_json, to_plain
from consistency.effects.history import calls_after
from consistency.effects.intents import shortened
from consistency.effects.records import Status
from consistency.storage.checkpoints import queries

TOOK_EFFECT = "This call took effect, but its turn ended before its result was stored."
NOT_PERFORMED = "This call was not performed: it did nothing, and its turn has ended."
MAY_HAVE_ACTED = (
    "This call has no result, but may have taken effect: its step has done {}. "
    "Check before you repeat it."
)
ENDED = """
SELECT name, arguments, status, result FROM consistency_effect
WHERE id = ANY(%(effects)s::bigint[]) AND status IN ('done', 'not_performed') AND kind = 'call'
ORDER BY status, id
"""


async def recorded_answers(
    thread: int, calls: list[ToolCall], answered: Collection[Any]
) -> dict[Any, tuple[str, bool]]:
    """Map call ids to their text and whether they are done. Each record answers one call."""
    head = await queries.newest(thread, "", 1)
    effects = [use.effect_id for use in await calls_after(head)] if head else []
    unused = await postgres.fetch(ENDED, effects=effects)
    answers = {}
    # A record includes defaults, so a call with fewer arguments could match another call's record.
    for call in sorted(calls, key=lambda call: (-len(call["args"]), call["id"] not in answered)):
        if record := next((each for each in unused if _is_of(call, each)), None):
            unused.remove(record)
            is_done = record.status == Status.DONE
            answers[call["id"]] = _text_of(record.result) if is_done else NOT_PERFORMED, is_done
    # A tool may call an effect that has another name, or other arguments.
    if names := sorted({each.name for each in unused if each.status == Status.DONE}):
        for call in calls:
            answers.setdefault(call["id"], (MAY_HAVE_ACTED.format(", ".join(names)), False))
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
    # These can hold state updates and artifacts, which the model must not see.
    parts = result if isinstance(result, list) else [result]
    if any(isinstance(part, Command | ToolMessage | tuple) for part in parts):
        return TOOK_EFFECT
    return result if isinstance(result, str) else to_json(result).decode()
