"""The one JSON form in which the API, streams and the admin show a value."""

import base64
import contextlib
import functools
import ipaddress
import json
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import pydantic_core
from langchain_core.messages.base import TextAccessor
from langchain_core.runnables.utils import AddableDict
from langgraph.types import Interrupt, Send
from pydantic import BaseModel, ByteSize, RootModel, TypeAdapter

from consistency.base.values import arrays
from consistency.base.values.classes import SECRETS, URLS
from consistency.base.values.errors import (
    UnstorableValue,
    check_text,
    field_step,
    key_step,
    label,
    too_deep,
    unsupported,
)
from consistency.base.values.layout import excluded_fields, layout_of
from consistency.base.values.remains import Remains, Unreadable, fields_shown

# Above the codec's limit, since a response wraps what was stored.
MAX_DEPTH = 220
MAX_DEPTH_REPLACED = 20

_NATIVE = frozenset({type(None), bool, int})
_SHOWN_AS_TEXT = (
    *(Decimal, UUID, PurePath, TextAccessor, *URLS),
    *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv6Address, ipaddress.IPv6Network),
)

# Takes a value and the levels of nesting left, and returns plain data.
Show = Callable[[Any, int], Any]
# A page of history holds each message many times. The model is kept so that its id is not reused.
_models_shown: ContextVar[dict[int, tuple[Any, Any]] | None] = ContextVar("shown", default=None)


def to_json(value: Any) -> bytes:
    """Strict JSON in UTF-8, on one line. Raises UnstorableValue for a value with no JSON form."""
    token = _models_shown.set({})
    try:
        return pydantic_core.to_json(to_plain(value))
    finally:
        _models_shown.reset(token)


def to_plain(value: Any) -> Any:
    """What `to_json` writes, as new dicts, lists, strings, numbers, booleans and None."""
    try:
        return _plain(value, MAX_DEPTH)
    except RecursionError:
        raise too_deep(MAX_DEPTH) from None


def to_json_anyway(value: Any) -> bytes:
    """For an API response, which must not fail because one value has no JSON form."""
    try:
        return to_json(value)
    except Exception:
        return to_json(showable(value))


