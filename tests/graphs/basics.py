"""One graph of each style that must run unchanged."""

import asyncio
import dataclasses
import enum
import operator
import random
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt
from pydantic import BaseModel


def chain(schema, *nodes, **options):
    builder = StateGraph(schema, **options).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes)))


class Counter(TypedDict):
    n: int


def one(state):
    return {"n": state["n"] + 1}


async def two(state):
    get_stream_writer()({"saw": state["n"]})
    return {"n": state["n"] * 2}


arithmetic = chain(Counter, one, two).compile(checkpointer=InMemorySaver())
builder = chain(Counter, one)


def factory(config):
    name = config["configurable"].get("node", "one")
    return chain(Counter, (name, one)).compile()


inner = chain(Counter, one, two).compile()
sync_inner = chain(Counter, one).compile()


def calls_subgraph(state):
    return sync_inner.invoke(state)


async def blocks_on_subgraph(state):
    return sync_inner.invoke(state)


nested = chain(Counter, ("inner", inner), calls_subgraph, blocks_on_subgraph).compile()


@task
def double(n):
    return n * 2


@entrypoint()
def functional(n, *, previous=None):
    total = sum(future.result() for future in [double(n), double(n + 1)])
    return entrypoint.final(value=total + (previous or 0), save=total)


@task
async def fetch(n):
    return [n, random.random()]


@entrypoint()
async def functional_question(n):
    fetched = await fetch(n)
    return {"before": fetched, "answer": interrupt(fetched)}


class Log(TypedDict):
    item: Any
    items: list


async def append(state):
    """Read, wait, write: two at once on a thread would lose an item."""
    seen = state.get("items", [])
    await asyncio.sleep(0.01)
    return {"items": [*seen, state["item"]]}


appender = chain(Log, append).compile()


class Held(TypedDict):
    release: str
    done: Annotated[list, operator.add]


async def hold(state):
    while not Path(state["release"]).exists():
        await asyncio.sleep(0.01)
    return {"done": [state["release"]]}


held = chain(Held, hold).compile()


class Tier(enum.Enum):
    GOLD = "gold"


@dataclasses.dataclass
class Price:
    amount: Decimal
    tier: Tier


class Guest(BaseModel):
    name: str
    prices: list[Price]


RICH = {
    "guest": Guest(name="a\0b", prices=[Price(Decimal("10.50"), Tier.GOLD)]),
    "pair": (1, 2),
    "when": datetime(2027, 1, 2, tzinfo=UTC),
    "huge": 10**30,
    "best": float("inf"),
}
BAD = {"object": object(), "surrogate": "half \ud83d"}


class Values(TypedDict, total=False):
    echo: Any
    make: str
    value: Any
    is_exact: bool
    total: Annotated[Any, lambda old, new: object() if new == "spoil" else new]
    connection: Annotated[Any, UntrackedValue]


def produce(state):
    kind = state.get("make")
    if kind == "raise":
        raise ValueError("nul \0 and half \ud83d")
    if kind == "exit":
        raise SystemExit(3)
    if kind == "reducer":
        return {"total": "spoil"}
    if kind == "question":
        interrupt(object())
    if kind == "check":
        return {"is_exact": repr(state["value"]) == repr(RICH)}
    if kind == "untracked":
        return {"connection": object(), "value": 1}
    return {"value": RICH if kind == "rich" else BAD.get(kind, state.get("echo"))}


values = chain(Values, produce).compile()


def spread(state):
    return [Send("worker", {"make": "object"})]


fan_out = (
    StateGraph(Values).add_node("worker", produce).add_conditional_edges(START, spread).compile()
)


class Shown(TypedDict):
    total: int


class Private(Shown):
    n: int


def hide(state):
    return {"total": state["n"] + 1}


with_output = chain(Private, hide, output_schema=Shown).compile()


async def reply(state):
    text = state["messages"][-1].content[::-1]
    model = GenericFakeChatModel(messages=iter([AIMessage(text)]))
    return {"messages": [await model.ainvoke(state["messages"])]}


chat = chain(MessagesState, reply).compile()


class Settings(TypedDict):
    seen: Any


def read_settings(state, config, runtime):
    return {"seen": [config["configurable"]["token"][:2], runtime.context["region"]]}


settings = chain(Settings, read_settings).compile()
