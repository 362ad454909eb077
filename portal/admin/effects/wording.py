"""An effect's history and forecast in words."""

from collections.abc import Iterable
from typing import Any

from consistency.effects.forecast import Fate, Forecast
from consistency.effects.records import Happening
from consistency.models import EffectEvent
from portal.admin.showing import badge, decoded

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
# Label, colour and reason, the most alarming first.
FATES = {
    Fate.UNSETTLED: ("unknown", "error", "Nothing runs until it is settled."),
    Fate.AGAIN: ("would happen again", "error", "It is not undone, and a new turn repeats it."),
    Fate.TRIED: ("would be tried again", "pending", "It did nothing the last time."),
    Fate.REPLAYED: (
        "would be replayed",
        "success",
        "If this turn goes on with the same values, its recorded outcome is used.",
    ),
    Fate.REPLAYED_BY_KEY: (
        "would be replayed",
        "success",
        "Until its key expires, the same key fields get its recorded result.",
    ),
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


def forecast_rows(forecasts: Iterable[Forecast]) -> list[tuple[Forecast, str, str]]:
    """Each with its badge and its reason."""
    in_order = sorted(forecasts, key=lambda each: list(FATES).index(each.fate))
    return [(each, badge(*FATES[each.fate][:2]), FATES[each.fate][2]) for each in in_order]
