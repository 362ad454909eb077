"""Lengths of time as people type them, such as 2 days 4 hours."""

import re
from datetime import timedelta
from typing import Any

from django import forms
from django.template.defaultfilters import pluralize
from unfold.widgets import UnfoldAdminTextInputWidget

UNITS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
SPELLINGS = {
    spelling: seconds
    for unit, seconds in UNITS.items()
    for spelling in (unit, f"{unit}s", unit[0], unit[:3], f"{unit[:3]}s")
} | {"hr": 3600, "hrs": 3600}
SPAN_PART = r"([0-9]{1,9})\s*([a-z]+)[\s,]*"


def in_words(span: timedelta) -> str:
    parts, left = [], int(span.total_seconds())
    for unit, seconds in UNITS.items():
        count, left = divmod(left, seconds)
        if count:
            parts.append(f"{count} {unit}{pluralize(count)}")
    return " ".join(parts)


class SpanField(forms.Field):
    """Needs a unit. Django's own field reads "2" as two seconds, and "2:00" as two minutes."""

    widget = UnfoldAdminTextInputWidget

    def prepare_value(self, value: Any) -> Any:
        return in_words(value) if isinstance(value, timedelta) else value

    def to_python(self, value: Any) -> timedelta | None:
        text = (value or "").strip().lower()
        parts = re.findall(SPAN_PART, text)
        if not re.fullmatch(f"({SPAN_PART}){{0,4}}", text) or any(
            unit not in SPELLINGS for _, unit in parts
        ):
            raise forms.ValidationError("Enter a span such as 30 minutes, 4 hours or 2 days.")
        seconds = sum(int(count) * SPELLINGS[unit] for count, unit in parts)
        if seconds > timedelta.max.total_seconds() / 2:
            raise forms.ValidationError("This span is too long.")
        return timedelta(seconds=seconds) if text else None
