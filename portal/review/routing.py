"""Finds where a router decides by the wording of a message."""

import ast
from collections.abc import Iterator

from consistency.schemas.source import called_name
from portal.review.names import FunctionNames, within
from portal.review.report import Place

PARSERS = {"startswith", "endswith", "find", "search", "match", "fullmatch", "findall", "loads"}


def text_tests(scope: FunctionNames, texts: frozenset[str] = frozenset()) -> Iterator[Place]:
    """`texts` names the parameters that were given a message's text."""

    def is_text(node: ast.AST, seen: tuple[str, ...] = ()) -> bool:
        match node:
            case (
                ast.Attribute(owner, "content" | "text")
                | ast.Subscript(owner, ast.Constant("content"))
                | ast.Call(ast.Attribute(owner, "get"), [ast.Constant("content"), *_])
                | ast.Call(ast.Name("getattr"), [owner, ast.Constant("content"), *_])
            ):
                # `state["content"]` is a field like any other.
                return getattr(owner, "id", None) not in scope.positional[:1] or scope.depth > 0
            case (
                ast.Call(ast.Name("str"), [inner])
                | ast.Call(ast.Attribute(inner))
                | ast.Subscript(inner)
            ):
                return is_text(inner, seen)
            case ast.BoolOp(_, [inner, *_]) | ast.IfExp(_, inner):
                return is_text(inner, seen)
            case ast.Name(name) if name not in seen:
                values = scope.assigned.get(name, [])
                return name in texts or any(is_text(each, (*seen, name)) for each in values)
        return False

    for node in within(scope.tree):
        match node:
            case ast.Compare(_, [ast.In() | ast.NotIn()], [right]) if is_text(right):
                yield scope.place(node)
            case ast.Compare(left, [ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn()], [right]):
                # To ask whether there is any text is not to parse it.
                if is_text(left) and getattr(right, "value", True):
                    yield scope.place(node)
            case ast.Call(function, args) if called_name(node) in PARSERS:
                if any(map(is_text, [getattr(function, "value", function), *args])):
                    yield scope.place(node)
            case ast.Call(function):
                for callee in scope.resolve(function):
                    if (inner := scope.enter(callee, node)) and inner.depth < 3:
                        given = inner.arguments(node).items()
                        yield from text_tests(inner, frozenset(k for k, v in given if is_text(v)))
