"""The small part of metadata and state that is kept as `jsonb`, where it can be searched."""

import json
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

from consistency.encryption.keys import keyring

MOST_FIELDS = 50
LONGEST_TEXT = 256


def searchable(fields: Any) -> str:
    """The first top-level fields that hold a short text, a number, a boolean or null, as JSON."""
    items = fields.items() if isinstance(fields, Mapping) else ()
    kept = ((key, value) for key, value in items if _fits(key) and _fits(value))
    return json.dumps(dict(islice(kept, MOST_FIELDS)))


def searchable_state(values: Any) -> str:
    return "{}" if keyring().writing else searchable(values)


def _fits(value: Any) -> bool:
    if type(value) is str:
        return len(value) <= LONGEST_TEXT and "\0" not in value  # jsonb cannot hold NUL.
    if type(value) is float:
        return math.isfinite(value)
    return value is None or (type(value) in (bool, int) and value.bit_length() < 128)
