"""Graphs with effects. Their provider ignores keys, and notes each call in the run's `journal`.

The run's `script` says how the provider treats its first, second and later calls.
"""

import asyncio
import fcntl
import itertools
import json
import operator
import os
import time
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import httpx
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, tool
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from consistency import (
    NotPerformed,
    idempotency_key,
    idempotent_call,
    idempotent_node,
    idempotent_tools,
    llm_node,
)
from consistency.effects.ledger import current_task


def setting(name, default=None):
    return get_config()["configurable"].get(name, default)


def wait_for_file(suffix):
    while not Path(setting("journal") + suffix).exists():
        time.sleep(0.02)


def accept(what, key):
    with Path(setting("journal")).open("a+") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        journal.seek(0)
        number = len(journal.readlines()) + 1
        journal.write(json.dumps({"what": what, "key": key, "pid": os.getpid()}) + "\n")
    return number, dict(enumerate(setting("script", []), 1)).get(number, "")


def is_told_to_stop():
    return current_task()[0]._halted_at


def send(what):
    number, how = accept(what, idempotency_key())
    if "hold" in how:
        wait_for_file(".go")
    if how == "until stopped":
        while not is_told_to_stop():
            time.sleep(0.02)
        time.sleep(1.2)  # Longer than a run waits for a node that has no effect in flight.
    if "lose" in how:
        raise ConnectionError("No reply <b>\0\ud83d")
    if how == "decline":
        raise NotPerformed("Declined.")
    if how == "error":
        raise RuntimeError("500 Internal Server Error")
    if how == "gateway":
        httpx.Response(504, request=httpx.Request("POST", "/")).raise_for_status()
    if how == "wrapped timeout":
        raise RuntimeError("No reply") from TimeoutError()
    if how == "refuse":
        raise PermissionError
    if how == "ask":
        interrupt("Sure?")
    return object() if how == "unstorable" else f"{what}-{number}"


async def send_async(what):
    return await asyncio.to_thread(send, what)


class State(TypedDict, total=False):
    order: str
    note: str
    token: Annotated[str, UntrackedValue]
    log: Annotated[list, operator.add]


def chain(*nodes, **options):
    builder = StateGraph(State)
    for node in nodes:
        builder.add_node(*(node if isinstance(node, tuple) else [node]), **options)
    names = [name for name in builder.nodes if not name.startswith("__")]
    for source, target in itertools.pairwise([START, *names]):
        builder.add_edge(source, target)
    return builder.compile()


def charge(state):
    return {"log": [send("charge")]}


async def book(state):
    return {"log": [await send_async("book")]}


def ask(state):
    interrupt("Go on?")


def waits(state):
    Path(setting("journal") + ".waiting").touch()
    wait_for_file(".go")


@idempotent_call
def pay(amount: int = 5):
    return send("pay")


@idempotent_call(key_fields=["order"])
def ship(order, speed="slow"):
    return send("ship")


def look_up(state):
    found = send("look up")
    return None if setting("is_vague") else {"log": [found]}


def pays(state):
    return {"log": [pay()]}


def swallows(state):
    for _ in range(2):
        try:
            return pays(state)
        except Exception:
            continue
    return {"log": ["gave up"]}


def pays_then_asks(state):
    return {"log": [pay(), interrupt("Go on?")]}


def pays_ships_and_fails(state):
    log = [pay(), ship(state["order"])]
    Path(setting("journal") + ".go").read_text()
    return {"log": log}


def pays_ships_and_asks(state):
    return {"log": [pay(), ship(state["order"]), interrupt("Go on?")]}


@idempotent_call(key_fields=["order"], ttl=0.001)
def remind(order):
    return send("remind")


def reminds_then_asks(state):
    return {"log": [remind(state["order"]), interrupt("Go on?")]}


@idempotent_node
def routes(state) -> Command[Literal["ask", "charge"]]:
    return Command(update={"log": [send("route")]}, goto="ask")


class Receipt(BaseModel):
    total: Decimal
    day: date


RECEIPT = Receipt(total=Decimal("19.90"), day=date(2030, 1, 2))
TYPED = [
    RECEIPT,
    Decimal("0.10"),
    AIMessage("Paid.", id="m", tool_calls=[{"name": "pay", "args": {}, "id": "c"}]),
    Command(update={"log": [(1, 2)]}, goto=[Send("ask", {"order": "\0"})]),
    float("nan"),
]


@idempotent_call
def typed_values():
    send("typed")
    return TYPED


@idempotent_call
def receipt() -> Receipt:
    send("receipt")
    return RECEIPT


def replays_types(state):
    values = typed_values()
    interrupt("Go on?")
    return {"log": [values is not TYPED, repr(values) == repr(TYPED)]}


@llm_node
def think(state):
    return {"log": [f"thought-{accept('think', None)[0]}"]}


