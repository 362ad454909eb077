"""Why a value cannot be written or read. No message holds the value, which may be a secret."""

import json
from typing import Any

_STEPS_SHOWN = 12
_KEY_CHARACTERS_SHOWN = 60


class UnstorableValue(ValueError):
    """A value that would not come back exactly, or that has no JSON form."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix
        # Filled in as the error propagates, so that storable values pay nothing for the path.
        self.steps: list[str] = []

    @property
    def path(self) -> str:
        """Where the value sits, such as `["order"].items[2]`. Empty at the top."""
        more = "..." if len(self.steps) > _STEPS_SHOWN else ""
        return "".join(self.steps[:_STEPS_SHOWN]) + more

    def inside(self, step: str) -> None:
        self.steps.insert(0, step)

    def __str__(self) -> str:
        where = f" at {self.path}" if self.steps else ""
        return f"Cannot store {self.cause}{where}. {self.fix}"


class UnreadableValue(ValueError):
    """Stored bytes that are damaged, or that the running code cannot rebuild."""


def key_step(key: object) -> str:
    if type(key) is str:
        # The admin recognises and masks a truncated secret only if "..." follows it.
        mark = "..." if len(key) > _KEY_CHARACTERS_SHOWN else ""
        return f"[{json.dumps(key[:_KEY_CHARACTERS_SHOWN] + mark)}]"
    if type(key) is int and key.bit_length() <= 64:
        return f"[{key}]"
    return f"[<{type(key).__name__} key>]"


def field_step(name: object) -> str:
    return f".{name}" if type(name) is str and name.isidentifier() else key_step(name)


def label(cls: type) -> str:
    """A class's name as people write it, and as `interlock.allowed_types` takes it."""
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UnstorableValue(
            "a string with a lone surrogate (half of a character)",
            'Clean it first, for example with text.encode(errors="replace").decode().',
        ) from None
    return text


def too_deep(limit: int) -> UnstorableValue:
    return UnstorableValue(
        f"a value that contains itself or is nested more than {limit} levels deep",
        "Break the cycle or flatten the value.",
    )


def builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def unsupported(cls: type) -> UnstorableValue:
    bases = [label(base) for base in cls.__mro__]
    builtin = builtin_base(cls)
    if "django.db.models.base.Model" in bases:
        fix = "Store the Django model's primary key, and load the row where it is needed."
    elif "django.utils.functional.Promise" in bases:
        fix = "It is a lazy string: call str() on it."
    elif "datetime.tzinfo" in bases:
        fix = "Convert the time with astimezone() to datetime.UTC or a zoneinfo.ZoneInfo."
    elif builtin not in (cls, object, type):
        fix = f"Convert it to a plain {builtin.__name__}."
    else:
        fix = "Convert it to plain data, a dataclass or a pydantic model."
    return UnstorableValue(f"a value of type {label(cls)}", fix)


def changed_kind(cls: type, kind: str) -> UnreadableValue:
    return UnreadableValue(
        f"Cannot read a stored {label(cls)}: it was stored as {kind}, which the class is not."
    )
