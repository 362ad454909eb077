"""What an operator may give as an effect's result, and what the graph then gets."""

import contextlib
import functools
import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import best_match
from langgraph.constants import END
from langgraph.types import Command
from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from referencing import Registry

from consistency.base.errors import Invalid
from consistency.base.spelling import nearest_hint
from consistency.base.values.jsonform import to_json
from consistency.effects.records import EffectKind

UPDATE = {"type": ["object", "null"]}
# What a field of each declared type takes. Other types may be converted, so they take anything.
JSON_TYPES = {
    "str": (str,),
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "list": (list,),
    "dict": (dict,),
}
FORMATS = {
    "date": date,
    "date-time": datetime,
    "time": time,
    "duration": timedelta,
    "uuid": UUID,
    "decimal": Decimal,
}


class MarkingDecimals(GenerateJsonSchema):
    """Pydantic's own schema lets any text pass for a Decimal."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return super().decimal_schema(schema) | {"format": "decimal"}


class ResultType:
    """`returns` is the function's return annotation."""

    def __init__(self, kind: EffectKind, returns: Any) -> None:
        self._is_command = Command in (returns, get_origin(returns))
        self._adapter: TypeAdapter[Any] | None = None
        self.schema = json.dumps(UPDATE) if kind is EffectKind.NODE else None
        if self._is_command:
            self.schema = json.dumps(_command_schema(returns, must_route=kind is EffectKind.NODE))
        elif kind is EffectKind.CALL:
            with contextlib.suppress(Exception):  # Pydantic cannot use or describe every type.
                self._adapter = TypeAdapter(returns)
                schema = self._adapter.json_schema(schema_generator=MarkingDecimals)
                self.schema = json.dumps(schema, allow_nan=False)

    def from_plain(self, settled: Any) -> Any:
        if self._is_command:
            return Command(**settled)
        return self._adapter.validate_json(to_json(settled)) if self._adapter else settled


def check_result(result: Any, schema: dict[str, Any] | None, fields: dict[str, Any] | None) -> None:
    """`fields` are the state's fields, for a node. LangGraph silently drops unknown ones."""
    validator = Draft202012Validator(schema or {}, registry=Registry(), format_checker=_formats())
    if error := best_match(validator.iter_errors(result)):
        place = f" at {error.json_path}" if error.absolute_path else ""
        raise Invalid(f"The result is not what the effect would return{place}: {error.message}.")
    update = result.get("update") if is_command(schema) else result
    if fields is not None:
        for name, value in (update or {}).items():
            _check_field(name, value, fields)


def is_command(schema: dict[str, Any] | None) -> bool:
    return schema is not None and schema.get("title") == Command.__name__


@functools.cache
def _formats() -> FormatChecker:
    """Check formats as Pydantic will parse them when the result is replayed."""
    checker = FormatChecker(formats=())
    for name, kind in FORMATS.items():
        checker.checks(name, raises=ValidationError)(functools.partial(_parses, TypeAdapter(kind)))
    return checker


def _parses(adapter: TypeAdapter[Any], text: object) -> bool:
    return not isinstance(text, str) or adapter.validate_python(text) is not None


def _check_field(name: str, value: Any, fields: dict[str, Any]) -> None:
    if name not in fields:
        raise Invalid(f"The state has no field {name!r}.{nearest_hint(name, fields)}")
    field = fields[name]
    kind = field["type"]["type"]
    # Other reducers and channels may accept another type than they store, as add_messages does.
    is_plain = field["channel"] == "LastValue" and value is not None
    is_checked = is_plain or field["reducer"] == "_operator.add"
    if is_checked and kind in JSON_TYPES and type(value) not in JSON_TYPES[kind]:
        raise Invalid(f"The field {name!r} takes a value of type {kind}.")


def _command_schema(returns: Any, *, must_route: bool) -> dict[str, Any]:
    """A node that routes itself would end the turn if its result named no next node."""
    names = [
        name for each in get_args(returns) if get_origin(each) is Literal for name in get_args(each)
    ]
    node = {"enum": list(dict.fromkeys([*names, END]))} if names else {"type": "string"}
    return {
        "title": Command.__name__,
        "type": "object",
        "properties": {
            "update": UPDATE,
            "goto": {"anyOf": [node, {"type": "array", "items": node}]},
        },
        "required": ["goto"] if names and must_route else [],
        "additionalProperties": False,
    }
