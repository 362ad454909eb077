"""An operator approves a refund, which may be declined. The customer then writes again."""

import asyncio

from tests.chaos.evidence import DUPLICATE_EFFECT, Violation
from tests.chaos.nodes import chain, charge

VANISHED = Violation("approved actions neither done nor listed as unfinished")
FALSE_ALARM = Violation("actions that are done and listed as unfinished")

PROVIDER = "forgetful"
NEEDS_UPGRADE = True
HELLO, PAYS, DECLINES = range(3)


def build():
    from langgraph.graph import END
    from langgraph.types import Command

    from consistency import NotPerformed, idempotency_key, idempotent_node, request_approval

    def review(state):
        is_due = state["count"] != HELLO and request_approval("refund", {"op": state["op"]})
        return Command(goto="refund" if is_due else END)

    @idempotent_node(key_fields=["op"], approval="refund")
    async def refund(state):
        if state["count"] == DECLINES:
            raise NotPerformed("Too many requests.")
        return await charge(PROVIDER, state, idempotency_key())

    return chain(review).add_node(refund).compile()


async def play(client):
    desk, approved = client.api.desk, []
    for kind in client.random.choices([PAYS, DECLINES], k=2):
        turn = await client.turn({"count": kind}, votes=["ann approve"])
        action = await desk.waiting_action(client.thread.id)
        await desk.vote(action, "ann", "approve")
        approved.append((turn, action))
        # 409: the refund's outcome is unknown, and has yet to be settled.
        while (await client.turn({"count": HELLO}, allow=[409])).refusal:
            await asyncio.sleep(0.5)
    for turn, action in approved:
        turn.notes["is_listed"] = await desk.is_unfinished(action)


def check(thread):
    for turn in (each for each in thread.turns if "is_listed" in each.notes):
        charges, is_listed = len(thread.charges_of(turn, PROVIDER)), turn.notes["is_listed"]
        if charges > 1:
            yield DUPLICATE_EFFECT[PROVIDER], f"{turn.op} was refunded {charges} times"
        if bool(charges) == is_listed:
            yield FALSE_ALARM if charges else VANISHED, turn.op
