"""Parallel branches that join: an async node, a sync node and a subgraph."""

import time
from typing import TypedDict

from tests.chaos.nodes import chain, duration, step


class Op(TypedDict):
    op: str


def build():
    def blocking(state):
        time.sleep(duration(state, "blocking"))
        return {"log": [f"{state['op']}:blocking"]}

    inner = chain("inner1", "inner2", input_schema=Op).compile()
    branches = {"awaiting": step("awaiting"), "blocking": blocking, "inner": inner}
    builder = chain("split").add_node("join", step("join"))
    for name, node in branches.items():
        builder.add_node(name, node).add_edge("split", name)
    return builder.add_edge(list(branches), "join").compile()


async def play(client):
    for _ in range(2):
        await client.turn()


def check(thread):
    yield from thread.each_turn_logged("split", "awaiting", "blocking", "inner1", "inner2", "join")
