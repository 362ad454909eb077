"""Template filters for text and values that a model or a client wrote."""

from datetime import datetime, timedelta
from json import dumps
from typing import Any

import pydantic_core
from django import template
from django.utils import timezone
from django.utils.html import format_html
from django.utils.timesince import timesince, timeuntil

from consistency.base import payloads
from consistency.base.values.errors import UnreadableValue
from consistency.base.values.jsonform import to_plain
from consistency.effects.records import Status
from portal.masking import Mask
from portal.text import exact_time, shortened, spell_out, visible

register = template.Library()
register.filter(exact_time)
register.filter(shortened)
register.filter(visible)

# The label of each effect status, and the run status whose colour its badge uses.
EFFECT_STATUSES: dict[str, tuple[str, str]] = {
    Status.STARTED: ("started", "running"),
    Status.DONE: ("done", "success"),
    Status.NOT_PERFORMED: ("not performed", "pending"),
    Status.UNKNOWN: ("unknown", "error"),
}


@register.filter
def as_json(value: Any) -> str:
    text = pydantic_core.to_json(to_plain(value), indent=2).decode()
    return spell_out(text, lambda character: dumps(character)[1:-1])


@register.filter
def table_rows(value: Any) -> list[tuple[str, Any]]:
    plain = to_plain(value)
    if plain is None:
        return []
    return list(plain.items()) if isinstance(plain, dict) else [("value", plain)]


@register.filter
def cell(value: Any) -> str:
    """Shows text plainly and other values as JSON in a code font, so that 1 and "1" differ."""
    if isinstance(value, str) and value.strip():
        return format_html('<span class="il-text">{}</span>', visible(value))
    return format_html('<code class="il-text">{}</code>', as_json(value))


@register.filter
def badge(label: str, tone: str = "") -> str:
    """A label in the colour of the status `tone`. By default the label is itself the status."""
    return format_html('<span class="il-badge il-{}">{}</span>', tone or label, label)


@register.filter
def effect_badge(status: str) -> str:
    return badge(*EFFECT_STATUSES[status])


@register.filter
def ago(moment: datetime | None) -> str:
    if moment is None:
        return "\N{EN DASH}"
    is_recent = timezone.now() - moment < timedelta(minutes=1)
    return format_html(
        '<time datetime="{}" title="{}">{}</time>',
        moment.isoformat(),
        exact_time(moment),
        "just now" if is_recent else f"{timesince(moment, depth=1)} ago",
    )


@register.filter
def time_left(moment: datetime) -> str:
    left = moment - timezone.now()
    words = timeuntil(moment, depth=2) if left >= timedelta(minutes=1) else "under a minute"
    return format_html(
        '<time class="il-badge il-{}" datetime="{}" title="{}">{}</time>',
        "error" if left < timedelta(hours=1) else "pending",
        moment.isoformat(),
        exact_time(moment),
        f"expires in {words}" if left > timedelta() else "expired",
    )


@register.filter
def span(seconds: float) -> str:
    """A length of time, in the largest unit of which there are at least two."""
    for unit, size in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    return f"{round(seconds, 1 if seconds < 10 else 0):g} s"


@register.filter
def decoded(payload: bytes | None) -> Any:
    """A stored payload's value. An unreadable payload gives a note, so the page still opens."""
    try:
        return payloads.load(payload) if payload else {}
    except UnreadableValue as error:
        return {"unreadable": str(error)}


@register.filter
def masked(value: Any, mask: Mask) -> Any:
    return mask.hide(value)


@register.filter
def duration(length: timedelta | None) -> str:
    return "\N{EN DASH}" if length is None else span(max(length.total_seconds(), 0))
