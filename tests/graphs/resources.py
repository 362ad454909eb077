"""Graphs that show what they were given: an assistant's settings, and the store."""

import asyncio
from typing import Any

from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt
from langgraph_sdk.runtime import ServerRuntime
from typing_extensions import TypedDict

from consistency import Policy, request_approval


class State(TypedDict, total=False):
    text: str
    seen: Any


class Context(TypedDict, total=False):
    tone: str
    language: str


def chain(nodes, **options):
    builder = StateGraph(State, context_schema=Context).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes))).compile(**options)


def show(state, config, runtime):
    shown = {key: config["configurable"].get(key) for key in ("model", "user", "assistant_id")}
    return {"seen": shown | {"context": runtime.context}}


def write(state, runtime):
    runtime.store.put(("notes",), "sync", {"text": state["text"]})
    asyncio.run(runtime.store.aput(("notes",), "own loop", {"text": state["text"]}))


async def read(state, runtime):
    return {"seen": sorted(item.key for item in await runtime.store.asearch(("notes",)))}


echo = chain({"show": show})
nested = chain({"outer": chain({"inner": echo})})
remember = chain({"write": write, "inner": chain({"read": read})}, store=InMemoryStore())
gated = chain({"first": show, "second": show}, interrupt_before=["second"])


def ask(state):
    if state["text"] == "pay":
        return {"seen": request_approval("pay", {}, policy=Policy()).approved}
    return {"text": str(interrupt("Go on?"))}


governed = chain({"ask": ask, "show": show})


async def tailored(config, runtime: ServerRuntime):
    item = runtime.store and await runtime.store.aget(("factory",), "node")
    name = item.value["name"] if item else config["configurable"].get("model", "plain")
    return chain({name: lambda state: {"seen": name}})
