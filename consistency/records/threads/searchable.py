"""The small part of metadata and state that is kept as `jsonb`, where it can be searched."""

import json
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

from consistency.base.encryption_keys import keyring

MOST_FIELDS = 50
LONGEST_TEXT = 256
LARGEST_NESTED = 2048
VALUES_RULE = (
    f"Only the first {MOST_FIELDS} top-level fields that hold a number, a boolean, null or a text "
    f"of up to {LONGEST_TEXT} characters without NUL can."
)
METADATA_RULE = f"{VALUES_RULE} So can lists and objects of those, up to {LARGEST_NESTED} bytes."


def searchable(fields: Any) -> str:
    """The first top-level fields that hold a short text, a number, a boolean or null, as JSON."""
    items = fields.items() if isinstance(fields, Mapping) else ()
    kept = ((key, value) for key, value in items if _fits(key) and _fits(value))
    return json.dumps(dict(islice(kept, MOST_FIELDS)))


def searchable_metadata(metadata: Mapping[str, Any]) -> str:
    """The same, with small lists and objects too."""
    kept = (
        (key, value)
        for key, value in metadata.items()
        if _fits(key) and _is_plain(value) and len(json.dumps(value)) <= LARGEST_NESTED
    )
    return json.dumps(dict(islice(kept, MOST_FIELDS)))


def searchable_state(values: Any) -> str:
    return "{}" if keyring().writing else searchable(values)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_fits, value)) and all(map(_is_plain, value.values()))
    return all(map(_is_plain, value)) if type(value) is list else _fits(value)


def _fits(value: Any) -> bool:
    if type(value) is str:
        return len(value) <= LONGEST_TEXT and "\0" not in value  # jsonb cannot hold NUL.
    if type(value) is float:
        return math.isfinite(value)
    return value is None or (type(value) in (bool, int) and value.bit_length() < 128)
