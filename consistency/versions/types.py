"""Checks a value against a type, as a graph schema describes that type."""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from consistency.base.graph import Json
from consistency.base.values.errors import label

UNCHECKED = {"any", "unresolved", "alias", "object", "..."}
ABSTRACT: dict[str, Any] = {
    "Sequence": list | tuple | str,
    "MutableSequence": list,
    "Iterable": Collection,
    "Collection": Collection,
    "Mapping": Mapping,
    "MutableMapping": Mapping,
    "Set": set | frozenset,
    "MutableSet": set,
}


def fits(value: Any, described: Json, classes: Json) -> bool:
    name, args = described["type"], described.get("args", [])
    if name == "union":
        return any(fits(value, each, classes) for each in args)
    if name == "literal":
        constant = value
        if isinstance(value, Enum):
            constant = {"enum": label(type(value)), "member": value.name}
        return constant in described["values"]
    if name in classes:
        return _fits_class(value, name, classes)
    if not _is_instance(value, name):
        return False
    if isinstance(value, Mapping) and len(args) == 2:
        key, item = args
        return all(fits(k, key, classes) and fits(v, item, classes) for k, v in value.items())
    if name == "tuple" and args and args[-1]["type"] != "...":
        pairs = zip(value, args, strict=False)
        return len(value) == len(args) and all(fits(*pair, classes) for pair in pairs)
    if isinstance(value, list | tuple | set | frozenset) and args:
        return all(fits(item, args[0], classes) for item in value)
    return True


def expanded(described: Json, classes: Json) -> tuple[Json, Json]:
    """The type with every class that it refers to, so a comparison sees changes inside them."""
    found: Json = {}
    unvisited = [described]
    while unvisited:
        each = unvisited.pop()
        unvisited += each.get("args", [])
        if (name := each["type"]) in classes and name not in found:
            found[name] = classes[name]
            unvisited += [member["type"] for member in classes[name].get("fields", {}).values()]
    return described, found


def type_name(described: Json) -> str:
    name, args = described["type"], [type_name(each) for each in described.get("args", [])]
    if name == "union":
        return " | ".join(args)
    if name == "literal":
        return f"Literal{described['values']}"
    name = described.get("name", name if name == "..." else name.rpartition(".")[2])
    return f"{name}[{', '.join(args)}]" if args else str(name)


def is_needed(member: Json) -> bool:
    """Whether code may take it for granted that this field has a value."""
    is_optional = fits(None, member["type"], {}) and member["type"]["type"] == "union"
    return bool(member["required"] and not member.get("reducer") and not is_optional)


def _is_instance(value: Any, name: str) -> bool:
    module, _, short = name.rpartition(".")
    if name in UNCHECKED:
        return True
    if module == "collections.abc":
        return isinstance(value, ABSTRACT.get(short, object))
    if value is None or name == "float":
        return name == "None" if value is None else isinstance(value, int | float)
    return any(label(base) == name for base in type(value).__mro__)


def _fits_class(value: Any, name: str, classes: Json) -> bool:
    members = classes[name].get("fields", {})
    if classes[name]["kind"] == "typeddict":
        if type(value) is not dict:
            return False
        if any(is_needed(member) and key not in value for key, member in members.items()):
            return False
        held = value
    elif _is_instance(value, name):
        held = {key: getattr(value, key) for key in members if hasattr(value, key)}
    else:
        return False
    return all(fits(held[k], members[k]["type"], classes) for k in members.keys() & held.keys())
