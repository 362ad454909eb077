"""Finds the questions in a node's code. Answers are matched by position, so the order matters."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from consistency.base.values.trust import in_trusted_folder
from consistency.schemas.source import ASKING, called_name, definition_of

# A call inside one of these may never run.
BRANCHING = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def questions_in(function: Any) -> list[str]:
    """A digest of each asking call, in source order. Calls of global functions are followed."""
    return list(_questions(function, ()))


def is_sure_to_ask(function: Any, count: int) -> bool:
    """Whether the function has `count` questions or more, and its own body always asks all."""
    function = inspect.unwrap(function) if inspect.isfunction(function) else function
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType) or (tree := definition_of(code)) is None:
        return False
    sure = 0
    for statement in [ast.Expr(tree.body)] if isinstance(tree, ast.Lambda) else tree.body:
        match statement:
            case ast.If(first) | ast.Match(first) | ast.Expr(first) | ast.Return(first):
                sure += _sure_questions(first)
            case ast.Assign(value=first) | ast.AnnAssign(value=first):
                sure += _sure_questions(first)
        if any(isinstance(each, ast.Return) for each in ast.walk(statement)):
            break
    return count <= sure == len(questions_in(function))


def _sure_questions(part: ast.AST | None) -> int:
    match part:
        case ast.BoolOp(values=[first, *_]) | ast.IfExp(test=first):
            return _sure_questions(first)
    if part is None or isinstance(part, BRANCHING):
        return 0
    is_question = isinstance(part, ast.Call) and called_name(part) in ASKING
    return is_question + sum(map(_sure_questions, ast.iter_child_nodes(part)))


def _questions(function: Any, callers: tuple[Any, ...]) -> Iterator[str]:
    function = inspect.unwrap(function) if inspect.isfunction(function) else function
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType) or code in callers or len(callers) > 3:
        return
    if in_trusted_folder(code.co_filename):
        for name, digest in _calls(code):
            if name in ASKING:
                yield digest
            else:
                yield from _questions(function.__globals__.get(name), (*callers, code))


@functools.lru_cache(maxsize=4096)
def _calls(code: CodeType) -> list[tuple[str, str]]:
    if (tree := definition_of(code)) is None:
        return []
    calls = [each for each in ast.walk(tree) if isinstance(each, ast.Call)]
    return [
        (called_name(call), hashlib.sha256(ast.unparse(call).encode()).hexdigest()[:8])
        for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset))
    ]
