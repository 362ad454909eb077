"""The name under which a class is stored, and finding the class by that name.

A name is "module:qualname". A generic model's is a list: its origin's name, then its arguments'.
"""

import functools
import importlib
import operator
import sys
import types
import typing
from typing import Any

from consistency.base.values import standard
from consistency.base.values.errors import UnreadableValue, UnstorableValue, label
from consistency.base.values.trust import is_allowed, may_import

Name = str | list[Any]

_ALLOW = 'Add "{}" to interlock.allowed_types in langgraph.json.'
_MOVE = 'add the migration MoveClass("{}", NewClass).'

# What a generic model's arguments may name besides allowed classes.
_TYPE_WORDS: dict[str, Any] = {
    "None": None,
    "NoneType": types.NoneType,
    "...": ...,
    "|": types.UnionType,
    **{
        word: getattr(typing, word)
        for word in ("Any", "Dict", "FrozenSet", "List", "Literal", "Set", "Tuple", "Union")
    },
    **{cls.__name__: cls for cls in standard.FORMS},
}

_moves: dict[str, type] = {}
# A graph may have put one of our exceptions in its state. Release 0.1.0 had them in these modules.
_MOVED_MODULES = {
    f"consistency.{old}": f"consistency.{new}"
    for old, new in {
        "checkpoints.reader": "storage.checkpoints.reader",
        "checkpoints.records": "storage.encoding.records",
        "checkpoints.steps": "storage.encoding.steps",
        "connections.postgres": "base.connections.postgres",
        "locks.errors": "base.locks.errors",
        "locks.thread_lock": "base.locks.thread_lock",
        "objects.errors": "storage.objects.errors",
        "refusals": "base.errors",
        "values.errors": "base.values.errors",
        "versions.errors": "schemas.errors",
        "versions.strict": "base.langgraph_internals.strict_nodes",
    }.items()
}
# They are still stored under those names, which processes of both releases can read.
_STORED_MODULES = {new: old for old, new in _MOVED_MODULES.items()}


def note_move(old: str, new: type) -> None:
    """From now on, read what was stored under the dotted name `old` as `new`."""
    _moves[old.replace(":", ".")] = new


def name_of(cls: type) -> Name:
    """The name to store. Raises UnstorableValue unless `find` would return this class for it."""
    origin, arguments = _generic(cls)
    if origin is not None:
        name_of(origin)
    try:
        name = _describe(cls)
        found = find(name)
    except UnreadableValue:
        found = None
    if found is not cls:
        fix = (
            "Give it only allowed classes as arguments, or subclass it at a module's top level."
            if arguments
            else "Define the class at the top level of a module, under its own name."
        )
        raise UnstorableValue(
            f"a value of type {label(cls)}, which cannot be found again by that name", fix
        )
    if origin is None and not is_allowed(cls):
        raise UnstorableValue(
            f"a value of type {label(cls)}, which is not an allowed type", _ALLOW.format(label(cls))
        )
    return name


def find(name: Name) -> Any:
    """The class of that name, allowed or not. Not cached: a module may be loaded anew."""
    if isinstance(name, list):
        return _find_generic(*name)
    module, _, qualname = name.partition(":")
    module = _MOVED_MODULES.get(module, module)
    found: Any = sys.modules.get(module)
    try:
        for part in qualname.split("."):
            # Not getattr: a module's __getattr__ may import anything.
            found = found.__dict__[part]
    except (AttributeError, KeyError):
        found = _moves.get(f"{module}.{qualname}") or _import(module, qualname)
    if not isinstance(found, type):
        raise _moved(module, qualname)
    return found


@functools.cache
def require_allowed(cls: type) -> None:
    """Safe to cache: a class never stops being allowed, and exceptions are not cached."""
    origin = _generic(cls)[0] or cls
    if not is_allowed(origin):
        dotted = label(origin)
        raise UnreadableValue(
            f"Cannot read a stored {dotted}: it is not an allowed type. {_ALLOW.format(dotted)}"
        )


def _import(module: str, qualname: str) -> Any:
    dotted = f"{module}.{qualname}"
    if not may_import(module, qualname):
        if module in sys.modules:
            raise _moved(module, qualname)
        raise UnreadableValue(
            f"Cannot read a stored {dotted}: its module is gone or is not allowed. "
            f"If it has moved, {_MOVE.format(dotted)} Otherwise: {_ALLOW.format(dotted)}"
        )
    try:
        # This also waits for a module that another thread is still importing.
        found: Any = importlib.import_module(module)
    except Exception as error:
        raise UnreadableValue(
            f"Cannot read a stored {dotted}: importing its module raised {type(error).__name__}."
        ) from error
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _moved(module: str, qualname: str) -> UnreadableValue:
    return UnreadableValue(
        f"Cannot read a stored {module}.{qualname}: the class has moved or was removed. "
        f"Keep it importable under that name, or {_MOVE.format(f'{module}.{qualname}')}"
    )


def _generic(cls: Any) -> tuple[Any, tuple[Any, ...]]:
    metadata = getattr(cls, "__pydantic_generic_metadata__", None)
    return (metadata["origin"], metadata["args"]) if metadata else (None, ())


def _describe(annotation: Any) -> Name:
    for word, meaning in _TYPE_WORDS.items():
        if annotation is meaning:
            return word
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal and all(type(a) in (str, int, bool) for a in arguments):
        return ["Literal", *arguments]
    if origin is None:
        origin, arguments = _generic(annotation)
    elif isinstance(origin, type) and annotation.__module__ == "typing":
        # pydantic makes different classes for List[int] and list[int].
        origin = _TYPE_WORDS.get(annotation.__name__, origin)
    if origin is not None:
        return [_describe(origin), *map(_describe, arguments)]
    if not isinstance(annotation, type):
        raise UnreadableValue("This type argument has no name.")
    module = _STORED_MODULES.get(annotation.__module__, annotation.__module__)
    return f"{module}:{annotation.__qualname__}"


def _find_generic(origin: str, *arguments: Any) -> Any:
    if origin == "Literal":
        return _TYPE_WORDS[origin][arguments]
    found = tuple(_find_argument(argument) for argument in arguments)
    if origin == "|":
        return functools.reduce(operator.or_, found)
    return _find_argument(origin)[found[0] if len(found) == 1 else found]


def _find_argument(name: Name) -> Any:
    if isinstance(name, list):
        return _find_generic(*name)
    if name in _TYPE_WORDS:
        return _TYPE_WORDS[name]
    cls = find(name)
    require_allowed(cls)
    return cls
