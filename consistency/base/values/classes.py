"""Forms of the types that are stored with their class's name (codes 64 and up)."""

import functools
from collections.abc import Callable
from enum import Enum, Flag
from typing import Any

from pydantic import AnyUrl, BaseModel, ByteSize, PostgresDsn, Secret, SecretBytes, SecretStr
from pydantic_core import MultiHostUrl, Url

from consistency.base.values.errors import (
    UnreadableValue,
    UnstorableValue,
    builtin_base,
    changed_kind,
    label,
    unsupported,
)
from consistency.base.values.form import Form
from consistency.base.values.layout import Layout, layout_of
from consistency.base.values.names import Name, find, name_of, require_allowed
from consistency.base.values.pydantic_form import build_model, model_form

MODEL, RECORD, ENUM, FLAG, WRAPPER, EXCEPTION = range(64, 70)

SECRETS = (SecretStr, SecretBytes, Secret)
# The base that pydantic's URLs with several hosts share has no public name.
URLS = (AnyUrl, PostgresDsn.__mro__[1], Url, MultiHostUrl)
_WRAPPERS = (*SECRETS, *URLS, ByteSize)


def form_for(cls: Any) -> Form:
    if issubclass(cls, BaseModel):
        name_of(cls)
        return Form(MODEL, model_form(cls).parts, build_model, has_fields=True)
    parts: Callable[[Any], list[Any]]
    if issubclass(cls, Flag):
        code, parts = FLAG, _flag_parts
    elif issubclass(cls, Enum):
        code, parts = ENUM, _enum_parts
    elif issubclass(cls, BaseException):
        code, parts = EXCEPTION, _exception_parts
    elif issubclass(cls, _WRAPPERS):
        code, parts = WRAPPER, _wrapper_parts
    elif layout := layout_of(cls):
        code, parts = RECORD, functools.partial(_record_parts, layout)
    else:
        raise unsupported(cls)
    name = name_of(cls)
    has_fields = code in (RECORD, EXCEPTION)
    return Form(code, lambda value: [name, *parts(value)], BUILDERS[code], has_fields)


def _find(name: Name, base: Any, kind: str) -> Any:
    cls = find(name)
    require_allowed(cls)
    if not issubclass(cls, base):
        raise changed_kind(cls, kind)
    return cls


def _record_parts(layout: Layout, value: Any) -> list[Any]:
    return [layout.fields(value), layout.attributes(value)]


def _build_record(name: Name, stored: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """Neither __init__ nor __post_init__ runs, since the attributes that they set were stored."""
    cls = _find(name, object, "a class")
    layout = layout_of(cls)
    if layout is None or issubclass(cls, BaseModel):
        raise changed_kind(cls, "a dataclass or named tuple")
    # An attribute may have become a field since.
    fields = layout.fit(stored | {n: v for n, v in attributes.items() if n in layout.defaults})
    if issubclass(cls, tuple):
        value = tuple.__new__(cls, fields.values())
        attributes = {n: v for n, v in attributes.items() if n not in fields}
    else:
        value = object.__new__(cls)
        attributes = fields | attributes
    for attribute, item in attributes.items():
        # A property's data is among the other attributes, and its setter must not run twice.
        if not isinstance(getattr(cls, attribute, None), property):
            object.__setattr__(value, attribute, item)
    return value


def _enum_parts(member: Enum) -> list[Any]:
    if type(member).__members__.get(member._name_) is not member:
        raise UnstorableValue(
            f"a {label(type(member))} that is none of its declared members", "Store its value."
        )
    return [member._name_]


def _build_enum(name: Name, member: str) -> Any:
    cls = _find(name, Enum, "an enum")
    if member not in cls.__members__:
        raise UnreadableValue(
            f"Cannot read a stored {label(cls)}: it has no member {member!r}. "
            "Put the member back, if only as an alias."
        )
    return cls.__members__[member]


def _flag_parts(flags: Flag) -> list[Any]:
    members = [member for member in type(flags) if member in flags]
    unnamed_bits = flags.value - sum(member.value for member in members)
    return [[member.name for member in members], unnamed_bits]


def _build_flag(name: Name, members: list[str], bits: int) -> Any:
    cls = _find(name, Flag, "a flag")
    for member in members:
        bits |= _build_enum(name, member).value
    return cls(bits)


def _wrapper_parts(value: Any) -> list[Any]:
    if isinstance(value, SECRETS):
        inner = value.get_secret_value()
    else:
        inner = int(value) if isinstance(value, ByteSize) else str(value)
    _require_round_trip(value, lambda: type(value)(inner) == value)
    return [inner]


def _build_wrapper(name: Name, inner: Any) -> Any:
    return _find(name, _WRAPPERS, "a secret, URL or size")(inner)


def _exception_parts(error: BaseException) -> list[Any]:
    """Arguments and attributes. The traceback and the chain of causes are not data."""
    cls = type(error)
    _, arguments, *state = builtin_base(cls).__reduce__(error)
    attributes = Layout(cls, {}).attributes(error) | (state[0] if state else {})

    def comes_back() -> bool:
        rebuilt = _new_exception(cls, arguments, attributes)
        return (type(rebuilt), rebuilt.args, str(rebuilt)) == (cls, error.args, str(error))

    _require_round_trip(error, comes_back)
    return [list(arguments), attributes]


def _build_exception(name: Name, arguments: list[Any], attributes: dict[str, Any]) -> Any:
    return _new_exception(_find(name, BaseException, "an exception"), arguments, attributes)


def _new_exception(cls: type, arguments: Any, attributes: dict[str, Any]) -> Any:
    # A subclass's own __init__ often takes other arguments than those in `args`.
    base = builtin_base(cls)
    error = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    for name, item in attributes.items():
        object.__setattr__(error, name, item)
    return error


def _require_round_trip(value: Any, comes_back: Callable[[], bool]) -> None:
    try:
        faithful = comes_back()
    except Exception:
        faithful = False
    if not faithful:
        raise UnstorableValue(
            f"a {label(type(value))} that would not come back the same", "Convert it to plain data."
        )


BUILDERS: dict[int, Callable[..., Any]] = {
    MODEL: build_model,
    RECORD: _build_record,
    ENUM: _build_enum,
    FLAG: _build_flag,
    WRAPPER: _build_wrapper,
    EXCEPTION: _build_exception,
}
