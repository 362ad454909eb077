"""Several clients read a count through the API, add one, and write it back with If-Match."""

import asyncio

from tests.chaos.nodes import chain


def build():
    return chain("save").compile()


async def play(client):
    async def add_one():
        while True:
            reply = await client.call("GET", "/state")
            count = reply.body["values"].get("count", 0) + 1
            if not (await client.turn({"count": count}, if_match=reply.headers["ETag"])).refusal:
                return
            await asyncio.sleep(client.random.uniform(0.2, 1))

    await asyncio.gather(*(add_one() for _ in range(3)))


def check(thread):
    yield from thread.each_turn_logged("save")
    yield from thread.counted_each_turn()
