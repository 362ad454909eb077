"""The factory that both Interlock and plain LangGraph get their graph from."""

import functools
import json
from dataclasses import dataclass, field
from typing import Annotated

from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from tests.generators.differential.failing import Hiccup, Outage, RunningTasks
from tests.generators.differential.journal import Journal
from tests.generators.differential.plans import LARGE, nodes_in

RETRY = RetryPolicy(retry_on=Hiccup, initial_interval=0.001, jitter=False)


def append(log, entries):
    """Bounded, since a subgraph hands back the whole log, which doubles it."""
    return (log + entries)[-24:]


def append_batches(log, batches):
    return functools.reduce(append, batches, log)


def highest(laps, new):
    return laps | {node: max(lap, laps.get(node, 0)) for node, lap in new.items()}


Log = Annotated[list, append]
DeltaLog = Annotated[list, DeltaChannel(append_batches, snapshot_frequency=4)]
Laps = Annotated[dict, highest]


class Output(TypedDict):
    log: Log
    laps: Laps


class DictState(Output):
    amount: int


class DeltaOutput(TypedDict):
    log: DeltaLog
    laps: Laps


class DeltaState(DeltaOutput):
    amount: int


class ModelState(BaseModel):
    amount: int
    log: Log = []
    laps: Laps = {}


@dataclass
class DataState:
    amount: int
    log: Log = field(default_factory=list)
    laps: Laps = field(default_factory=dict)


SCHEMAS = {
    "typeddict": (DictState, Output),
    "pydantic": (ModelState, Output),
    "dataclass": (DataState, Output),
    "delta": (DeltaState, DeltaOutput),
}


def generated(config: RunnableConfig):
    settings = config["configurable"]
    return build(settings["plan"], settings["journal"])


@functools.lru_cache(maxsize=64)
def build(plan_json, journal_path):
    plan = json.loads(plan_json)
    nodes = nodes_in(plan)
    running = RunningTasks({name for name, node in nodes.items() if "handler" in node})
    graph = Builder(Journal(journal_path), running).graph(plan)
    if any(node.get("fails") == "in outage" for node in nodes.values()):
        return graph.with_config(callbacks=[running])
    return graph


def fields_of(state):
    return {"amount": None, "log": [], "laps": {}} | (
        state if isinstance(state, dict) else vars(state)
    )


def sends(targets, state):
    given = fields_of(state)
    return [
        Send(target, given | {"log": [*given["log"][-1:], f"sent {number}"]})
        for number, target in enumerate(targets)
    ]


@dataclass
class Builder:
    journal: Journal
    running: RunningTasks

    def graph(self, plan):
        state, output = SCHEMAS[plan["state"]]
        builder = StateGraph(state, output_schema=output if "checkpointer" in plan else state)
        for name, node in plan["nodes"].items():
            handler = node.get("handler")
            builder.add_node(
                name,
                self.subgraph(node["graph"]) if "graph" in node else self.function(name, node),
                defer=node.get("defer", False),
                retry_policy=RETRY if node.get("fails") == "once" else None,
                error_handler=None if handler is None else self.function(f"{name}!", handler),
            )
            self.add_edges(builder, name, node)
        for name in plan["start"]:
            builder.add_edge(START, name)
        if "join" in plan:
            builder.add_edge(*plan["join"])
        return builder.compile(
            checkpointer=plan.get("checkpointer"),
            interrupt_before=plan.get("before"),
            interrupt_after=plan.get("after"),
        )

    def subgraph(self, plan):
        graph = self.graph(plan)

        async def call(state):
            return await graph.ainvoke(fields_of(state))

        return call if plan.get("called") else graph

    def add_edges(self, builder, name, node):
        def route(state):
            return node["to"][0 if fields_of(state)["amount"] == LARGE else -1]

        def send(state):
            return sends(node["to"], state)

        def loop(state):
            return node["loop"] if fields_of(state)["laps"].get(name) in (1, 2, 4) else END

        if node.get("via") == "edge":
            for target in node["to"]:
                builder.add_edge(name, target)
        elif node.get("via") in ("route", "send"):
            builder.add_conditional_edges(name, route if node["via"] == "route" else send)
        if "loop" in node:
            builder.add_conditional_edges(name, loop)

    def function(self, name, node):
        def body(state):
            given = fields_of(state)
            seen = f"{given['amount']} after {len(given['log'])}: {given['log'][-1:]}"
            self.journal.note(f"{name} saw {seen}")
            if node.get("fails") == "once" and get_runtime().execution_info.node_attempt == 1:
                raise Hiccup
            if node.get("fails") == "always":
                raise Outage
            asks = node.get("asks", 0)
            count = given["amount"] == LARGE if asks == "if large" else asks
            answers = [interrupt(f"{name} asks {n + 1} on {seen}") for n in range(count)]
            update = {"log": [f"{name}{answers or ''}"]}
            if "sets" in node and (answers or node["sets"] != "answer"):
                update["amount"] = answers[-1] if node["sets"] == "answer" else node["sets"]
            if "loop" in node:
                update["laps"] = {name: given["laps"].get(name, 0) + 1}
            match node.get("via"):
                case "goto":
                    return Command(update=update, goto=node["to"])
                case "goto send":
                    return Command(update=update, goto=sends(node["to"], state))
                case "parent":
                    return Command(update={"log": [name]}, goto=node["to"], graph=Command.PARENT)
            return update

        async def async_body(state):
            result = body(state)
            if node.get("fails") == "in outage" and self.journal.is_broken(name):
                await self.running.until_alone()
                raise Outage
            return result

        return body if node.get("sync") else async_body
