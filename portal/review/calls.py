"""Follows a node through the project's code, noting its outside calls and its questions."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.runnables import RunnableBinding, RunnableLambda, RunnableSequence
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from consistency.effects.records import EffectKind
from consistency.schemas.source import ASKING, Definition, called_name, is_own
from portal.graphs.governance import declaration_of
from portal.review.names import MOST_DEPTH, FunctionNames, Meaning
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
    #: The calls that lead to it, from the node inwards.
    via: tuple[Place, ...] = ()


@dataclass
class Flow:
    """What some code does. Outside writes are tracked to see whether a question can follow."""

    calls: list[Call] = field(default_factory=list)
    asks: bool = False
    #: Writes on a path that goes on to the next statement, and on one that has returned.
    going_on: list[Call] = field(default_factory=list)
    returned: list[Call] = field(default_factory=list)
    before_question: list[Call] = field(default_factory=list)
    has_ended: bool = False

    def beside(self, other: "Flow") -> "Flow":
        return Flow(
            self.calls + other.calls,
            self.asks or other.asks,
            self.going_on + other.going_on,
            self.returned + other.returned,
            self.before_question + other.before_question,
            self.has_ended and other.has_ended,
        )

    def then(self, other: "Flow") -> "Flow":
        both = self.beside(other)
        both.before_question += self.going_on if other.asks else []
        both.has_ended = self.has_ended or other.has_ended
        if other.has_ended:
            both.returned, both.going_on = both.returned + both.going_on, []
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
        """A node, a router, a tool or a graph. Its parts are alternatives, in no order."""
        flow = Flow()
        if any(each is runnable for each in self._running):
            return flow
        self._running.append(runnable)
        if isinstance(runnable, Pregel):
            if not any(isinstance(each, Pregel) for each in self._running[:-1]):
                self.subgraphs.append(runnable)
            # Its finished nodes are not run again on resuming.
            for node in runnable.nodes.values():
                flow = flow.beside(replace(self.run(node.bound), going_on=[]))
        for part in code_of(runnable):
            if (scope := FunctionNames.of(part)) or declaration_of(part.value):
                flow = flow.beside(self._function(part, scope))
            elif is_own(part.value):
                self.gaps[f"{part.path} has no source to read."] = None
            elif library := unknown_library(part):
                self.gaps[f"It runs code of the library {library}."] = None
        self._running.pop()
        return flow

    def _function(self, callee: Meaning, scope: FunctionNames | None) -> Flow:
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
            flow = self._each(body if isinstance(body, list) else [body], scope)
            self._running.pop()
        flow = replace(flow, going_on=flow.going_on + flow.returned, returned=[], has_ended=False)
        if callee.path.endswith("._TaskFunction"):
            flow.going_on = []  # A finished `@task` is not run again on resuming.
        if declared:
            reach = "model" if declared.kind is EffectKind.MODEL else "effect"
            places = self._via or [scope.place(scope.tree) if scope else Place("", 0)]
            if reach == "effect":
                flow.calls, flow.going_on = [], []
            flow.calls.append(Call(reach, f"the declared {reach} {declared.label}", places[-1]))
        return flow

    def _each(self, nodes: Iterable[ast.AST], scope: FunctionNames) -> Flow:
        flow = Flow()
        for node in nodes:
            flow = flow.then(self._one(node, scope))
        return flow

    def _one(self, node: ast.AST, scope: FunctionNames) -> Flow:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return Flow()
            case ast.If(test, body, orelse):
                either = self._each(body, scope).beside(self._each(orelse, scope))
                return self._one(test, scope).then(either)
            case ast.Match(subject, cases):
                either = Flow()
                for case in cases:
                    either = either.beside(self._one(case, scope))
                return self._one(subject, scope).then(either)
            case ast.Try(body, handlers, orelse, finalbody):
                flow = self._each(body, scope)
                if flow.asks and (handler := _swallower(handlers)):
                    self.swallowers.append(scope.place(handler))
                flow = flow.then(self._each(orelse, scope))
                for handler in handlers:
                    flow = flow.beside(self._each(handler.body, scope))
                return flow.then(self._each(finalbody, scope))
        flow = self._each(ast.iter_child_nodes(node), scope)
        match node:
            case ast.Call():
                return flow.then(self._call(node, scope))
            case ast.Return() | ast.Raise():
                return flow.then(Flow(has_ended=True))
            case ast.For() | ast.AsyncFor() | ast.While():
                # The next round's question comes after this round's writes.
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
        flow = Flow()
        for callee in callees:
            flow = flow.beside(self._callee(callee, call, scope))
        if is_untraced and not flow.calls and (SUSPECT.fullmatch(name) or RUNS.fullmatch(name)):
            self.gaps.setdefault(f"What {ast.unparse(call.func)[-80:]}() does is not known.", place)
        return flow

    def _callee(self, callee: Meaning, call: ast.Call, scope: FunctionNames) -> Flow:
        place = scope.place(call)
        package, name = callee.path.partition(".")[0], callee.path.rpartition(".")[2]
        if name in ASKING and package in ("langgraph", "consistency"):
            return Flow(asks=True)
        inner = scope.enter(callee, call)
        if not inner and (reached := reach_of(callee, call, scope)):
            wording = f"{reached[1]}, {ast.unparse(call.func)[-80:]}()"
            found = Call(reached[0], wording, place, tuple(self._via))
            return Flow([found], going_on=[found] if found.reach == "write" else [])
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


def code_of(runnable: Any) -> Iterator[Meaning]:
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
                yield Meaning.of(function)
                break
        if type(runnable).__module__ == "consistency.effects.tools" or is_own(
            getattr(type(runnable), "_arun", None)
        ):
            yield Meaning.of(runnable._arun)
    elif not isinstance(runnable, Pregel) and is_own(getattr(type(runnable), "invoke", None)):
        yield Meaning.of(runnable.invoke)


def _swallower(handlers: list[ast.ExceptHandler]) -> ast.ExceptHandler | None:
    """The handler that an interrupt would reach, unless that raises it again."""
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