@idempotent_node
def wraps(state):
    return {"log": [pay(), send("outer")]}


def fanning_out(node):
    builder = StateGraph(State).add_node("each", node)
    return builder.add_conditional_edges(START, lambda state: [Send("each", state)] * 4).compile()


once = chain(idempotent_node(charge))
booked_and_charged = chain(idempotent_node(book), idempotent_node(charge))
harmless = chain(idempotent_node(harmless=[PermissionError])(charge))
resent = chain(idempotent_node(on_unknown="retry")(charge))
forgotten = chain(idempotent_node(on_unknown="retry", provider_memory=0.001)(charge))
looked_up = chain(idempotent_node(on_unknown=look_up)(charge))
everywhere = chain(idempotent_node(["order"], scope="global")(book))
misspelt = chain(idempotent_node(["ordre"])(charge))
racing = fanning_out(idempotent_node(["order"])(charge))
racing_async = fanning_out(idempotent_node(["order"])(book))
swallowing = chain(swallows)
retrying = chain(pays, retry_policy=RetryPolicy(initial_interval=0.01, retry_on=lambda _: True))
handling = chain(pays, error_handler=lambda state, error=None: {"log": [pay(6), "handled"]})
paused = chain(pays_then_asks)
paused_inside = chain(("inner", paused))
expiring = chain(reminds_then_asks)
routing = (
    StateGraph(State)
    .add_node(routes)
    .add_node(ask)
    .add_node(idempotent_node(charge))
    .add_edge(START, "routes")
    .compile()
)
typed = chain(replays_types)
settled_type = chain(("checks", lambda _: {"log": [receipt() == RECEIPT]}))
thinking = chain(think, idempotent_node(charge))
nested = chain(wraps)
inside = chain(("inner", once))
failing = chain(idempotent_node(charge), pays_ships_and_fails)
waiting = chain(idempotent_node(charge), ("ships", lambda s: {"log": [ship(s["order"])]}), waits)
asks_then_waits = chain(ask, idempotent_node(charge), waits)
forkable = chain(idempotent_node(charge), pays_ships_and_asks)


class Payer(BaseChatModel):
    """Calls the tools that the user names, and again for as long as one of them fails."""

    @property
    def _llm_type(self):
        return "payer"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        wish = next(each for each in reversed(messages) if isinstance(each, HumanMessage))
        is_due = messages[-1] is wish or messages[-1].status == "error"
        calls = [
            {"name": name, "args": {"amount": 5}, "id": f"{len(messages)}-{number}"}
            for number, name in enumerate(wish.content.split() if is_due else [])
        ]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


def plain(amount: int):
    """Pay."""
    return send(f"plain {amount}")


@tool
async def awaited(amount: int):
    """Pay."""
    return await send_async(f"awaited {amount}")


@tool
@idempotent_call
def decorated(amount: int):
    """Pay."""
    return send(f"decorated {amount}")


@idempotent_call
@tool
def injected(
    amount: int, state: Annotated[dict, InjectedState], runtime: ToolRuntime, config: RunnableConfig
):
    """Pay."""
    assert state["messages"] and runtime.tool_call_id and config["configurable"]
    return send(f"injected {amount}")


@idempotent_call(key_fields=["amount"])
@tool
def commanding(amount: int, call_id: Annotated[str, InjectedToolCallId]):
    """Pay."""
    message = ToolMessage(send(f"commanding {amount}"), tool_call_id=call_id)
    return Command(update={"messages": [message]})


@tool
async def endless(amount: int):
    """No effect, and no end."""
    await asyncio.Event().wait()


@tool
def delegating(amount: int):
    """The ledger has its effect under another name, and in cents."""
    return pay(amount * 100)


class Subclassed(BaseTool):
    name: str = "subclassed"
    description: str = "Pay."

    def _run(self, amount: int, run_manager=None):
        return send(f"{self.name} {amount}")


class AsyncSubclassed(Subclassed):
    name: str = "async_subclassed"

    async def _arun(self, amount: int, run_manager=None):
        return await send_async(f"{self.name} {amount}")


TOOLS = idempotent_tools(
    [plain, awaited, decorated, injected, commanding, Subclassed(), AsyncSubclassed()]
)
agent = create_agent(Payer(), TOOLS)
retrying_agent = create_agent(Payer(), TOOLS, middleware=[ToolRetryMiddleware(initial_delay=0)])
reviewed_agent = create_agent(
    Payer(), TOOLS, middleware=[HumanInTheLoopMiddleware({"plain": True})]
)
tool_node = (
    StateGraph(MessagesState)
    .add_node("model", lambda state: {"messages": [Payer().invoke(state["messages"])]})
    .add_node("tools", ToolNode([*TOOLS, endless, delegating], handle_tool_errors=True))
    .add_edge(START, "model")
    .add_conditional_edges("model", tools_condition)
    .add_edge("tools", "model")
    .compile()
)
