"""Follows a node through the project's code, noting its outside calls and its questions."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from langchain_core.runnables import RunnableBinding, RunnableLambda, RunnableSequence
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from consistency.base.langgraph_internals.compiled_graphs import runnable_of
from consistency.effects.records import EffectKind
from consistency.schemas.source import ASKING, Definition, called_name, is_own
from portal.graphs.governance import declaration_of
from portal.review.names import MOST_DEPTH, FunctionNames, Symbol
from portal.review.outside import RUNS, SUSPECT, reach_of, unknown_library
from portal.review.report import Place

MOST_FUNCTIONS = 500
# These call a function that they are given.
RUNNERS = {"to_thread", "run_in_executor", "submit", "map", "run_sync", "sync_to_async"}


@dataclass(frozen=True)
class Call:
    #: "write", "read", "model", or "effect" for a declared one.
    reach: str
    wording: str
    place: Place
    #: The calls that lead to this call, starting with the one in the node.
    via: tuple[Place, ...] = ()


@dataclass
class Flow:
    """What some code does. Outside writes are tracked to see whether a question can follow."""

    calls: list[Call] = field(default_factory=list)
    asks: bool = False
    #: Outside writes on a path that reaches the next statement, and on a path that has returned.
    continuing: list[Call] = field(default_factory=list)
    returned: list[Call] = field(default_factory=list)
    before_question: list[Call] = field(default_factory=list)
    has_ended: bool = False

    def beside(self, other: "Flow") -> "Flow":
        """The flow of code that runs either `self` or `other`."""
        return Flow(
            self.calls + other.calls,
            self.asks or other.asks,
            self.continuing + other.continuing,
            self.returned + other.returned,
            self.before_question + other.before_question,
            self.has_ended and other.has_ended,
        )

    def then(self, other: "Flow") -> "Flow":
        both = self.beside(other)
        both.before_question += self.continuing if other.asks else []
        both.has_ended = self.has_ended or other.has_ended
        if other.has_ended:
            both.returned, both.continuing = both.returned + both.continuing, []
        return both


class Tracer:
    def __init__(self) -> None:
        self.swallowers: list[Place] = []
        self.subgraphs: list[Pregel[Any, Any, Any, Any]] = []
        self.gaps: dict[str, Place | None] = {}
        self._running: list[Any] = []
        self._via: list[Place] = []
        self._budget = MOST_FUNCTIONS

    def run(self, runnable: Any) -> Flow:
        """Trace a node, router, tool or graph. Its parts count as alternatives, in no order."""
        flow = Flow()
        if any(each is runnable for each in self._running):
            return flow
        self._running.append(runnable)
        if isinstance(runnable, Pregel):
            if not any(isinstance(each, Pregel) for each in self._running[:-1]):
                self.subgraphs.append(runnable)
            # A subgraph's finished nodes are not run again on resuming.
            for node in runnable.nodes.values():
                flow = flow.beside(replace(self.run(runnable_of(node)), continuing=[]))
        for part in code_of(runnable):
            if (scope := FunctionNames.of(part)) or declaration_of(part.value):
                flow = flow.beside(self._function(part, scope))
            elif is_own(part.value):
                self.gaps[f"{part.path} has no source to read."] = None
            elif library := unknown_library(part):
                self.gaps[f"It runs code of the library {library}."] = None
        self._running.pop()
        return flow

    def _function(self, callee: Symbol, scope: FunctionNames | None) -> Flow:
        declared = declaration_of(callee.value)
        if scope is None or scope.tree in self._running:
            flow = Flow()
        elif self._budget <= 0 or scope.depth >= MOST_DEPTH:
            self.gaps["Its calls go too far to follow them all."] = scope.place(scope.tree)
            flow = Flow()
        else:
            self._budget -= 1
            self._running.append(scope.tree)
            body = scope.tree.body
            flow = self._visit_all(body if isinstance(body, list) else [body], scope)
            self._running.pop()
        writes = flow.continuing + flow.returned
        flow = replace(flow, continuing=writes, returned=[], has_ended=False)
        if callee.path.endswith("._TaskFunction"):
            flow.continuing = []  # A finished `@task` is not run again on resuming.
        if declared:
            reach = "model" if declared.kind is EffectKind.MODEL else "effect"
            places = self._via or [scope.place(scope.tree) if scope else Place("", 0)]
            if reach == "effect":
                flow.calls, flow.continuing = [], []
            flow.calls.append(Call(reach, f"the declared {reach} {declared.label}", places[-1]))
        return flow

    def _visit_all(self, nodes: Iterable[ast.AST], scope: FunctionNames) -> Flow:
        flow = Flow()
        for node in nodes:
            flow = flow.then(self._visit(node, scope))
        return flow

    def _visit(self, node: ast.AST, scope: FunctionNames) -> Flow:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return Flow()
            case ast.If(test, body, orelse):
                either = self._visit_all(body, scope).beside(self._visit_all(orelse, scope))
                return self._visit(test, scope).then(either)
            case ast.Match(subject, cases):
                either = _either(self._visit(case, scope) for case in cases)
                return self._visit(subject, scope).then(either)
            case ast.Try(body, handlers, orelse, finalbody):
                flow = self._visit_all(body, scope)
                if flow.asks and (handler := _swallower(handlers)):
                    self.swallowers.append(scope.place(handler))
                flow = flow.then(self._visit_all(orelse, scope))
                for handler in handlers:
                    flow = flow.beside(self._visit_all(handler.body, scope))
                return flow.then(self._visit_all(finalbody, scope))
        flow = self._visit_all(ast.iter_child_nodes(node), scope)
        match node:
            case ast.Call():
                return flow.then(self._call(node, scope))
            case ast.Return() | ast.Raise():
                return flow.then(Flow(has_ended=True))
            case ast.For() | ast.AsyncFor() | ast.While():
                # The next iteration's question comes after this iteration's writes.
                return replace(flow, has_ended=False).then(Flow(asks=flow.asks))
            case ast.With(items) if flow.asks:
                for call in (item.context_expr for item in items):
                    if isinstance(call, ast.Call) and called_name(call) == "suppress":
                        self.swallowers += [scope.place(node)] * any(map(_catches_all, call.args))
        return flow

    def _call(self, call: ast.Call, scope: FunctionNames) -> Flow:
        name, place = called_name(call), scope.place(call)
        callees = scope.resolve(call.func)
        if name in RUNNERS:
            given = [each for each in call.args if not isinstance(each, Definition | ast.Call)]
            callees = [each for arg in given[:2] for each in scope.resolve(arg)]
        is_untraced = all(
            each.path.startswith("builtins.") and not FunctionNames.of(each) for each in callees
        )
        flow = _either(self._callee(callee, call, scope) for callee in callees)
        if is_untraced and not flow.calls and (SUSPECT.fullmatch(name) or RUNS.fullmatch(name)):
            self.gaps.setdefault(f"What {ast.unparse(call.func)[-80:]}() does is not known.", place)
        return flow

    def _callee(self, callee: Symbol, call: ast.Call, scope: FunctionNames) -> Flow:
        place = scope.place(call)
        package, name = callee.path.partition(".")[0], callee.path.rpartition(".")[2]
        if name in ASKING and package in ("langgraph", "consistency"):
            return Flow(asks=True)
        inner = scope.enter(callee, call)
        if not inner and (reached := reach_of(callee, call, scope)):
            wording = f"{reached[1]}, {ast.unparse(call.func)[-80:]}()"
            found = Call(reached[0], wording, place, tuple(self._via))
            return Flow([found], continuing=[found] if found.reach == "write" else [])
        self._via.append(place)
        try:
            if inner or declaration_of(callee.value):
                return self._function(callee, inner)
            if callee.owner and (RUNS.fullmatch(name) or name in ("run", "arun")):
                return self.run(callee.owner.value)
        finally:
            self._via.pop()
        if not is_own(callee.value) and (library := unknown_library(callee)):
            self.gaps.setdefault(f"It calls the library {library}.", place)
        return Flow()


def _either(flows: Iterable[Flow]) -> Flow:
    return reduce(Flow.beside, flows, Flow())


def code_of(runnable: Any) -> Iterator[Symbol]:
    """The functions that a runnable wraps."""
    if isinstance(runnable, ToolNode):
        for tool in runnable.tools_by_name.values():
            yield from code_of(tool)
    elif isinstance(runnable, RunnableBinding):
        yield from code_of(runnable.bound)
    elif isinstance(runnable, RunnableSequence) or type(runnable).__name__ == "RunnableSeq":
        for step in runnable.steps:
            yield from code_of(step)
    elif (
        isinstance(runnable, BaseTool | RunnableLambda)
        or type(runnable).__name__ == "RunnableCallable"
    ):
        for name in ("func", "afunc", "coroutine", "_run"):
            if function := getattr(runnable, name, None):
                yield Symbol.of(function)
                break
        if type(runnable).__module__ == "consistency.effects.tools" or is_own(
            getattr(type(runnable), "_arun", None)
        ):
            yield Symbol.of(runnable._arun)
    elif not isinstance(runnable, Pregel) and is_own(getattr(type(runnable), "invoke", None)):
        yield Symbol.of(runnable.invoke)


def _swallower(handlers: list[ast.ExceptHandler]) -> ast.ExceptHandler | None:
    """The `except` clause that would catch an interrupt and not raise it again."""
    for handler in handlers:
        caught = ast.unparse(handler.type) if handler.type else ""
        if "GraphInterrupt" in caught or "GraphBubbleUp" in caught:
            return None
        if _catches_all(handler.type):
            raised = [each.exc for each in ast.walk(handler) if isinstance(each, ast.Raise)]
            is_raised = any(e is None or getattr(e, "id", "") == handler.name for e in raised)
            return None if is_raised else handler
    return None


def _catches_all(caught: ast.expr | None) -> bool:
    if isinstance(caught, ast.Tuple):
        return any(map(_catches_all, caught.elts))
    return caught is None or getattr(caught, "id", "") in ("Exception", "BaseException")
