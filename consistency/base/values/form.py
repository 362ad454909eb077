"""A form says how one type is taken apart for storage. It is stored as a msgpack extension."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Form(NamedTuple):
    # The extension's code. Codes and the order of parts are the stored format: never change one.
    code: int
    # The parts may be any storable values.
    parts: Callable[[Any], Sequence[Any]]
    # Takes the parts as arguments.
    build: Callable[..., Any]
    # Whether dicts among the parts hold attributes, which an error shows as `.name`.
    has_fields: bool = False
