"""Reads a project's functions: their syntax trees, and the values that they close over."""

import ast
import contextlib
import functools
import linecache
from types import CodeType, FunctionType
from typing import Any

from consistency.base.values.trust import in_trusted_folder

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

ASKING = {"interrupt", "request_approval"}


def is_own(function: Any) -> bool:
    """Whether it is the project's code, as opposed to a library's."""
    return isinstance(function, FunctionType) and in_trusted_folder(function.__code__.co_filename)


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    return values


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def definition_of(code: CodeType) -> Definition | None:
    """The function's syntax tree, with the file's line numbers. None if there is no source."""
    return _definition(code, code.co_filename)  # Equal code in two files compares as equal.


def tree_of(file: str) -> ast.Module:
    linecache.checkcache(file)
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # Edited since it was loaded.
        return ast.Module([], [])


@functools.lru_cache(maxsize=4096)
def _definition(code: CodeType, file: str) -> Definition | None:
    found = [
        each
        for each in ast.walk(tree_of(file))
        if isinstance(each, Definition)
        and getattr(each, "name", "<lambda>") == code.co_name
        and [*getattr(each, "decorator_list", ()), each][0].lineno == code.co_firstlineno
    ]
    if len(found) > 1:  # Lambdas that share a line.
        starts = {(line, column) for line, _, column, end in code.co_positions() if end}
        found = [
            each
            for each in found
            if any(
                (getattr(n, "lineno", 0), getattr(n, "col_offset", 0)) in starts
                for n in ast.walk(each)
            )
        ]
    return found[0] if found else None
