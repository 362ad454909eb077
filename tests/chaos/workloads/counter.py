"""Several clients queue runs on one thread. Each reads a count, waits, adds one and appends."""

import asyncio

from tests.chaos.evidence import LOST_UPDATE
from tests.chaos.nodes import chain, duration


def build():
    async def add(state):
        await asyncio.sleep(duration(state, "add"))
        return {"count": state.get("count", 0) + 1, "log": [f"{state['op']}:add"]}

    return chain(add, "append").compile()


async def play(client):
    async def take_turns():
        for _ in range(2):
            await client.turn()

    await asyncio.gather(*(take_turns() for _ in range(3)))


def check(thread):
    yield from thread.each_turn_logged("add", "append")
    yield from thread.counted_each_turn()
    turns = [entry.partition(":")[0] for entry in thread.log]
    if turns[::2] != turns[1::2]:
        yield LOST_UPDATE, f"the steps of different turns are out of order: {thread.log}"