def showable(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The value, with a note in place of each part that has no JSON form.

    Every stored value has a JSON form, but a reducer, migration or default may return one without.
    """
    with contextlib.suppress(Exception):
        to_json(value)
        return value
    if id(value) not in within and len(within) < MAX_DEPTH_REPLACED:
        within = (*within, id(value))
        with contextlib.suppress(Exception):
            if type(value) in (list, tuple, deque, set, frozenset):
                return [showable(item, within) for item in value]
            if parts := _parts_shown(value):
                return {showable(k, within): showable(v, within) for k, v in parts.items()}
    return f"<A value of type {label(type(value))}, which has no JSON form.>"


def _parts_shown(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return fields_shown(value) if isinstance(value, Remains) else value
    if isinstance(value, Interrupt):
        return {"id": value.id, "value": value.value}
    if layout := layout_of(value.__class__):
        hidden = excluded_fields(type(value))
        return {name: item for name, item in layout.fields(value).items() if name not in hidden}
    return None


def _plain(value: Any, levels: int) -> Any:
    cls: Any = type(value)
    if cls is str:
        return value if value.isascii() else check_text(value)
    if cls in _NATIVE:
        return value
    if cls is float:
        return value if math.isfinite(value) else json.dumps(value)
    if not levels:
        raise too_deep(MAX_DEPTH)
    return _show_for(cls)(value, levels - 1)


def _list(items: Iterable[Any], levels: int) -> list[Any]:
    plain: list[Any] = []
    try:
        for item in items:
            plain.append(_plain(item, levels))
    except UnstorableValue as error:
        error.inside(f"[{len(plain)}]")
        raise
    return plain


def _set(items: Iterable[Any], levels: int) -> list[Any]:
    plain = _list(items, levels)
    numbers_or_text = all(type(item) in (int, float) for item in plain) or all(
        type(item) is str for item in plain
    )
    return sorted(plain, key=None if numbers_or_text else pydantic_core.to_json)


def _dict(items: dict[Any, Any], levels: int, step: Callable[[Any], str] = key_step) -> Any:
    plain: dict[str, Any] = {}
    try:
        for key, item in items.items():
            name = key if type(key) is str and key.isascii() else _key(key, items, plain, levels)
            cls = type(item)
            if item is None or (cls is str and item.isascii()):
                plain[name] = item
            elif (cls is dict or cls is list) and not item:
                plain[name] = cls()
            else:
                plain[name] = _plain(item, levels)
    except UnstorableValue as error:
        error.inside(step(key))
        raise
    return plain


def _key(key: Any, items: dict[Any, Any], taken: dict[str, Any], levels: int) -> str:
    if type(key) is str:
        return check_text(key)
    plain = _plain(key, levels)
    text = name = plain if type(plain) is str else pydantic_core.to_json(plain).decode()
    # A str enum equals its text, so finding the text in `items` may be finding the key itself.
    while name in taken or (name in items and not (isinstance(key, str) and key == name)):
        name = f"{text} ({type(key).__name__} {len(taken)})" if name == text else name + "'"
    return name


@functools.lru_cache(maxsize=4096)
def _show_for(cls: Any) -> Show:
    if cls in (dict, OrderedDict, Counter, defaultdict, AddableDict):
        return _dict
    if cls is Remains:
        return lambda value, levels: _dict(fields_shown(value), levels, field_step)
    if cls in (list, tuple, deque):
        return _list
    if cls in (set, frozenset):
        return _set
    if issubclass(cls, BaseModel) and not issubclass(cls, RootModel):
        return _show_model(cls)
    if issubclass(cls, Enum):
        return _enum
    if issubclass(cls, Interrupt):
        return lambda value, levels: _dict(_interrupt(value), levels, field_step)
    if simpler := _simpler(cls):
        return lambda value, levels: _plain(simpler(value), levels + 1)
    if layout := layout_of(cls):
        return lambda value, levels: _dict(layout.fields(value), levels, field_step)
    raise unsupported(cls)


def _show_model(cls: type[BaseModel]) -> Show:
    shown = [name for name, field in cls.model_fields.items() if not field.exclude]
    all_shown = set(shown)

    def show(model: BaseModel, levels: int) -> Any:
        known = _models_shown.get()
        if known and (earlier := known.get(id(model))):
            return earlier[1]
        fields = model.__dict__
        if fields.keys() != all_shown:
            fields = {name: fields[name] for name in shown if name in fields}
        if extras := model.__pydantic_extra__:
            # An extra can bear the name of a field that has an alias.
            fields = fields | {f"{n} (extra)" if n in fields else n: v for n, v in extras.items()}
        plain = _dict(fields, levels, field_step)
        if known is not None:
            known[id(model)] = model, plain
        return plain

    return show


def _enum(member: Enum, levels: int) -> Any:
    try:
        return _plain(member.value, levels)
    except UnstorableValue:
        # A member is stored by name, so its value can be anything.
        return member.name


def _interrupt(interrupt: Interrupt[Any]) -> dict[str, Any]:
    fields = {"id": interrupt.id, "value": interrupt.value}
    schema: Any = interrupt.response_schema
    if schema is not None:
        is_class = isinstance(schema, type)
        fields["response_schema"] = TypeAdapter(schema).json_schema() if is_class else schema
    return fields


def _exception(error: BaseException) -> dict[str, str]:
    # Showing an error must not fail on the broken text or object that may have caused it.
    try:
        message = str(error).encode(errors="backslashreplace").decode()
    except Exception:
        message = "<exception str() failed>"
    return {"error": type(error).__name__, "message": message}


def _numpy(value: Any) -> Any:
    plain = value.tolist()
    # Extended-precision numbers have no Python type, so tolist() returns them unchanged.
    return str(plain) if type(plain) is type(value) else plain


def _simpler(cls: Any) -> Callable[[Any], Any] | None:
    """How to turn a value into a simpler one that has the same JSON form."""
    rules: list[tuple[Any, Callable[[Any], Any]]] = [
        (RootModel, lambda v: v.root),
        (Send, lambda v: {"node": v.node, "input": v.arg}),
        (BaseException, _exception),
        (Unreadable, lambda v: f"<{v.cause}>"),
        (SECRETS, lambda v: "**********"),
        (_SHOWN_AS_TEXT, str),
        (ByteSize, int),
        ((bytes, bytearray), lambda v: base64.b64encode(v).decode()),
        ((datetime, date, time), lambda v: v.isoformat()),
        (timedelta, lambda v: v.total_seconds()),
        (tzinfo, lambda v: v.tzname(None) or str(v)),
        # Through Decimal, because str() refuses an int of over 4,300 digits.
        (Fraction, lambda v: f"{Decimal(v.numerator)}/{Decimal(v.denominator)}"),
        (complex, lambda v: {"real": v.real, "imag": v.imag}),
        (re.Pattern, lambda v: v.pattern),
    ]
    if arrays.form_for(cls):
        return _numpy
    return next((rule for bases, rule in rules if issubclass(cls, bases)), None)
