"""An effect's history in words."""

from collections.abc import Iterable
from typing import Any

from consistency.effects.records import Happening
from consistency.models import EffectEvent
from portal.admin.showing import decoded

HAPPENINGS: dict[str, str] = {
    Happening.SENT: "About to be called.",
    Happening.ASKED: "The provider was asked what happened.",
    Happening.RETURNED: "It returned.",
    Happening.DECLINED: "The answer was that nothing had been done.",
    Happening.RAISED: "It raised an error.",
    Happening.UNSTORABLE: "It returned a result that cannot be stored.",
    Happening.SETTLED_DONE: "{by} decided that it happened.",
    Happening.SETTLED_NOT_DONE: "{by} decided that it did not happen.",
}


def history_of(events: Iterable[EffectEvent]) -> list[dict[str, Any]]:
    entries = []
    for event in events:
        is_result = event.what == Happening.RETURNED
        detail = {} if is_result else decoded(event.detail)
        parts = [detail.get(name) for name in ("error", "message", "unreadable")]
        text = HAPPENINGS.get(event.what, event.what).format(by=event.by)
        note = ": ".join(filter(None, parts))
        entries.append({"event": event, "text": text, "note": note, "is_result": is_result})
    return entries
