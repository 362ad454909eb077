"""Describes Python types as JSON that is the same in every process."""

import dataclasses
import enum
import inspect
import json
import sys
import types
import typing
from collections.abc import Iterable
from dataclasses import MISSING
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

Json = dict[str, Any]


class Member(NamedTuple):
    """One field of a class."""

    annotation: Any
    required: bool
    has_default: bool


def name_of(thing: Any) -> str:
    """The name of a class or function. Never its `repr`, which may hold an address."""
    thing = getattr(thing, "func", thing) if not isinstance(thing, type) else thing
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    module = getattr(named, "__module__", None)
    return named.__qualname__ if module in (None, "builtins") else f"{module}.{named.__qualname__}"


def kind_of(cls: Any) -> str | None:
    """Which sort of structured class this is, if any."""
    if not isinstance(cls, type):
        return None
    if is_typeddict(cls):
        return "typeddict"
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, BaseModel):
        return "model"
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    return "namedtuple" if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


@lru_cache(maxsize=1024)
def members_of(cls: Any) -> dict[str, Member]:
    if kind_of(cls) == "model":
        return {
            name: Member(field.annotation, field.is_required(), not field.is_required())
            for name, field in cls.model_fields.items()
        }
    hints = _hints(cls)
    if kind_of(cls) == "typeddict":
        return {
            name: Member(hint, _is_required(hint, name in cls.__required_keys__), False)
            for name, hint in hints.items()
        }
    if kind_of(cls) == "dataclass":
        defaulted = {
            field.name: field.default is not MISSING or field.default_factory is not MISSING
            for field in dataclasses.fields(cls)
        }
    elif kind_of(cls) == "namedtuple":
        defaulted = {name: name in cls._field_defaults for name in cls._fields}
    else:
        defaulted = {name: hasattr(cls, name) for name in hints}
    return {name: Member(hints.get(name, Any), not has, has) for name, has in defaulted.items()}


class TypeTable:
    """Describes types. A structured class is named where it is used, and described once here."""

    def __init__(self) -> None:
        self.descriptions: dict[str, Json] = {}
        self.classes: list[type] = []
        self._open_aliases: list[Any] = []

    def describe(self, hint: Any) -> Json:
        origin, args = get_origin(hint), get_args(hint)
        if origin in (Annotated, Required, NotRequired, ReadOnly, typing.Final):
            return self.describe(args[0])
        if origin in (typing.Union, types.UnionType):
            return {"type": "union", "args": _in_order(map(self.describe, args))}
        if origin is Literal:
            return {"type": "literal", "values": _in_order(map(_constant, args))}
        if origin is not None:
            return {**self.describe(origin), "args": [self.describe(each) for each in args]}
        if isinstance(hint, list):  # The parameters of a Callable.
            return {"type": "parameters", "args": [self.describe(each) for each in hint]}
        if isinstance(hint, str | typing.ForwardRef):
            return {"type": "unresolved", "name": getattr(hint, "__forward_arg__", hint)}
        if isinstance(hint, typing.NewType):
            return self.describe(hint.__supertype__)
        if type(hint).__name__ == "TypeAliasType":
            return self._describe_alias(hint)
        if hint is None or hint is types.NoneType:
            return {"type": "None"}
        if hint is Ellipsis:
            return {"type": "..."}
        if hint is Any or not isinstance(hint, type):
            return {"type": "any"}
        if kind := kind_of(hint):
            self._add(hint, kind)
        return {"type": name_of(hint)}

    def describe_member(self, member: Member) -> Json:
        return {
            "type": self.describe(member.annotation),
            "required": member.required,
            "has_default": member.has_default,
        }

    def _add(self, cls: Any, kind: str) -> None:
        if name_of(cls) in self.descriptions:
            return
        # Listed before it is filled in, because a class may contain itself.
        description: Json = self.descriptions.setdefault(name_of(cls), {"kind": kind})
        self.classes.append(cls)
        if kind == "enum":
            description["members"] = {
                name: _constant(member.value) for name, member in cls.__members__.items()
            }
        else:
            members = members_of(cls).items()
            description["fields"] = {name: self.describe_member(each) for name, each in members}

    def _describe_alias(self, alias: Any) -> Json:
        unexpanded = {"type": "alias", "name": alias.__name__}
        if alias in self._open_aliases:
            return unexpanded
        self._open_aliases.append(alias)
        try:
            return self.describe(alias.__value__)
        except NameError:  # A `type` statement is evaluated only now.
            return unexpanded
        finally:
            self._open_aliases.pop()


def _hints(cls: type) -> dict[str, Any]:
    """Resolves each hint alone, so that a name under TYPE_CHECKING affects only its own field."""
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, written in inspect.get_annotations(base).items():
            holder = types.SimpleNamespace(__annotations__={name: written})
            try:
                local = {cls.__name__: cls, **_nested_classes(base)}
                hints |= get_type_hints(holder, scope, local, include_extras=True)
            except Exception:
                hints[name] = written
    return hints


def _nested_classes(cls: type) -> dict[str, type]:
    return {name: value for name, value in vars(cls).items() if isinstance(value, type)}


def _is_required(hint: Any, by_default: bool) -> bool:
    # `__required_keys__` misses these markers under `from __future__ import annotations`.
    while get_origin(hint) in (Annotated, ReadOnly):
        hint = get_args(hint)[0]
    return get_origin(hint) is Required or (by_default and get_origin(hint) is not NotRequired)


def _constant(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return {"enum": name_of(type(value)), "member": value.name}
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value) in (float, bytes):
        return {"type": name_of(type(value)), "value": repr(value)}
    return {"type": name_of(type(value))}


def _in_order(items: Iterable[Any]) -> list[Any]:
    """Sorted, because `typing` caches `int | str` and `str | int` as whichever it met first."""
    return sorted(items, key=lambda item: json.dumps(item, sort_keys=True))
