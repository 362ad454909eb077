"""From the JSON that an admin has edited back to a value of the stored classes."""

import base64
import contextlib
import copy
import dataclasses
from typing import Any

from pydantic import BaseModel, PydanticSchemaGenerationError, TypeAdapter, ValidationError

from consistency.base.graph import Json
from consistency.base.values import names, standard
from consistency.base.values.errors import UnreadableValue, label
from consistency.base.values.jsonform import to_json
from consistency.base.values.layout import layout_of
from consistency.versions.types import fits, type_name
from portal.masking import MASKED

JSON_TYPES = (type(None), bool, int, float, str, list, dict)
# The standard types that JSON lacks, by name.
STANDARD_TYPES = {
    label(each): each for each in (*standard.FORMS, set, frozenset) if each is not int
}


def retyped(old: Any, shown: Any, typed: Any) -> Any:
    """`shown` is the masked JSON form of `old`. Each part that `typed` leaves alone stays exact.

    Raises ValueError with a cause that is fit to show.
    """
    if to_json(typed) == to_json(shown):
        return old
    if type(shown) is type(typed) is dict:
        if isinstance(old, dict):
            return _dict(old, shown, typed)
        if layout := layout_of(old.__class__):
            fields = layout.fields(old)
            return _instance(old, fields, _dict(fields, shown, typed))
    if type(shown) is type(typed) is list and isinstance(old, list | tuple):
        items = _items(old, shown, typed)
        return items if type(old) is list else _validated(type(old), items)
    typed = unmasked(typed)
    if isinstance(old, bytes) and isinstance(typed, str):
        return base64.b64decode(typed, validate=True)
    return typed if typed is None or type(old) in JSON_TYPES else _validated(type(old), typed)


def unmasked(typed: Any) -> Any:
    if MASKED.encode() in to_json(typed):
        raise ValueError("That would replace a secret with its mask. Type the whole value.")
    return typed


def as_declared(value: Any, declared: Json, classes: Json) -> Any:
    """The value as an instance of its field's type, such as a `Decimal` for "1.50"."""
    if fits(value, declared, classes):
        return value
    for option in declared["args"] if declared["type"] == "union" else [declared]:
        with contextlib.suppress(ValueError):
            made = _validated(_class_named(option["type"]), value)
            if fits(made, declared, classes):
                return made
    raise ValueError(f"It must be of type {type_name(declared)}, as in the stored version.")


def _dict(old: dict[Any, Any], shown: dict[str, Any], typed: dict[str, Any]) -> dict[Any, Any]:
    if shown.keys() <= old.keys():
        keys = {name: name for name in shown}
    elif len(shown) == len(old):
        keys = dict(zip(shown, old, strict=True))  # The keys are not text, or are masked.
    else:
        return dict(unmasked(typed))
    # An instance that its class now rejects was loaded as its fields, and becomes a plain dict.
    new = copy.copy(old) if type(old) in standard.FORMS else dict(old)
    for name in shown.keys() - typed.keys():
        del new[keys[name]]
    for name, item in typed.items():
        if name in keys:
            new[keys[name]] = retyped(old[keys[name]], shown[name], item)
        else:
            new[unmasked(name)] = unmasked(item)
    return new


def _items(old: Any, shown: list[Any], typed: list[Any]) -> list[Any]:
    """An item that has only moved is found by its JSON, unless a mask makes several look alike."""
    places: dict[bytes, list[int]] = {}
    for at, item in enumerate(shown):
        places.setdefault(to_json(item), []).append(at)
    items = []
    for at, item in enumerate(typed):
        text = to_json(item)
        alike = places.get(text, [])
        if len(alike) == 1 or (alike and MASKED.encode() not in text):
            items.append(old[alike[0]])
        elif len(typed) == len(shown):
            items.append(retyped(old[at], shown[at], item))
        else:
            items.append(unmasked(item))
    return items


def _instance(old: Any, fields: dict[str, Any], new: dict[str, Any]) -> Any:
    if isinstance(old, BaseModel):
        fields |= old.model_extra or {}
    if new.keys() != fields.keys():
        raise ValueError(f"A {type(old).__name__} has the fields {', '.join(fields)}.")
    changed = {name: item for name, item in new.items() if item is not fields[name]}
    if isinstance(old, BaseModel):
        # Validators may change a value on every pass, so take only the edited fields from `valid`.
        valid = _validated(type(old), new)
        return old.model_copy(update={name: getattr(valid, name) for name in changed})
    if dataclasses.is_dataclass(old) and not isinstance(old, type):
        instance = copy.copy(old)
        for name, item in changed.items():
            object.__setattr__(instance, name, item)  # It may be frozen.
        return instance
    return _validated(type(old), new)


def _validated(cls: Any, value: Any) -> Any:
    try:
        return TypeAdapter(cls).validate_python(value, by_name=True)
    except ValidationError as error:
        # Not the error's own text, which quotes values.
        first = error.errors()[0]
        where = "".join(f"{step}: " for step in first["loc"])
        raise ValueError(f"That is not a valid {cls.__name__}. {where}{first['msg']}.") from None
    except PydanticSchemaGenerationError:
        raise ValueError(f"A {cls.__name__} cannot be given as JSON.") from None


def _class_named(name: str) -> type:
    if name in STANDARD_TYPES:
        return STANDARD_TYPES[name]
    module, _, short = name.rpartition(".")
    if not module:
        raise UnreadableValue("JSON has that type itself.")
    cls: type = names.find(f"{module}:{short}")
    names.require_allowed(cls)
    return cls
