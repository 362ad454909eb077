"""One field of a state, for `parts/state_fields.html`: its value, and what its step changed."""

import contextlib
import difflib
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from django.template.defaultfilters import pluralize
from langgraph.graph import START

from portal.admin.showing import as_json
from portal.masking import Mask
from portal.text import shortened

LONGEST_VALUE = 20_000
MOST_DIFF_LINES = 200
MOST_ITEMS = 30
ABSENT: Any = object()
WRITER_NAMES = {START: "the input", "": "a command"}


@dataclass(frozen=True)
class Field:
    name: str
    text: str
    # Shown in place of a long value until the operator expands it.
    summary: str
    writers: list[str]
    # "added", "changed", "removed", or nothing.
    change: str
    # Each line with its sign.
    diff: list[tuple[str, str]]

    @property
    def is_long(self) -> bool:
        return len(self.text) > 160 or self.text.count("\n") > 4


def field_of(
    name: str, now: dict[str, Any], before: dict[str, Any], writers: list[str], mask: Mask
) -> Field:
    def shown(value: Any) -> str:
        return "" if value is ABSENT else as_json(mask.field(name, value))

    new, old = now.get(name, ABSENT), before.get(name, ABSENT)
    text = shown(new[-MOST_ITEMS:] if type(new) is list else new)
    summary = _count(len(new)) if type(new) is list else shortened(text, 60)
    if type(old) is list and type(new) is list:
        # Compare only the items that differ: a whole conversation is slow to turn into JSON.
        same = sum(1 for _ in takewhile(bool, map(_is_same, old, new)))
        old, new = old[same : same + MOST_ITEMS], new[same : same + MOST_ITEMS]
    change, diff = "", []
    if old is ABSENT:
        change = "added"
    elif new is ABSENT or not _is_same(old, new):
        change = "removed" if new is ABSENT else "changed"
        diff = _diff(*(_lines(shown(each), each) for each in (old, new)))
    names = [WRITER_NAMES.get(each, each) for each in writers]
    return Field(name, shortened(text, LONGEST_VALUE), summary, names, change, diff)


def _count(items: int) -> str:
    more = f", of which the last {MOST_ITEMS}" if items > MOST_ITEMS else ""
    return f"{items:,} item{pluralize(items)}{more}"


def _is_same(old: Any, new: Any) -> bool:
    """An array has no plain `==`, and NaN is unequal to itself."""
    with contextlib.suppress(Exception):
        if type(old) is type(new) and (old == new) is True:
            return True
    return as_json(old) == as_json(new)


def _lines(text: str, value: Any) -> list[str]:
    """Leaves out a list's brackets, because `value` may be only a slice of the list."""
    return text.splitlines()[1:-1] if type(value) is list and text[0] == "[" else text.splitlines()


def _diff(old: list[str], new: list[str]) -> list[tuple[str, str]]:
    """`difflib` is quadratic, so it gets only the start of what differs."""
    same = 0
    while same < min(len(old), len(new)) and old[same].rstrip(",") == new[same].rstrip(","):
        same += 1
    old, new = old[same:], new[same:]
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    lines = list(difflib.unified_diff(old[:MOST_DIFF_LINES], new[:MOST_DIFF_LINES], n=1))[3:]
    diff = [(" ", "…") if each[0] == "@" else (each[0], shortened(each[1:], 500)) for each in lines]
    is_cut = max(len(old), len(new)) > MOST_DIFF_LINES
    return [*diff, (" ", "… and more")] if is_cut else diff
