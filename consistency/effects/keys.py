"""A digest of values that is the same in every process, and differs when the values do."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any

from pydantic import BaseModel

from consistency.base.values.codec import encode
from consistency.base.values.errors import UnstorableValue
from consistency.effects.errors import EffectError

LARGEST_EXPONENT = 5000


def digest_of(values: Mapping[str, Any], effect: str) -> str:
    parts = []
    for name, value in sorted(values.items()):
        try:
            encode(value)  # It refuses cycles and unknown types, and says where they are.
            parts.append([name, _canonical(value)])
        except ValueError as error:
            where = f"{error.cause} {error.path}" if isinstance(error, UnstorableValue) else error
            raise EffectError(
                f"{effect}: {name!r} cannot identify an effect, as it holds {str(where).strip()}. "
                "Name the values that do in key_fields."
            ) from None
    return hashlib.sha256(encode(parts)).hexdigest()


def _canonical(value: Any) -> bytes:
    """Equal values get equal bytes: a client's 500.0 is the same amount as its 500."""
    kind = type(value)
    if kind in (int, float, Decimal, Fraction):
        return encode(["number", *_ratio(value)])
    if isinstance(value, Mapping):
        pairs = sorted([_canonical(key), _canonical(item)] for key, item in value.items())
        return encode(["mapping", pairs])
    if isinstance(value, set | frozenset):
        return encode(["set", sorted(map(_canonical, value))])
    if isinstance(value, list | tuple | deque):
        return encode([kind.__name__, list(map(_canonical, value))])
    if isinstance(value, datetime) and value.tzinfo:
        return encode(value.astimezone(UTC))
    # By bare class name, so that moving a class does not make a done effect look new.
    if isinstance(value, BaseModel):
        return encode(["object", kind.__name__, _canonical(dict(value))])
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return encode(["object", kind.__name__, _canonical(fields)])
    if isinstance(value, Enum):
        return encode(["member", kind.__name__, value.name or value.value])
    return encode(value)


def _ratio(number: int | float | Decimal | Fraction) -> tuple[int, int]:
    if isinstance(number, float):
        # As written: the float 19.99 and Decimal("19.99") are one price.
        number = Decimal(repr(number))
    if isinstance(number, Decimal) and not (
        number.is_finite() and abs(number.adjusted()) < LARGEST_EXPONENT
    ):
        raise ValueError("a number that is NaN, infinite or out of range")
    return number.as_integer_ratio()
