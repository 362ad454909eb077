"""Audits a graph. The command and the admin page both call `audit`."""

import asyncio
import difflib
import inspect
import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langgraph.graph import StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from consistency.base.graph import Graph
from consistency.base.langgraph_internals.compiled_graphs import runnable_of
from consistency.base.langgraph_internals.names import ROOT
from consistency.schemas.pure_nodes import is_pure
from portal.graphs.catalog import DeployedGraph
from portal.review.calls import Call, Flow, Tracer, code_of
from portal.review.fields import accumulates, declared_at, merge_rule, takes_one_write
from portal.review.names import FunctionNames
from portal.review.parallel import Choice, simultaneous
from portal.review.report import FieldRow, Finding, Gap, NodeRow, Place, Report
from portal.review.results import EVERYTHING, Results, Target, Write, read_node, read_router
from portal.review.routing import text_tests

logger = logging.getLogger(__name__)

FACTORY_SECONDS = 20
# The nodes of LangChain's and LangGraph's own agents, by the name of their function.
PREBUILT = {
    "model_node": "model",
    "call_model": "model",
    "generate_structured_response": "model",
    "HumanInTheLoopMiddleware.after_model": "approval",
}


async def audit(deployed: DeployedGraph) -> Report:
    """A factory is called once, with an empty config."""
    try:
        async with asyncio.timeout(FACTORY_SECONDS):
            async with deployed.open({"configurable": {}}, for_run=False) as graph:
                pass
    except Exception as error:
        # Leave out the error's message: it may hold a secret, and a page shows this text.
        problem = f"Its factory raised {type(error).__name__} when called with an empty config."
        return Report(deployed.name, error=problem)
    name, ignore_keys = deployed.name, deployed.options.ignore_keys
    try:
        report = await asyncio.to_thread(audit_graph, graph, name, ignore_keys)
    except Exception as error:  # The Graphs page must still load, since graphs are paused there.
        logger.exception("Could not audit %s.", name)
        return Report(name, error=f"Reading it raised {type(error).__name__}. See the log.")
    if deployed.is_factory:
        report.gaps.append(Gap("", "Its factory may make other graphs from other configs."))
    return report


def audit_graph(graph: Graph, name: str = "graph", ignore_keys: Collection[str] = ()) -> Report:
    report = Report(name)
    GraphAudit(graph, report, ignore_keys).run()
    report.findings.sort(key=lambda each: (each.severity == "info", each))
    report.nodes.sort(key=lambda each: each.name.count("/"))
    report.gaps = list(dict.fromkeys(report.gaps))
    return report


