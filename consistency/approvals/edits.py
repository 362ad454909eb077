"""Applying edits, which arrive as JSON, to values that must keep their types."""

from collections.abc import Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from consistency.base.errors import Invalid
from consistency.base.values.jsonform import to_json, to_plain


def edited_value(shown: Any, edits: Mapping[str, Any]) -> Any:
    """Apply `edits` to the fields of any value. A value with no fields is edited as "value"."""
    if isinstance(shown, dict):
        return edited_args(shown, edits)
    if isinstance(fields := to_plain(shown), dict):
        return _as_type_of(shown, edited_args(fields, edits), "pending_action")
    return edited_args({"value": shown}, edits)["value"]


def edited_args(shown: dict[str, Any], edits: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with JSON `edits` applied. Each keeps the type that the node gave it."""
    if unknown := edits.keys() - shown.keys():
        raise Invalid(f"The action has no argument {min(unknown)!r}.")
    return shown | {name: _as_type_of(shown[name], edit, name) for name, edit in edits.items()}


def _as_type_of(shown: Any, edit: Any, name: str) -> Any:
    if to_json(edit) == to_json(shown):
        return shown
    if shown is None:
        return edit
    if type(shown) is type(edit) is dict:
        return {key: _as_part_of(shown.get(key), part, name) for key, part in edit.items()}
    if type(shown) is type(edit) is list and len(set(map(type, shown))) == 1:
        # Items added at the end take the type of the last item.
        return [_as_part_of(shown[min(n, len(shown) - 1)], e, name) for n, e in enumerate(edit)]
    try:
        return TypeAdapter(type(shown)).validate_json(to_json(edit), strict=True)
    except (ValidationError, PydanticUserError):
        raise Invalid(f"The argument {name!r} must be of type {type(shown).__name__}.") from None


def _as_part_of(shown: Any, edit: Any, name: str) -> Any:
    """A nested JSON value may change its type, but a Decimal must not turn into text."""
    is_free = edit is None or type(shown) in (bool, int, float, str)
    return edit if is_free else _as_type_of(shown, edit, name)
