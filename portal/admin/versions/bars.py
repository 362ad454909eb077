"""Rows for `parts/bars.html`, a bar chart that needs no script and no style attribute."""

from collections.abc import Iterable
from typing import NamedTuple


class Bar(NamedTuple):
    label: str
    value: int
    # As for a badge: success, pending, error or running.
    tone: str = ""
    # Of the full width. As text, so that no locale puts a comma in it.
    percent: str = "0"


def scaled(bars: Iterable[Bar], full: int | None = None) -> list[Bar]:
    """By default the longest takes the full width. Any value above zero can be seen."""
    bars = list(bars)
    full = full or max((bar.value for bar in bars), default=0) or 1
    return [
        bar._replace(percent=f"{min(100, max(0.5, 100 * bar.value / full)):.1f}")
        if bar.value
        else bar
        for bar in bars
    ]
