"""Which fields of its state a node's code reads."""

import ast
import inspect
from collections.abc import Collection
from types import FunctionType, MethodType
from typing import Any

from consistency.schemas.source import closure_of, definition_of

DEEPEST_HELPER = 5


class WholeState(Exception):
    """The code uses the state in a way that may involve any field."""


def fields_read(node: Any, attributes: Collection[str]) -> set[str] | None:
    """The fields that a node reads, or None if it may read any.

    This follows `state["amount"]`, `state.get("amount")` and `state.amount`, also into plain
    functions that are passed the state. `attributes` are the fields that the state has now.
    """
    is_method = isinstance(node, MethodType)
    try:
        return _read_by(node.__func__ if is_method else node, int(is_method), attributes, 0)
    except WholeState:
        return None


def _read_by(code: Any, parameter: int | str, attributes: Collection[str], depth: int) -> set[str]:
    function = inspect.unwrap(code) if isinstance(code, FunctionType) else None
    tree = isinstance(function, FunctionType) and definition_of(function.__code__)
    if not (tree and function) or depth > DEEPEST_HELPER:
        raise WholeState
    names = [each.arg for each in (*tree.args.posonlyargs, *tree.args.args)]
    name = dict(enumerate(names)).get(parameter) if isinstance(parameter, int) else parameter
    if name not in (*names, *(each.arg for each in tree.args.kwonlyargs)):
        raise WholeState
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    known = function.__globals__ | closure_of(function)
    fields: set[str] = set()
    for use in (each for each in parents if isinstance(each, ast.Name) and each.id == name):
        match parents[use], parents.get(parents[use]):
            case ast.Subscript(slice=ast.Constant(str(field))), _:
                fields.add(field)
            case ast.Attribute(attr="get"), ast.Call(args=[ast.Constant(str(field)), *_]):
                fields.add(field)
            case ast.Attribute(attr=field), _ if field in attributes:
                fields.add(field)
            case ast.Call(func=ast.Name(helper), args=args), _ if use in args:
                fields |= _read_by(known.get(helper), args.index(use), attributes, depth + 1)
            case ast.keyword(arg=str(keyword)), ast.Call(func=ast.Name(helper)):
                fields |= _read_by(known.get(helper), keyword, attributes, depth + 1)
            case _:
                raise WholeState
    return fields
