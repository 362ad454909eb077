"""A paid turn is gone back over, by an edit, a `goto` or a fork, and comes to its payment again."""

import asyncio

from tests.chaos.evidence import DUPLICATE_EFFECT, FALSE_SUCCESS, MISSING_EFFECT
from tests.chaos.nodes import chain, charge, duration

PROVIDER = "forgetful"
NEEDS_UPGRADE = True


def build():
    from consistency import idempotency_key, idempotent_call

    @idempotent_call
    async def pay(op):
        return await charge(PROVIDER, {"op": op}, idempotency_key())

    # Neither adds to a list, where a second round would show as a doubled update.
    async def quote(state):
        await asyncio.sleep(duration(state, "quote"))

    async def checkout(state):
        return {"paid": (await pay(state["op"]))["receipts"][0]}

    return chain(quote, checkout).compile()


async def by_edit(client):
    # 409: an earlier try, whose reply was lost, is still being applied.
    edit = {"values": {"paid": ""}, "as_node": "quote"}
    while (await client.call("POST", "/state", edit, allow=[409])).status == 409:
        await asyncio.sleep(0.2)
    return {}


async def by_goto(client):
    return {"command": {"goto": "quote"}}


async def by_fork(client):
    history = (await client.call("POST", "/history", {"limit": 20})).body
    return {"checkpoint_id": next(s["checkpoint_id"] for s in history if s["next"] == ["quote"])}


async def play(client):
    async def finish(run):
        if (await run).error:
            await client.until_settled()

    for _ in range(2):
        await finish(client.turn())
        turn = client.thread.turns[-1]
        body = await client.random.choice([by_edit, by_goto, by_fork])(client)
        turn.notes["repeats"] = not client.random.randrange(3)
        await finish(client.run(body | {"repeat_effects": turn.notes["repeats"]}))
        turn.notes["paid"] = (await client.call("GET", "/state")).body["values"]["paid"]


def check(thread):
    for turn in thread.turns:
        charges, due = thread.charges_of(turn, PROVIDER), 1 + turn.notes["repeats"]
        if len(charges) != due:
            kind = DUPLICATE_EFFECT if len(charges) > due else MISSING_EFFECT
            yield kind[PROVIDER], f"{turn.op} was charged {len(charges)} times, and not {due}"
        if turn.notes["paid"] not in (f"{PROVIDER}:{each['id']}" for each in charges):
            yield FALSE_SUCCESS, f"{turn.op} ended with the receipt {turn.notes['paid']!r}"
