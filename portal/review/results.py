"""What a node or a router returns: the fields that it writes, and where it goes next."""

import ast
from dataclasses import dataclass, field, replace
from typing import Any

from consistency.schemas.source import called_name
from portal.review.names import FunctionNames, within
from portal.review.report import Place

# The key of a write that passes on every field of the node's input.
EVERYTHING = "*"
COPIES = {"dict", "list", "copy", "deepcopy", "model_copy", "model_dump", "cast"}


@dataclass(frozen=True)
class Write:
    place: Place
    #: Whether the value includes all that the field holds already.
    is_whole: bool = False


@dataclass(frozen=True)
class Target:
    node: str
    is_sent: bool = False
    #: Sent once for each of many items.
    is_repeated: bool = False


Update = dict[str, Write]


@dataclass
class Results:
    """Each update is one possible result, and so is each group of targets."""

    updates: list[Update] = field(default_factory=list)
    jumps: list[list[Target]] = field(default_factory=list)
    unread: list[Place] = field(default_factory=list)


def read_node(scope: FunctionNames) -> Results:
    results = Results()
    results.updates = ReturnReader(scope, next(iter(scope.positional), None), results).updates()
    return results


def read_router(scope: FunctionNames) -> list[list[Target]]:
    return ReturnReader(scope, None, Results()).jumps()


