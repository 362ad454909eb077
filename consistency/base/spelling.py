"""Guessing which name was meant, for error messages."""

import difflib
from collections.abc import Collection


def closest_match(name: str, candidates: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, sorted(candidates), n=1, cutoff=0)), None)


def nearest_hint(name: object, valid: Collection[str]) -> str:
    """A sentence to append, with its leading space, or nothing."""
    nearest = closest_match(str(name), valid)
    return f" The nearest is {nearest!r}." if nearest else ""
