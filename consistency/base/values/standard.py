"""Forms of the types whose extension code alone says what they are (codes 1 to 63)."""

import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from dateutil.tz import tzoffset, tzutc
from langchain_core.messages.base import TextAccessor
from langchain_core.runnables.utils import AddableDict
from pydantic_core import TzInfo

from consistency.base.values.errors import UnstorableValue
from consistency.base.values.form import Form

# The codec takes these three apart itself.
DICT_WITH_ANY_KEYS, SET, FROZENSET = 1, 2, 3

_FACTORIES: dict[str | None, Any] = {None: None} | {
    factory.__name__: factory
    for factory in (
        *(bool, int, float, complex, str, bytes, bytearray, Decimal),
        *(list, tuple, dict, set, frozenset, deque, Counter, OrderedDict),
    )
}


def _defaultdict_parts(value: defaultdict[Any, Any]) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return [name, dict(value)]
    raise UnstorableValue(
        "a defaultdict whose factory is not a built-in type", "Convert it to a plain dict."
    )


def _zone_parts(zone: ZoneInfo) -> list[Any]:
    if zone.key is None:
        raise UnstorableValue("a ZoneInfo that was read from a file", "Create it by its name.")
    return [zone.key]


def _clock(value: time | datetime) -> list[Any]:
    return [value.hour, value.minute, value.second, value.microsecond, value.tzinfo]


def _as_text(code: int, cls: type) -> Form:
    return Form(code, lambda value: [str(value)], cls)


FORMS: dict[type, Form] = {
    tuple: Form(4, lambda v: [list(v)], tuple),
    # Only for integers beyond msgpack's 64 bits.
    int: Form(
        5,
        lambda v: [v.to_bytes(v.bit_length() // 8 + 1, signed=True)],
        lambda data: int.from_bytes(data, signed=True),
    ),
    bytearray: Form(6, lambda v: [bytes(v)], bytearray),
    deque: Form(7, lambda v: [list(v), v.maxlen], deque),
    OrderedDict: Form(8, lambda v: [dict(v.items())], OrderedDict),
    Counter: Form(9, lambda v: [dict(v)], Counter),
    defaultdict: Form(
        10, _defaultdict_parts, lambda name, items: defaultdict(_FACTORIES[name], items)
    ),
    Decimal: _as_text(11, Decimal),
    Fraction: Form(12, lambda v: [v.numerator, v.denominator], Fraction),
    complex: Form(13, lambda v: [v.real, v.imag], complex),
    UUID: Form(14, lambda v: [v.bytes], lambda data: UUID(bytes=data)),
    date: Form(15, lambda v: [v.year, v.month, v.day], date),
    time: Form(16, lambda v: [v.fold, *_clock(v)], lambda fold, *rest: time(*rest, fold=fold)),
    datetime: Form(
        17,
        lambda v: [v.fold, v.year, v.month, v.day, *_clock(v)],
        lambda fold, *rest: datetime(*rest, fold=fold),
    ),
    timedelta: Form(18, lambda v: [v.days, v.seconds, v.microseconds], timedelta),
    timezone: Form(19, lambda v: v.__getinitargs__(), timezone),
    ZoneInfo: Form(20, _zone_parts, ZoneInfo),
    # The zones that pydantic and dateutil give to the times they parse.
    TzInfo: Form(21, lambda v: [int(v.utcoffset(None).total_seconds())], TzInfo),
    tzutc: Form(22, lambda v: [], tzutc),
    tzoffset: Form(23, lambda v: [v.tzname(None), v.utcoffset(None)], tzoffset),
    PosixPath: _as_text(24, PosixPath),
    PurePosixPath: _as_text(25, PurePosixPath),
    PureWindowsPath: _as_text(26, PureWindowsPath),
    ipaddress.IPv4Address: _as_text(27, ipaddress.IPv4Address),
    ipaddress.IPv4Interface: _as_text(28, ipaddress.IPv4Interface),
    ipaddress.IPv4Network: _as_text(29, ipaddress.IPv4Network),
    ipaddress.IPv6Address: _as_text(30, ipaddress.IPv6Address),
    ipaddress.IPv6Interface: _as_text(31, ipaddress.IPv6Interface),
    ipaddress.IPv6Network: _as_text(32, ipaddress.IPv6Network),
    re.Pattern: Form(33, lambda v: [v.pattern, v.flags], re.compile),
    # What `message.text` and streamed chains return in place of a str and a dict.
    TextAccessor: _as_text(34, TextAccessor),
    AddableDict: Form(35, lambda v: [dict(v)], AddableDict),
}