class ReturnReader:
    """Reads one function's return values. `state` names the parameter that holds the state."""

    def __init__(self, scope: FunctionNames, state: str | None, results: Results) -> None:
        self.scope, self.state, self.results = scope, state, results
        self._resolving: list[str] = []

    def updates(self) -> list[Update]:
        return [each for value in self.scope.returns() for each in self._updates(value)]

    def jumps(self) -> list[list[Target]]:
        return [each for value in self.scope.returns() for each in self._jumps(value)]

    def _updates(self, node: ast.AST) -> list[Update]:
        match node:
            case ast.Constant(None):
                return []
            case ast.Await(value):
                return self._updates(value)
            case ast.IfExp(_, first, second):
                return self._updates(first) + self._updates(second)
            case ast.List(items) | ast.Tuple(items):
                return [each for item in items for each in self._updates(item)]
            case ast.BinOp(first, ast.BitOr(), second):
                return [self._merged(first) | self._merged(second)]
            case ast.Dict(keys, values):
                update: Update = {}
                for key, value in zip(keys, values, strict=True):
                    update |= self._write(key, value) if key else self._merged(value)
                return [update]
            case ast.Name(name) if name in self._resolving:
                return [{EVERYTHING: Write(self.scope.place(node))}] if name == self.state else []
            case ast.Name(name) if name in self.scope.assigned:
                return self._variable(name, node)
            case ast.Call():
                return self._call(node)
        return self._unread(node)

    def _merged(self, node: ast.AST) -> Update:
        return {key: write for update in self._updates(node) for key, write in update.items()}

    def _write(self, key: ast.expr, value: ast.expr) -> Update:
        if (name := self.scope.text(key)) is None:
            self._unread(key)
            return {}
        return {name: Write(self.scope.place(key), self._is_whole(value, name))}

    def _keywords(self, call: ast.Call) -> Update:
        update: Update = {}
        for each in call.keywords:
            key = ast.copy_location(ast.Constant(each.arg), each)
            update |= self._write(key, each.value) if each.arg else self._merged(each.value)
        return update

    def _variable(self, name: str, use: ast.AST) -> list[Update]:
        self._resolving.append(name)
        if name == self.state:
            updates = [{EVERYTHING: Write(self.scope.place(use))}]
        else:
            values = [v if hasattr(v, "lineno") else None for v in self.scope.assigned[name]]
            updates = [e for v in values for e in (self._updates(v) if v else self._unread(use))]
        changes: Update = {}
        for node in within(self.scope.tree):
            match node:
                case ast.Assign([ast.Subscript(ast.Name(owner), key)], value) if owner == name:
                    changes |= self._write(key, value)
                case ast.Assign([ast.Attribute(ast.Name(owner), attr)], value) if owner == name:
                    changes |= self._write(ast.copy_location(ast.Constant(attr), node), value)
                case ast.Call(ast.Attribute(ast.Name(owner), "update"), args) if owner == name:
                    changes |= (self._merged(args[0]) if args else {}) | self._keywords(node)
        self._resolving.pop()
        removed = {self.scope.text(_removed_key(node, name)) for node in within(self.scope.tree)}
        return [{k: w for k, w in (each | changes).items() if k not in removed} for each in updates]

    def _call(self, call: ast.Call) -> list[Update]:
        name, options = called_name(call), {each.arg: each.value for each in call.keywords}
        if name == "Command" or ast.unparse(call.func).startswith("Command["):
            if "graph" in options:
                return []  # The update is for the parent graph's state.
            if "goto" in options:
                self.results.jumps += self._jumps(options["goto"])
            return self._updates(options["update"]) if "update" in options else []
        if name == "dict" and isinstance(call.func, ast.Name):
            return [(self._merged(call.args[0]) if call.args else {}) | self._keywords(call)]
        if copied := _copied(call):
            changes = self._merged(options["update"]) if "update" in options else {}
            return [each | changes for each in self._updates(copied)]
        if helpers := self._helpers(call):
            return [update for helper in helpers for update in helper.updates()]
        if not call.args and any(_is_schema(each.value) for each in self.scope.resolve(call.func)):
            return [self._keywords(call)]
        return self._unread(call)

    def _helpers(self, call: ast.Call) -> list["ReturnReader"]:
        readers = []
        for callee in self.scope.resolve(call.func):
            if scope := self.scope.enter(callee, call):
                given = scope.arguments(call).items()
                state = next((name for name, value in given if self._is_state(value)), None)
                readers.append(ReturnReader(scope, state, self.results))
        return readers

    def _is_state(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == self.state

    def _is_whole(self, node: ast.AST, key: str, seen: tuple[str, ...] = ()) -> bool:
        match node:
            case ast.Subscript(owner, name) | ast.Call(ast.Attribute(owner, "get"), [name, *_]):
                return self._is_state(owner) and self.scope.text(name) == key
            case ast.Attribute(owner, attribute):
                return self._is_state(owner) and attribute == key
            case ast.BinOp(first, ast.Add(), second):
                return any(self._is_whole(each, key, seen) for each in (first, second))
            case ast.BoolOp(ast.Or(), [first, *_]):
                return self._is_whole(first, key, seen)
            case ast.List(items):
                starred = [each.value for each in items if isinstance(each, ast.Starred)]
                return any(self._is_whole(each, key, seen) for each in starred)
            case ast.Call() if copied := _copied(node):
                return self._is_whole(copied, key, seen)
            case ast.Name(variable) if variable in seen:
                return True
            case ast.Name(variable) if values := self.scope.assigned.get(variable):
                return all(self._is_whole(each, key, (*seen, variable)) for each in values)
        return False

    def _jumps(self, node: ast.AST) -> list[list[Target]]:
        match node:
            case ast.Await(value) | ast.Starred(value):
                return self._jumps(value)
            case ast.IfExp(_, first, second):
                return self._jumps(first) + self._jumps(second)
            case ast.List(items) | ast.Tuple(items):
                return [[each for item in items for each in self._together(item)]]
            case ast.BinOp(first, ast.Add(), second):
                return [self._together(first) + self._together(second)]
            case ast.ListComp(item) | ast.GeneratorExp(item):
                return [[replace(e, is_repeated=e.is_sent) for e in self._together(item)]]
            case ast.Call(_, args, keywords) if called_name(node) == "Send":
                names = [*args, *(each.value for each in keywords if each.arg == "node")]
                if names and (name := self.scope.text(names[0])):
                    return [[Target(name, is_sent=True)]]
            case ast.Call() if helpers := self._helpers(node):
                return [jump for helper in helpers for jump in helper.jumps()]
            case ast.Name(name) if name in self.scope.assigned and name not in self._resolving:
                self._resolving.append(name)
                jumps = [j for value in self.scope.assigned[name] for j in self._jumps(value)]
                added = self._appended(name, self.scope.tree, is_in_loop=False)
                self._resolving.pop()
                return [jump + added for jump in jumps]
        values = [each.value for each in self.scope.resolve(node)]
        if values and all(isinstance(each, str | bool) for each in values):
            return [[Target(each)] for each in values]
        return [[Target(EVERYTHING)]]

    def _together(self, node: ast.AST) -> list[Target]:
        return [target for jump in self._jumps(node) for target in jump]

    def _appended(self, name: str, tree: ast.AST, is_in_loop: bool) -> list[Target]:
        targets = []
        for node in ast.iter_child_nodes(tree):
            match node:
                case ast.Call(ast.Attribute(ast.Name(owner), "append" | "extend"), [item]) if (
                    owner == name
                ):
                    targets += [
                        replace(each, is_repeated=each.is_repeated or (each.is_sent and is_in_loop))
                        for each in self._together(item)
                    ]
            targets += self._appended(name, node, is_in_loop or isinstance(node, ast.For))
        return targets

    def _unread(self, node: ast.AST) -> list[Update]:
        self.results.unread.append(self.scope.place(node))
        return []


def _copied(call: ast.Call) -> ast.expr | None:
    """The `x` of `x.copy()`, `list(x)` and the like."""
    if called_name(call) not in COPIES:
        return None
    return call.args[-1] if call.args else getattr(call.func, "value", None)


def _removed_key(node: ast.AST, name: str) -> ast.expr | None:
    match node:
        case ast.Delete([ast.Subscript(ast.Name(owner), key)]) | ast.Call(
            ast.Attribute(ast.Name(owner), "pop"), [key, *_]
        ) if owner == name:
            return key
    return None


def _is_schema(value: Any) -> bool:
    marks = ("__total__", "__pydantic_fields__", "__dataclass_fields__")
    return isinstance(value, type) and any(hasattr(value, mark) for mark in marks)
