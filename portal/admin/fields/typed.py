"""Form fields for a JSON value, typed by its JSON Schema or else by its current contents."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

from django import forms

from consistency.base.values.jsonform import to_json, to_plain
from consistency.base.values.jsoninput import from_json
from portal.admin.fields.amounts import read_amount, read_float, read_whole_number
from portal.admin.showing import as_json
from portal.masking import Mask
from portal.text import visible

Path = tuple[str, ...]
Schema = dict[str, Any]

ABSENT: Any = type("Absent", (), {})()
DEEPEST = 3
# An object with more fields than this is edited as JSON.
MOST_FIELDS = 40
MONEY_AS_TEXT = re.compile(r"-?[0-9]+\.[0-9]{2}")
TYPES = {bool: "boolean", int: "integer", float: "number", Decimal: "decimal", str: "string"}


def read_json(typed: str) -> Any:
    try:
        return from_json(typed.encode())
    except ValueError as error:
        raise forms.ValidationError(str(error)) from error


READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "integer": (read_whole_number, "whole number"),
    "number": (read_float, "number"),
    "decimal": (lambda typed: f"{read_amount(typed):f}", "number"),
    "string": (str, "text"),
    "json": (read_json, "JSON"),
}


class TypedField(forms.Field):
    """Cleans to a JSON value. An unchanged field returns exactly its original value."""

    def __init__(self, path: Path, value: Any, schema: Schema, *, is_nullable: bool) -> None:
        self.path, self.is_nullable = path, is_nullable
        self.value = value if value is ABSENT else to_plain(value)
        kind = _kind_of(value, schema)
        options = schema.get("enum") or ([True, False] if kind == "boolean" else None)
        self.options = {as_json(each): each for each in options} if type(options) is list else {}
        self.read, self.hint = READERS.get(kind, READERS["json"])
        if self.value is ABSENT or self.value is None:
            self.text = ""
        elif isinstance(self.value, str) and kind in ("string", "decimal") and not self.options:
            self.text = self.value
        else:
            self.text = as_json(self.value)
        super().__init__(
            required=False,
            initial=self.text,
            label=visible(".".join(path)) or "Your answer",
            help_text=visible(schema.get("description", "")),
            widget=self._widget(kind),
        )

    def _widget(self, kind: str) -> forms.Widget:
        if self.options:
            self.hint = ""
            texts = dict.fromkeys([self.text, *self.options, *[""] * self.is_nullable])
            return forms.Select(choices=[(text, text.strip('"')) for text in texts])
        if kind == "json" or "\n" in self.text or len(self.text) > 60:
            return forms.Textarea({"rows": min(3 + self.text.count("\n"), 12)})
        return forms.TextInput({"autocomplete": "off"})

    def conceal(self, mask: Mask) -> None:
        """Mask the label, help and options. A masked option gets a number and keeps its value."""
        self.label, self.help_text = mask.text(str(self.label)), mask.text(str(self.help_text))
        if any(map(mask.touches, self.options.values())):
            self.options = {
                as_json(f"{number}: {mask.hide(each)}") if mask.touches(each) else text: each
                for number, (text, each) in enumerate(self.options.items(), 1)
            }
            self.widget = self._widget("json")

    def bound_data(self, data: Any, initial: Any) -> Any:
        return initial if data is None else data

    def clean(self, typed: str | None) -> Any:
        text = self.text if typed is None else typed.replace("\r\n", "\n")
        if text.strip() == self.text.strip():
            return self.value
        if not text.strip():
            if self.is_nullable:
                return None
            if self.options or self.read is not str:
                raise forms.ValidationError("This cannot be empty.")
        if not self.options:
            return self.read(text if "\n" in text.strip() else text.strip())
        if text not in self.options:
            raise forms.ValidationError("Choose one of the options.")
        return self.options[text]


def fields_for(value: Any, schema: Schema | None) -> list[TypedField]:
    return list(_fields((), value, schema or {}, schema or {}))


def filled_in(value: Any, entries: Iterable[tuple[Path, Any]]) -> Any:
    """A copy of a JSON value, with each entry put at its path."""
    top = {"": copy.deepcopy(value)}
    for path, entry in entries:
        holder, (*steps, last) = top, ("", *path)
        for step in steps:
            if not isinstance(holder.get(step), dict):
                holder[step] = {}
            holder = holder[step]
        holder[last] = entry
    return top[""]


def differs(before: Any, after: Any) -> bool:
    if before is ABSENT or after is ABSENT:
        return before is not after
    return to_json(before) != to_json(after)


def _fields(path: Path, value: Any, schema: Any, root: Schema) -> Iterator[TypedField]:
    schema, is_nullable = _resolved(schema, root)
    plain = value if value is ABSENT or isinstance(value, dict) else to_plain(value)
    properties = schema.get("properties")
    properties = properties if isinstance(properties, dict) else {}
    held = plain if isinstance(plain, dict) else {}
    if not all(isinstance(name, str) for name in held):
        held = to_plain(held)
    names = list(dict.fromkeys([*held, *properties]))
    is_object = isinstance(plain, dict) or plain is ABSENT
    # The top level is always opened, since edits name the arguments one by one.
    if names and is_object and (not path or (len(path) < DEEPEST and len(names) <= MOST_FIELDS)):
        for name in names:
            inner = held.get(name, ABSENT)
            yield from _fields((*path, name), inner, properties.get(name), root)
    elif path or plain != {}:
        yield TypedField(path, value, schema, is_nullable=is_nullable)


def _resolved(schema: Any, root: Schema) -> tuple[Schema, bool]:
    """The schema with `$ref` followed and "or null" removed, and whether it allows null."""
    is_nullable = False
    for _ in range(DEEPEST * 2):
        schema = dict(schema) if isinstance(schema, dict) else {}
        branches = schema.pop("anyOf", None)
        if isinstance(schema.get("type"), list):
            branches = [{"type": each} for each in schema.pop("type")]
        if isinstance(branches, list):
            others = [each for each in branches if each != {"type": "null"}]
            is_nullable = is_nullable or len(others) < len(branches)
            kinds = [each.get("type") if isinstance(each, dict) else None for each in others]
            if len(others) == 1 and isinstance(others[0], dict):
                schema = others[0] | schema
            elif kinds == ["number", "string"]:  # As Pydantic describes a Decimal.
                schema["type"] = "decimal"
        elif str(schema.get("$ref")).startswith("#/"):
            target: Any = root
            for step in schema.pop("$ref").split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            schema = (target if isinstance(target, dict) else {}) | schema
        else:
            break
    return schema, is_nullable


def _kind_of(value: Any, schema: Schema) -> str:
    kind = str(schema.get("type"))
    if kind not in (*READERS, "boolean") and value is not ABSENT:
        kind = TYPES.get(type(value)) or ("string" if type(to_plain(value)) is str else "json")
    if isinstance(value, str):
        # A browser would drop or change invisible characters, so they are edited as JSON escapes.
        if visible(value) != value:
            return "json"
        if MONEY_AS_TEXT.fullmatch(value):
            return "decimal"
    return kind if kind in (*READERS, "boolean") else "json"
