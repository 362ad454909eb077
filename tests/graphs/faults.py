"""Graphs that misbehave on request, and note in a journal per thread each node that starts."""

import asyncio
import ctypes
import json
import operator
import os
import signal
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.config import get_config, get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send, interrupt

from consistency.queue.status import run_ready
from consistency.storage.checkpoints import saver

FOLDER = Path(os.environ["FAULTS_FOLDER"])


def append(name, entry):
    with (FOLDER / f"{name}.journal").open("a") as journal:
        journal.write(json.dumps({"pid": os.getpid(), "at": time.time(), **entry}) + "\n")


def note(node):
    append(get_config()["configurable"]["thread_id"], {"node": node})
    return {"log": [node]}


def is_released():
    return (FOLDER / f"{get_config()['configurable']['thread_id']}.go").exists()


class Request(TypedDict, total=False):
    how: str
    seconds: float
    count: int


class State(Request):
    log: Annotated[list, operator.add]


def chain(*nodes, is_inner=False, **options):
    # As a subgraph it starts with an empty log, so that it adds only its own entries.
    builder = StateGraph(State, input_schema=Request if is_inner else State)
    builder.add_sequence(nodes).add_edge(START, next(iter(builder.nodes)))
    return builder.compile(**options)


async def first(state):
    return note("first")


async def last(state):
    return note("last")


def misbehave(state):
    """Without yielding to the event loop."""
    how, end = state.get("how"), time.monotonic() + state.get("seconds", 0)
    if how == "block":
        time.sleep(state["seconds"])
    while how == "spin" and time.monotonic() < end:
        pass
    while how == "stick" and not is_released():
        time.sleep(0.05)
    if how == "lock":
        ctypes.PyDLL(None).sleep(state["seconds"])  # PyDLL keeps the interpreter lock.
    if how == "exit":
        os._exit(1)
    if how == "fail" and not is_released():
        raise ConnectionError("the token is hunter2")
    if how == "bug":
        raise ValueError("not listed for retry")
    get_stream_writer()({"pid": os.getpid()})


async def middle(state):
    update = note("middle")
    while state.get("how") == "hold" and not is_released():
        await asyncio.sleep(0.05)
    if state.get("how") == "sleep":
        await asyncio.sleep(state["seconds"])
    misbehave(state)
    return update


def sync_middle(state):
    update = note("middle")
    misbehave(state)
    return update


def ask_twice(state):
    note("ask")
    return {"log": [interrupt("one?"), interrupt("two?")]}


def nest(inner):
    return chain(("inner", inner), ("after", lambda state: note("after")))


steps = chain(first, middle, last)
sync_steps = chain(first, ("middle", sync_middle), last)
nested = nest(chain(first, middle, last, is_inner=True))
asks = chain(first, ask_twice, last)
nested_asks = nest(chain(first, ask_twice, last, is_inner=True))
GATES = {"interrupt_after": ["first"], "interrupt_before": ["last"]}
gates = chain(first, middle, last, **GATES)
nested_gates = nest(chain(first, middle, last, is_inner=True, **GATES))


@entrypoint()
async def functional(request, *, previous=None):
    log = [*(previous or {}).get("log", []), *request.get("log", [])]
    for node in (first, middle, last):
        log += (await task(node)(request))["log"]
    return {"log": log}


@entrypoint()
async def functional_asks(request):
    log = request["log"] + (await task(first)(request))["log"]
    log += [interrupt("one?"), interrupt("two?")]
    return {"log": log + (await task(last)(request))["log"]}


async def branch(number):
    await asyncio.sleep(number % 10 / 100)
    return {"log": [number]}


def spread(state):
    is_done = len(state["log"]) >= 5 * state["count"]
    return END if is_done else [Send("branch", n) for n in range(state["count"])]


wide = (
    StateGraph(State)
    .add_node(branch)
    .add_node("gather", lambda state: {})
    .add_edge(START, "gather")
    .add_conditional_edges("gather", spread)
    .add_edge("branch", "gather")
    .compile()
)


class Items(TypedDict):
    item: int
    items: list
    edits: list


async def add_item(state):
    """Read, wait, write: two at once on a thread would lose an item."""
    seen = state.get("items", [])
    await asyncio.sleep(0.005)
    return {"items": [*seen, state["item"]]}


appender = StateGraph(Items).add_node(add_item).add_edge(START, "add_item").compile()


@tool
async def quick() -> str:
    """Returns at once."""
    note("quick")
    return "done"


@tool
async def slow() -> str:
    """Never returns."""
    note("slow")
    await asyncio.Event().wait()


async def strict_model(state):
    """Like a real provider, it refuses a call whose result does not directly follow it."""
    open_calls = set()
    for message in state["messages"]:
        if isinstance(message, ToolMessage):
            open_calls.remove(message.tool_call_id)
        else:
            assert not open_calls, f"Calls without a result: {open_calls}"
            open_calls = {call["id"] for call in getattr(message, "tool_calls", ())}
    names = ["quick", "slow"] if state["messages"][-1].content == "use tools" else []
    calls = [{"name": name, "args": {}, "id": name} for name in names]
    return {"messages": [AIMessage("paired", tool_calls=calls)]}


def each_call(state):
    if tools_condition(state) == END:
        return END
    return [Send("tools", [call]) for call in state["messages"][-1].tool_calls]


agent = (
    StateGraph(MessagesState)
    .add_node("model", strict_model)
    .add_node("tools", ToolNode([quick, slow]))
    .add_edge(START, "model")
    .add_conditional_edges("model", each_call)
    .add_edge("tools", "model")
    .compile()
)

real_commit, commits = saver.commit, Counter()


async def commit_until_parked(change):
    """With a file `KEY.park` holding N, a run on that thread stands still after N writes.

    Many runs can so wait at different points for one and the same kill.
    """
    key, fence = change.fence.thread, change.fence.number
    plan = FOLDER / f"{key}.park"
    if not plan.exists():
        return await real_commit(change)
    commits[fence] += 1
    number, allowed = commits[fence], int(plan.read_text())
    if number <= allowed:
        await real_commit(change)
        append(key, {"node": "write"})
    if number == max(allowed, 1):
        append(key, {"node": "parked"})
    if number >= allowed:
        await asyncio.Event().wait()
    return None


saver.commit = commit_until_parked

if "FAULTS_DIE_BEFORE_PUBLISH" in os.environ:
    run_ready.after_commit(lambda _: os.kill(os.getpid(), signal.SIGKILL))
