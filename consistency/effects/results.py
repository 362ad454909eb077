"""What an operator may give as an effect's result, and what the graph then gets."""

import contextlib
import difflib
import json
from typing import Any, Literal, get_args, get_origin

from langgraph.constants import END
from langgraph.types import Command
from pydantic import TypeAdapter

from consistency.approvals.answers import check_schema
from consistency.effects.records import Kind
from consistency.refusals import Invalid
from consistency.values.jsonform import to_json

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


class ResultType:
    """`returns` is the function's return annotation."""

    def __init__(self, kind: Kind, returns: Any) -> None:
        self._is_command = Command in (returns, get_origin(returns))
        self._adapter: TypeAdapter[Any] | None = None
        self.schema = json.dumps(UPDATE) if kind is Kind.NODE else None
        if self._is_command:
            self.schema = json.dumps(_command_schema(returns, must_route=kind is Kind.NODE))
        elif kind is Kind.CALL:
            with contextlib.suppress(Exception):  # Pydantic cannot use or describe every type.
                self._adapter = TypeAdapter(returns)
                self.schema = json.dumps(self._adapter.json_schema(), allow_nan=False)

    def from_plain(self, settled: Any) -> Any:
        if self._is_command:
            return Command(**settled)
        return self._adapter.validate_json(to_json(settled)) if self._adapter else settled


def check_result(result: Any, schema: dict[str, Any] | None, fields: dict[str, Any] | None) -> None:
    """`fields` are those in the shape of a node's graph. LangGraph drops any other silently."""
    try:
        check_schema(result, schema)
    except Invalid as error:
        said = str(error).replace("The answer does not fit the question", "")
        raise Invalid(f"The result is not what the effect would return{said}") from None
    update = result.get("update") if is_command(schema) else result
    if fields is not None:
        for name, value in (update or {}).items():
            _check_field(name, value, fields)


def is_command(schema: dict[str, Any] | None) -> bool:
    return schema is not None and schema.get("title") == Command.__name__


def _check_field(name: str, value: Any, fields: dict[str, Any]) -> None:
    if name not in fields:
        nearest = difflib.get_close_matches(name, fields, n=1, cutoff=0)
        raise Invalid(f"The state has no field {name!r}. The nearest is {nearest[0]!r}.")
    kind, reducer = fields[name].get("type", ""), fields[name]["reducer"]
    # Any other reducer may take something else than it holds, as add_messages does.
    is_checked = reducer == "_operator.add" or (reducer is None and value is not None)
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
