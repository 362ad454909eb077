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
MOST_MEANINGS = 50
MOST_DEPTH = 8


@dataclass(frozen=True, eq=False)
class Meaning:
    """`path` says how it was reached from a library, as in `sqlite3.connect.cursor.execute`."""

    path: str
    value: Any = UNKNOWN
    #: What a method belongs to. For an object that is yet to be made, its class stands in.
    owner: "Meaning | None" = None
    partial: functools.partial[Any] | None = None

    @classmethod
    def of(cls, value: Any) -> "Meaning":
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

    def attribute(self, name: str) -> "Meaning":
        path = f"{self.path}.{name}"
        if self.value is UNKNOWN:
            return Meaning(path, owner=self.owner)
        # Statically, since a property or a lazy object could do anything.
        value = inspect.getattr_static(self.value, name, UNKNOWN)
        if isinstance(value, staticmethod):
            return Meaning.of(value.__func__)
        value = value.__func__ if isinstance(value, classmethod) else value
        if isinstance(self.value, ModuleType):
            is_library = not in_trusted_folder(vars(self.value).get("__file__"))
            return Meaning(path, value) if is_library or value is UNKNOWN else Meaning.of(value)
        if value is UNKNOWN and (made := self._set_by_constructor(name)):
            return made[-1]
        if value is UNKNOWN or hasattr(type(value), "__get__"):
            return Meaning(path, value if isinstance(value, FunctionType) else UNKNOWN, self)
        return Meaning.of(value)

    def _set_by_constructor(self, name: str) -> list["Meaning"]:
        constructor = inspect.getattr_static(self.value, "__init__", None)
        scope = FunctionNames.of(Meaning("", constructor)) if isinstance(self.value, type) else None
        values = [
            node.value
            for node in (within(scope.tree) if scope else ())
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == f"self.{name}"
        ]
        return scope.resolve(values[-1]) if scope and values else []


class FunctionNames:
    """One function's names. A name means everything that is assigned to it anywhere within."""

    def __init__(
        self, function: FunctionType, tree: Definition, outer: "FunctionNames | None" = None
    ):
        self.function, self.tree, self.outer = function, tree, outer
        self.callers: tuple[Definition, ...] = ()
        self.given: dict[str, list[Meaning]] = {}
        self.positional = [each.arg for each in (*tree.args.posonlyargs, *tree.args.args)]
        self.assigned: dict[str, list[ast.AST]] = defaultdict(list)
        self._known: dict[str, list[Meaning]] = {}
        for node in within(tree):
            for name, value in _bindings(node):
                self.assigned[name].append(value)

    @property
    def depth(self) -> int:
        return len(self.callers)

    @classmethod
    def of(cls, meaning: Meaning) -> "FunctionNames | None":
        """The project's function that runs when this is called, if its source can be read."""
        function = meaning.value
        if isinstance(function, FunctionNames):
            return FunctionNames(function.function, function.tree, function.outer)
        if not isinstance(function, FunctionType | type) and is_own(type(function).__call__):
            return cls.of(meaning.attribute("__call__"))
        if (inner := inspect.getattr_static(function, "__wrapped__", None)) is not None:
            return cls.of(Meaning("", inner, meaning.owner) if meaning.owner else Meaning.of(inner))
        if not is_own(function) or (tree := definition_of(function.__code__)) is None:
            return None
        scope = cls(function, tree)
        if meaning.owner and scope.positional:
            scope.given[scope.positional.pop(0)] = [meaning.owner]
        if partial := meaning.partial:
            given = dict(zip(scope.positional, partial.args, strict=False)) | partial.keywords
            scope.given |= {name: [Meaning.of(value)] for name, value in given.items()}
            del scope.positional[: len(partial.args)]
        return scope

    def enter(self, callee: Meaning, call: ast.Call) -> "FunctionNames | None":
        """The callee's scope, with what this call hands it. Recursion is not followed."""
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
        """The string that it stands for, if there is just one."""
        values = [each.value for each in self.resolve(node)]
        return values[0] if len(values) == 1 and isinstance(values[0], str) else None

    def resolve(self, node: ast.AST | None) -> list[Meaning]:
        return self._resolve(node)[:MOST_MEANINGS]

    def _resolve(self, node: ast.AST | None) -> list[Meaning]:
        match node:
            case ast.Constant(value):
                return [Meaning.of(value)]
            case ast.Name(name):
                if name not in self._known:
                    self._known[name] = []  # It may be defined in terms of itself.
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
                return [made for each in self.resolve(function) for made in self._made(each, node)]
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                return [Meaning("", FunctionNames(self.function, node, self))]
            case ast.ImportFrom(module, [alias], level):
                package = self.function.__globals__.get("__package__")
                source = resolve_name("." * level + (module or ""), package) if package else module
                return [_module(source or "").attribute(alias.name)]
            case ast.alias(name, asname):
                return [_module(name if asname else name.partition(".")[0])]
        return []

    def _lookup(self, name: str) -> list[Meaning]:
        if name in self.assigned:
            assigned = [each for value in self.assigned[name] for each in self.resolve(value)]
            return self.given.get(name) or assigned
        if self.outer:
            return self.outer.resolve(ast.Name(name))
        for names in (closure_of(self.function), self.function.__globals__, vars(builtins)):
            if name in names:
                return [Meaning.of(names[name])]
        return []

    def _made(self, callee: Meaning, call: ast.Call) -> list[Meaning]:
        if isinstance(callee.value, type):
            return [callee]
        if scope := self.enter(callee, call):
            made = [each for value in scope.returns() for each in scope.resolve(value)]
            return made or scope.resolve(getattr(scope.tree, "returns", None))
        if callee.path == "builtins.dict.get" and callee.owner and call.args:
            return _items(callee.owner, self.text(call.args[0]))
        return (
            []
            if callee.path.startswith("builtins.")
            else [Meaning(callee.path, owner=callee.owner)]
        )


def within(tree: ast.AST) -> Iterator[ast.AST]:
    """In source order, leaving out the insides of nested functions and classes."""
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


def _items(container: Meaning, key: str | None) -> list[Meaning]:
    value = container.value
    if type(value) is dict:
        value = [value[key]] if key in value else list(value.values())
    if type(value) in (list, tuple):
        return [Meaning.of(each) for each in value[:MOST_MEANINGS]]
    return [] if container.path.startswith("builtins.") else [Meaning(container.path)]


def _module(name: str) -> Meaning:
    """One that only a node imports is not loaded, and is known by its name alone."""
    return Meaning(name, sys.modules.get(name, UNKNOWN))


def _is_own_class(kind: type) -> bool:
    return in_trusted_folder(getattr(sys.modules.get(kind.__module__), "__file__", None))
