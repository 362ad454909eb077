"""An effect's history in words."""

from collections.abc import Iterable
from typing import Any

from consistency.effects.records import EffectEventKind
from consistency.models import EffectEvent
from portal.admin.showing import decoded

EVENT_WORDS: dict[str, str] = {
    EffectEventKind.SENT: "The call was about to be made.",
    EffectEventKind.ASKED: "The provider was asked what happened.",
    EffectEventKind.RETURNED: "The call returned a result.",
    EffectEventKind.DECLINED: "The answer was that nothing had been done.",
    EffectEventKind.RAISED: "The call raised an error.",
    EffectEventKind.UNSTORABLE: "The call returned a result that cannot be stored.",
    EffectEventKind.SETTLED_DONE: "{by} decided that it happened.",
    EffectEventKind.SETTLED_NOT_DONE: "{by} decided that it did not happen.",
}


def history_of(events: Iterable[EffectEvent]) -> list[dict[str, Any]]:
    entries = []
    for event in events:
        is_result = event.what == EffectEventKind.RETURNED
        detail = {} if is_result else decoded(event.detail)
        parts = [detail.get(name) for name in ("error", "message", "unreadable")]
        text = EVENT_WORDS.get(event.what, event.what).format(by=event.by)
        note = ": ".join(filter(None, parts))
        entries.append({"event": event, "text": text, "note": note, "is_result": is_result})
    return entries
