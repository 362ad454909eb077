"""Placeholders, for display only, for stored values that the running code cannot rebuild."""

import contextlib
from collections.abc import Collection
from typing import Any

from consistency.base.values import classes
from consistency.base.values.errors import UnreadableValue
from consistency.base.values.layout import excluded_fields
from consistency.base.values.names import find


class Remains(dict[str, Any]):
    """The stored fields of an instance whose class has since moved or changed."""

    _excluded: Collection[str] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __hash__(self) -> int:  # type: ignore[override]
        """The instance may have been a key, or in a set."""
        return id(self)


def fields_shown(remains: Remains) -> dict[str, Any]:
    """A function, since a method of `Remains` could hide a field of the same name."""
    return {name: item for name, item in remains.items() if name not in remains._excluded}


class Unreadable:
    """Stands for a value that has no fields. Its parts may be a secret, so none is kept."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


def placeholder_for(code: int, parts: list[Any], cause: UnreadableValue) -> Any:
    """An enum member becomes its name. Every other placeholder is unstorable."""
    if code == classes.ENUM:
        return parts[1]
    if code not in (classes.MODEL, classes.RECORD):
        return Unreadable(str(cause))
    extras = parts[3] if code == classes.MODEL and len(parts) > 3 else {}
    remains = Remains(extras | parts[1])
    with contextlib.suppress(Exception):
        remains._excluded = excluded_fields(find(parts[0]))
    return remains
