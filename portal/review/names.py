"""Works out what an expression in a function may refer to, without running any of it."""

import ast
import builtins
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import resolve_name
from types import FunctionType, MethodType, ModuleType
from typing import Any

from consistency.base.values.trust import in_trusted_folder
from consistency.schemas.source import Definition, closure_of, definition_of, is_own
from portal.review.report import Place

UNKNOWN: Any = object()
MOST_SYMBOLS = 50
MOST_DEPTH = 8


@dataclass(frozen=True, eq=False)
class Symbol:
    """What an expression may refer to. `path` is a dotted route, as in `sqlite3.connect.cursor`."""

    path: str
    value: Any = UNKNOWN
    #: The object of a method. If the object will only be created at run time, its class.
    owner: "Symbol | None" = None
    partial: functools.partial[Any] | None = None

    @classmethod
    def of(cls, value: Any) -> "Symbol":
        if isinstance(value, ModuleType):
            return cls(value.__name__, value)
        if isinstance(value, MethodType):
            owner = cls.of(value.__self__)
            return cls(f"{owner.path}.{getattr(value, '__name__', '')}", value.__func__, owner)
        if type(value) is functools.partial:
            return replace(cls.of(value.func), partial=value)
        named = value
        if not inspect.isroutine(value):
            # A project's subclass of a library's client is still that client.
            lineage = (value if isinstance(value, type) else type(value)).__mro__
            named = next(each for each in lineage if not _is_own_class(each))
        return cls(f"{getattr(named, '__module__', '')}.{getattr(named, '__name__', '')}", value)

    def attribute(self, name: str) -> "Symbol":
        path = f"{self.path}.{name}"
        if self.value is UNKNOWN:
            return Symbol(path, owner=self.owner)
        # Statically, since a property or a lazy object could do anything.
        value = inspect.getattr_static(self.value, name, UNKNOWN)
        if isinstance(value, staticmethod):
            return Symbol.of(value.__func__)
        value = value.__func__ if isinstance(value, classmethod) else value
        if isinstance(self.value, ModuleType):
            is_library = not in_trusted_folder(vars(self.value).get("__file__"))
            return Symbol(path, value) if is_library or value is UNKNOWN else Symbol.of(value)
        if value is UNKNOWN and (made := self._set_by_constructor(name)):
            return made[-1]
        if value is UNKNOWN or hasattr(type(value), "__get__"):
            return Symbol(path, value if isinstance(value, FunctionType) else UNKNOWN, self)
        return Symbol.of(value)

    def _set_by_constructor(self, name: str) -> list["Symbol"]:
        constructor = inspect.getattr_static(self.value, "__init__", None)
        scope = FunctionNames.of(Symbol("", constructor)) if isinstance(self.value, type) else None
        values = [
            node.value
            for node in (within(scope.tree) if scope else ())
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == f"self.{name}"
        ]
        return scope.resolve(values[-1]) if scope and values else []


