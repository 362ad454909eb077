"""Graphs for the tests of streams."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, Any

from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.channels import UntrackedValue
from langgraph.config import get_stream_writer
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.types import interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict


class Number(TypedDict, total=False):
    n: int
    scratch: Annotated[Any, UntrackedValue]


def line(state, **nodes):
    return StateGraph(state).add_sequence(nodes.items()).add_edge(START, next(iter(nodes)))


def double(state):
    if state["n"] < 0:
        raise ValueError("negative")
    return {"n": state["n"] * 2, "scratch": "never stored"}


def ask(state):
    return {"n": state["n"] + interrupt("How many more?")}


async def peek(state):
    """Streams a graph of its own, whose debug chunks hold the run's whole config."""
    async for _ in doubler.astream({"n": 1}, stream_mode="debug"):
        pass


doubler = line(Number, double=double).compile()
nested = line(Number, inner=doubler, peek=peek).compile()
asker = line(Number, double=double, inner=line(Number, ask=ask).compile()).compile()


class Bill(BaseModel):
    total: int


spoiler = line(Bill, guess=lambda _: {"total": "x"}, pay=lambda _: {}).compile()


class Count(TypedDict, total=False):
    count: int
    padding: int
    # It waits half way until this file exists.
    gate: str


async def count(state):
    write = get_stream_writer()
    for number in range(state["count"]):
        while number == state["count"] // 2 and not Path(state.get("gate", "/")).exists():
            await asyncio.sleep(0.05)
        write({"number": number, "padding": "x" * state.get("padding", 0)})
        if number % 100 == 0:
            await asyncio.sleep(0.01)


counter = line(Count, count=count).compile()


@tool
async def twice(n: int, runtime: ToolRuntime) -> int:
    """Double a number."""
    runtime.emit_output_delta("working")
    return (await doubler.ainvoke({"n": n}))["n"]


model = ChatOpenAI(model="mock", base_url=os.environ["MOCK_MODEL_URL"], api_key="model-key")
agent = create_agent(model, [twice])