@dataclass
class GraphAudit:
    graph: Graph
    report: Report
    ignore_keys: Collection[str]
    prefix: str = ""
    parents: tuple[Graph, ...] = ()
    #: False for a subgraph that a function invokes. Its calls are checked as the function's, since
    #: the function may be a declared effect that protects them.
    checks_calls: bool = True

    def __post_init__(self) -> None:
        self.writes: dict[str, dict[str, Write | None]] = defaultdict(dict)
        self.choices: dict[str, list[Choice]] = defaultdict(list)

    def run(self) -> None:
        builder = getattr(self.graph, "builder", None)
        if not isinstance(builder, StateGraph):
            self._gap("", "It is not a StateGraph, so only its calls are checked.")
            for name, node in self.graph.nodes.items():
                self._node(name, runnable_of(node))
            return
        self.builder = builder
        for name, branches in builder.branches.items():
            for branch in branches.values():
                self._router(name, branch.path, branch.ends)
        results = {name: self._node(name, spec.runnable) for name, spec in builder.nodes.items()}
        for name, each in results.items():
            ends = builder.nodes[name].ends or ()
            self.choices[name].append(_choice(each.jumps, {end: end for end in ends}))
        for name, each in results.items():
            self._updates(name, each)
        self._fields()

    def _node(self, name: str, runnable: Any) -> Results:
        if isinstance(runnable, Pregel):
            self.report.nodes.append(NodeRow(self.prefix + name, "subgraph", None))
            self._subgraph(name, runnable, self.checks_calls)
            return Results()
        parts = list(code_of(runnable))
        has_code = parts and not isinstance(runnable, ToolNode)
        scope = FunctionNames.of(parts[-1]) if has_code else None
        place = scope.place(scope.tree) if scope else None
        pure = any(inspect.isfunction(each.value) and is_pure(each.value) for each in parts)
        flow = self._trace(name, runnable)
        if self.checks_calls:
            self._calls(name, flow, pure, place)

        results = read_node(scope) if scope else Results()
        reaches = {each.reach for each in flow.calls}
        prebuilt = [
            k for end, k in PREBUILT.items() if not scope and parts and parts[0].path.endswith(end)
        ]
        kinds = {
            "tools": isinstance(runnable, ToolNode),
            "pure": pure,
            "effect": reaches & {"effect", "write"},
            "model": "model" in reaches
            or "model" in prebuilt
            or isinstance(runnable, BaseLanguageModel),
            "approval": flow.asks or "approval" in prebuilt,
            "lookup": "read" in reaches,
            "routing": results.jumps,
            "library": not scope,
        }
        kind = next((kind for kind, applies in kinds.items() if applies), "unclassified")
        self.report.nodes.append(NodeRow(self.prefix + name, kind, place))
        if kind == "unclassified" and place:
            self._find("unclassified", name, place, "Nothing says what kind of node this is.")
        if not scope:
            self._gap(name, "It is not the project's own function, so its writes are not known.")
        return results

    def _subgraph(self, name: str, graph: Graph, checks_calls: bool) -> None:
        if graph not in (parents := (*self.parents, self.graph)):
            prefix = f"{self.prefix}{name}/"
            GraphAudit(graph, self.report, self.ignore_keys, prefix, parents, checks_calls).run()

    def _trace(self, name: str, runnable: Any) -> Flow:
        tracer = Tracer()
        flow = tracer.run(runnable)
        for reason, at in tracer.gaps.items():
            self._gap(name, reason, at)
        for subgraph in dict.fromkeys(tracer.subgraphs):
            self._subgraph(name, subgraph, checks_calls=False)
        for place in tracer.swallowers:
            reason = "An interrupt is an exception. This catches it, so the graph does not pause."
            self._find("swallowed-interrupt", name, place, reason)
        return flow

    def _calls(self, name: str, flow: Flow, pure: bool, place: Place | None) -> None:
        def find(rule: str, call: Call, reason: str) -> None:
            self._find(rule, name, call.place, reason, *call.via, *([place] if place else []))

        for call in flow.before_question:
            reason = (
                f"The node starts again when its question is answered, and repeats {call.wording}."
            )
            find("effect-before-interrupt", call, reason)
        for call in flow.calls:
            if pure:
                find("impure-node", call, f"The node is declared pure, but reaches {call.wording}.")
            elif call.reach == "write" and call not in flow.before_question:
                find("unprotected-effect", call, f"A crash or a retry can repeat {call.wording}.")

    def _router(self, name: str, path: Any, ends: dict[Any, str] | None) -> None:
        for call in self._trace(name, path).calls:
            reason = f"The edge's choice rests on {call.wording}, which no checkpoint records."
            self._find("routing-io", name, call.place, reason, *call.via)
        jumps = [[Target(EVERYTHING)]]
        if scope := next(filter(None, map(FunctionNames.of, code_of(path))), None):
            if tests := list(text_tests(scope)):
                reason = "The edge reads a message's wording, which a model or a user can vary."
                self._find("routing-on-text", name, tests[0], reason, scope.place(scope.tree))
            jumps = read_router(scope)
            if not ends and any(each.node == EVERYTHING for jump in jumps for each in jump):
                self._gap(name, "Where its edge leads is not known.", scope.place(scope.tree))
        self.choices[name].append(_choice(jumps, ends or {}))

    def _updates(self, name: str, results: Results) -> None:
        channels, spec = self.builder.channels, self.builder.nodes[name]
        if ROOT in channels:
            return
        for place in results.unread:
            self._gap(name, "The keys of this result are not known.", place)
        # A `Send` gives a node an input of its own, which is not the state.
        targets = [t for ways in self.choices.values() for way in ways for g in way for t in g]
        is_sent = any(each.node == name and each.is_sent for each in targets)
        if isinstance(spec.runnable, Pregel):
            self._subgraph_updates(name, spec.runnable, is_sent)
        given = [] if is_sent else self.builder.schemas.get(spec.input_schema, {})
        for update in results.updates:
            if everything := update.get(EVERYTHING):
                passed = {key: Write(everything.place, True) for key in given if key in channels}
                update = passed | {key: each for key, each in update.items() if key != EVERYTHING}
            for key, write in update.items():
                if key in channels:
                    self.writes[key].setdefault(name, write)
                    if write.is_whole and not is_sent:
                        self._check_doubling(name, key, write.place)
                elif key not in self.ignore_keys and key not in self.builder.managed:
                    nearest = difflib.get_close_matches(key, channels, n=1)
                    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
                    reason = f"It returns {key!r}, which is not in the state.{hint}"
                    self._find("unknown-key", name, write.place, reason)

    def _subgraph_updates(self, name: str, subgraph: Graph, is_sent: bool) -> None:
        """A subgraph returns every field of its output, even those that it only read."""
        inner = getattr(subgraph, "builder", None)
        if not isinstance(inner, StateGraph):
            return
        for key in inner.schemas[inner.output_schema].keys() & self.builder.channels.keys():
            self.writes[key][name] = None
            place = declared_at(key, [inner.output_schema, *self.builder.schemas])
            is_given = key in inner.schemas[inner.input_schema] and not is_sent
            if place and is_given and accumulates(inner.channels[key]):
                self._check_doubling(name, key, place)

    def _check_doubling(self, name: str, key: str, place: Place) -> None:
        if accumulates(self.builder.channels[key]):
            reason = f"It returns all of {key!r}, and the reducer adds that to what is there."
            self._find("doubled-field", name, place, reason)

    def _fields(self) -> None:
        pairs = sorted(simultaneous(self.builder, self.choices))
        for key, channel in self.builder.channels.items():
            writers = self.writes[key]
            names = [self.prefix + writer for writer in writers]
            self.report.fields.append(FieldRow(self.prefix + key, merge_rule(channel), names))
            clash = next((pair for pair in pairs if writers.keys() >= set(pair)), None)
            if not clash or not takes_one_write(channel):
                continue
            places = [write.place for each in clash if (write := writers[each])]
            places = [*filter(None, [declared_at(key, self.builder.schemas)]), *places]
            who = f"Parallel copies of {clash[0]}" if clash[0] == clash[1] else " and ".join(clash)
            reason = f"{who} can write {key!r} in one step. It has no reducer, so the run fails."
            first, *others = places or [Place("", 0)]
            self._find("parallel-write", clash[0], first, reason, *others)

    def _find(self, rule: str, node: str, place: Place, reason: str, *also: Place) -> None:
        self.report.add(Finding(place, rule, self.prefix + node, reason), *also)

    def _gap(self, node: str, reason: str, place: Place | None = None) -> None:
        self.report.gaps.append(Gap((self.prefix + node).rstrip("/"), reason, place))


def _choice(jumps: Choice, ends: dict[Any, str]) -> Choice:
    """Turns route labels into node names. An unreadable target may be any of the `ends`."""
    choice = []
    for jump in jumps:
        known = [each for each in jump if each.node != EVERYTHING]
        choice.append([e if e.is_sent else Target(ends.get(e.node, e.node)) for e in known])
        if len(known) < len(jump):
            choice += [[Target(end)] for end in ends.values()]
    return choice