class FunctionNames:
    """One function's scope. A name may refer to anything assigned to it anywhere in the body."""

    def __init__(
        self, function: FunctionType, tree: Definition, outer: "FunctionNames | None" = None
    ):
        self.function, self.tree, self.outer = function, tree, outer
        self.callers: tuple[Definition, ...] = ()
        self.given: dict[str, list[Symbol]] = {}
        self.positional = [each.arg for each in (*tree.args.posonlyargs, *tree.args.args)]
        self.assigned: dict[str, list[ast.AST]] = defaultdict(list)
        self._known: dict[str, list[Symbol]] = {}
        for node in within(tree):
            for name, value in _bindings(node):
                self.assigned[name].append(value)

    @property
    def depth(self) -> int:
        return len(self.callers)

    @classmethod
    def of(cls, symbol: Symbol) -> "FunctionNames | None":
        """The scope of the project's function that `symbol` calls, if its source can be read."""
        function = symbol.value
        if isinstance(function, FunctionNames):
            return FunctionNames(function.function, function.tree, function.outer)
        if not isinstance(function, FunctionType | type) and is_own(type(function).__call__):
            return cls.of(symbol.attribute("__call__"))
        if (inner := inspect.getattr_static(function, "__wrapped__", None)) is not None:
            return cls.of(Symbol("", inner, symbol.owner) if symbol.owner else Symbol.of(inner))
        if not is_own(function) or (tree := definition_of(function.__code__)) is None:
            return None
        scope = cls(function, tree)
        if symbol.owner and scope.positional:
            scope.given[scope.positional.pop(0)] = [symbol.owner]
        if partial := symbol.partial:
            given = dict(zip(scope.positional, partial.args, strict=False)) | partial.keywords
            scope.given |= {name: [Symbol.of(value)] for name, value in given.items()}
            del scope.positional[: len(partial.args)]
        return scope

    def enter(self, callee: Symbol, call: ast.Call) -> "FunctionNames | None":
        """The callee's scope, with this call's arguments bound. Recursion is not followed."""
        if self.depth >= MOST_DEPTH or (scope := FunctionNames.of(callee)) is None:
            return None
        scope.callers = (*self.callers, self.tree)
        if scope.tree in scope.callers:
            return None
        scope.given |= {name: self.resolve(each) for name, each in scope.arguments(call).items()}
        return scope

    def arguments(self, call: ast.Call) -> dict[str, ast.expr]:
        by_name = {each.arg: each.value for each in call.keywords if each.arg}
        return dict(zip(self.positional, call.args, strict=False)) | by_name

    def place(self, node: ast.AST) -> Place:
        return Place(self.function.__code__.co_filename, getattr(node, "lineno", 1))

    def returns(self) -> list[ast.expr]:
        if isinstance(self.tree, ast.Lambda):
            return [self.tree.body]
        return [n.value for n in within(self.tree) if isinstance(n, ast.Return) and n.value]

    def text(self, node: ast.AST | None) -> str | None:
        """The string that the expression refers to, if there is exactly one."""
        values = [each.value for each in self.resolve(node)]
        return values[0] if len(values) == 1 and isinstance(values[0], str) else None

    def resolve(self, node: ast.AST | None) -> list[Symbol]:
        return self._resolve(node)[:MOST_SYMBOLS]

    def _resolve(self, node: ast.AST | None) -> list[Symbol]:
        match node:
            case ast.Constant(value):
                return [Symbol.of(value)]
            case ast.Name(name):
                if name not in self._known:
                    self._known[name] = []  # Ends the recursion for a name such as `x = x.y`.
                    self._known[name] = self._lookup(name)
                return self._known[name]
            case ast.Attribute(value, name):
                return [each.attribute(name) for each in self.resolve(value)]
            case ast.Await(value) | ast.NamedExpr(value=value):
                return self.resolve(value)
            case ast.IfExp(_, first, second) | ast.BinOp(first, ast.BitOr(), second):
                return self.resolve(first) + self.resolve(second)
            case ast.BoolOp(_, values):
                return [each for value in values for each in self.resolve(value)]
            case ast.Subscript(value, key):
                return [
                    item for each in self.resolve(value) for item in _items(each, self.text(key))
                ]
            case ast.Call(function):
                return [
                    made
                    for each in self.resolve(function)
                    for made in self._call_results(each, node)
                ]
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                return [Symbol("", FunctionNames(self.function, node, self))]
            case ast.ImportFrom(module, [alias], level):
                package = self.function.__globals__.get("__package__")
                source = resolve_name("." * level + (module or ""), package) if package else module
                return [_module(source or "").attribute(alias.name)]
            case ast.alias(name, asname):
                return [_module(name if asname else name.partition(".")[0])]
        return []

    def _lookup(self, name: str) -> list[Symbol]:
        if name in self.assigned:
            assigned = [each for value in self.assigned[name] for each in self.resolve(value)]
            return self.given.get(name) or assigned
        if self.outer:
            return self.outer.resolve(ast.Name(name))
        for names in (closure_of(self.function), self.function.__globals__, vars(builtins)):
            if name in names:
                return [Symbol.of(names[name])]
        return []

    def _call_results(self, callee: Symbol, call: ast.Call) -> list[Symbol]:
        if isinstance(callee.value, type):
            return [callee]
        if scope := self.enter(callee, call):
            made = [each for value in scope.returns() for each in scope.resolve(value)]
            return made or scope.resolve(getattr(scope.tree, "returns", None))
        if callee.path == "builtins.dict.get" and callee.owner and call.args:
            return _items(callee.owner, self.text(call.args[0]))
        if callee.path.startswith("builtins."):
            return []
        return [Symbol(callee.path, owner=callee.owner)]


def within(tree: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but in source order and not into nested functions and classes."""
    for child in ast.iter_child_nodes(tree):
        yield child
        if not isinstance(child, Definition | ast.ClassDef):
            yield from within(child)


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                if isinstance(target, ast.Name):
                    yield target.id, value
                elif isinstance(target, ast.Tuple):
                    yield from ((n.id, node) for n in target.elts if isinstance(n, ast.Name))
        case (
            ast.AnnAssign(ast.Name(name), _, ast.expr() as value)
            | ast.NamedExpr(ast.Name(name), value)
            | ast.withitem(value, ast.Name(name))
        ):
            yield name, value
        case ast.For(ast.Name(name), items) | ast.comprehension(ast.Name(name), items):
            yield name, ast.Subscript(items, ast.Slice())
        case ast.arg(name, annotation):
            yield name, ast.arg(name) if annotation is None else ast.Call(annotation, [], [])
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            yield name, node
        case ast.Import(aliases):
            yield from ((each.asname or each.name.partition(".")[0], each) for each in aliases)
        case ast.ImportFrom(module, aliases, level):
            for each in aliases:
                yield each.asname or each.name, ast.ImportFrom(module, [each], level)


def _items(container: Symbol, key: str | None) -> list[Symbol]:
    value = container.value
    if type(value) is dict:
        value = [value[key]] if key in value else list(value.values())
    if type(value) in (list, tuple):
        return [Symbol.of(each) for each in value[:MOST_SYMBOLS]]
    return [] if container.path.startswith("builtins.") else [Symbol(container.path)]


def _module(name: str) -> Symbol:
    """A module that is imported only inside a node is not loaded yet, so it has only a name."""
    return Symbol(name, sys.modules.get(name, UNKNOWN))


def _is_own_class(kind: type) -> bool:
    return in_trusted_folder(getattr(sys.modules.get(kind.__module__), "__file__", None))
