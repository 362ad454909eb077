"""A rule's condition on an action's arguments, such as `amount` over 500."""

import operator
from decimal import Decimal, InvalidOperation
from typing import Any

from consistency.base.values.jsonform import to_plain

COMPARISONS = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "!=": operator.ne,
}


def holds(field: str, comparison: str, limit: str, args: Any) -> bool:
    """Whether the condition is met. True for a missing or malformed value, to be safe."""
    try:
        value = to_plain(args)
        for step in field.split("."):
            value = value[int(step)] if isinstance(value, list) else value[step]
        if (number := as_number(limit)) is not None:
            # A Decimal's JSON form is a string.
            actual = as_number(str(value)) if type(value) in (int, float, str) else None
            return actual is None or bool(COMPARISONS[comparison](actual, number))
        text = str(value).lower() if isinstance(value, bool) else value
        # The provider may read "eur" or "EUR " as EUR, so both match `= EUR` and also `!= EUR`.
        if comparison == "=":
            return bool(text.strip().casefold() == limit.casefold())
        return bool(comparison != "!=" or text != limit)
    except (LookupError, TypeError, ValueError, AttributeError):
        return True


def as_number(text: str) -> Decimal | None:
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    return number if number.is_finite() else None
