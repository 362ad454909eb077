"""Options for a list of names."""

from collections.abc import Iterable


def choices_of(known: Iterable[str], current: str, *, blank: str) -> list[tuple[str, str]]:
    """The current value stays on offer even if it is no longer known, or saving would drop it."""
    return [("", blank), *((name, name) for name in sorted({*known, current} - {""}))]
