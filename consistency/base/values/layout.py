"""The fields that a class declares, and how stored fields are fitted to them."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from langgraph.store.base import Item
from langgraph.types import Send
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from consistency.base.values.errors import UnreadableValue, UnstorableValue, label
from consistency.base.values.trust import is_framework

# Makes a field's default. It is given the other fields, which a pydantic factory may ask for.
Default = Callable[[dict[str, Any]], Any]

_MISSING = object()
_BOOKKEEPING = {
    "__orig_class__",
    "__pydantic_extra__",
    "__pydantic_fields_set__",
    "__pydantic_private__",
}


class Layout:
    def __init__(self, cls: type, defaults: dict[str, Default | None]) -> None:
        self.cls = cls
        # Every field in order, with None for a required one.
        self.defaults = defaults
        self.slots = [name for name in _slots(cls) if name not in defaults]
        self.is_framework = is_framework(cls)

    def fields(self, value: Any) -> dict[str, Any]:
        fields = {name: getattr(value, name, _MISSING) for name in self.defaults}
        for name, item in fields.items():
            if item is _MISSING:
                raise self.unset(name)
        return fields

    def unset(self, name: str) -> UnstorableValue:
        return UnstorableValue(
            f"a {label(self.cls)} whose field {name!r} was never set",
            "Set the field or give it a default.",
        )

    def attributes(self, value: Any) -> dict[str, Any]:
        """State outside the fields, such as what __post_init__ set. Caches are left out."""
        slots = {name: getattr(value, name) for name in self.slots if hasattr(value, name)}
        return {
            name: item
            for name, item in (slots | getattr(value, "__dict__", {})).items()
            if name not in self.defaults
            and name not in _BOOKKEEPING
            and not isinstance(getattr(self.cls, name, None), functools.cached_property)
        }

    def fit(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The class's current fields in order, from the stored fields and the defaults."""
        for name, item in stored.items():
            if name not in self.defaults and not (self.is_framework and is_empty(item)):
                raise self.unknown(name)
        fields = dict(stored)
        for name, default in self.defaults.items():
            if name in fields:
                continue
            if default is None:
                raise UnreadableValue(
                    f"Cannot read a stored {label(self.cls)}: it lacks the field {name!r}. "
                    "Give that field a default."
                )
            fields[name] = default(fields)
        return {name: fields[name] for name in self.defaults}

    def unknown(self, name: str) -> UnreadableValue:
        return UnreadableValue(
            f"Cannot read a stored {label(self.cls)}: the class has no field {name!r}. "
            "Put the field back."
        )


def excluded_fields(cls: type) -> set[str]:
    """The fields that a pydantic model keeps out of its JSON."""
    fields = cls.model_fields if issubclass(cls, BaseModel) else {}
    return {name for name, field in fields.items() if field.exclude}


def is_empty(item: Any) -> bool:
    return item is None or (type(item) in (list, dict, tuple, str, bool) and not item)


@functools.lru_cache(maxsize=4096)
def layout_of(cls: Any) -> Layout | None:
    """None for a class that declares no fields."""
    defaults: dict[str, Default | None]
    if issubclass(cls, BaseModel):
        defaults = {name: _model_default(field) for name, field in cls.model_fields.items()}
    elif issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        defaults = {name: _fixed(cls._field_defaults.get(name, _MISSING)) for name in cls._fields}
    elif any(
        isinstance(vars(base).get("__new__"), BuiltinFunctionType) for base in cls.__mro__[:-1]
    ):
        # A base written in C, such as dict or deque, holds data that no field shows.
        return None
    elif dataclasses.is_dataclass(cls):
        defaults = {field.name: _dataclass_default(field) for field in dataclasses.fields(cls)}
    elif issubclass(cls, Send | Item):
        parameters = inspect.signature(cls).parameters
        defaults = {
            name: _fixed(parameters[name].default) if name in parameters else None
            for name in _slots(cls)
        }
    elif "pydantic.v1.main.BaseModel" in map(label, cls.__mro__):
        defaults = {name: _v1_default(field) for name, field in cls.__fields__.items()}
    else:
        return None
    return Layout(cls, defaults)


def _slots(cls: type) -> Iterable[str]:
    return dict.fromkeys(
        name
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and name not in _BOOKKEEPING
    )


def _fixed(default: Any) -> Default | None:
    if any(default is none for none in (_MISSING, dataclasses.MISSING, inspect.Parameter.empty)):
        return None
    return lambda fields: copy.deepcopy(default)


def _dataclass_default(field: dataclasses.Field[Any]) -> Default | None:
    if isinstance(field.default, FieldInfo):
        return _model_default(field.default)
    factory = field.default_factory
    return _fixed(field.default) if factory is dataclasses.MISSING else lambda fields: factory()


def _model_default(field: FieldInfo) -> Default | None:
    if field.is_required():
        return None
    return lambda fields: field.get_default(call_default_factory=True, validated_data=fields)


def _v1_default(field: Any) -> Default | None:
    return None if field.required else lambda fields: field.get_default()
