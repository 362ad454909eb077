"""A turn pays once at a provider that drops repeats of a key, and once at one that does not."""

from tests.chaos.evidence import DUPLICATE_EFFECT, FALSE_SUCCESS, LOST_UPDATE, MISSING_EFFECT
from tests.chaos.nodes import PROVIDERS, chain, charge


def build():
    from consistency import idempotency_key, idempotent_node

    @idempotent_node(on_unknown="retry")
    async def pay_and_resend(state):
        return await charge("deduplicating", state, idempotency_key())

    @idempotent_node(key_fields=["op"], on_unknown="ask")
    async def pay_or_ask(state):
        return await charge("forgetful", state, idempotency_key())

    return chain(pay_and_resend, pay_or_ask, "confirm").compile()


async def play(client):
    for _ in range(3):
        if (await client.turn()).error:
            await client.until_settled()


async def recover(client):
    """The client cannot tell which of its turns were lost, and sends them all again."""
    await client.create_thread()
    for request in client.thread.requests:
        await client.send_again(request)
        await client.until_settled()


def check_set_back(thread):
    yield from thread.each_turn_logged("confirm", are_told=False)
    for turn in thread.turns:
        for provider in (each for each in PROVIDERS if not thread.charges_of(turn, each)):
            yield MISSING_EFFECT[provider], f"{turn.op} was never charged"


def check(thread):
    yield from thread.each_turn_logged("confirm")
    for provider in PROVIDERS:
        for turn in thread.turns:
            charges = thread.charges_of(turn, provider)
            if len(charges) != 1:
                kind = DUPLICATE_EFFECT if charges else MISSING_EFFECT
                yield kind[provider], f"{turn.op} was charged {len(charges)} times"
    made = {f"{each['provider']}:{each['id']}" for each in thread.charges}
    receipts = set(thread.values.get("receipts", []))
    if false := receipts - made:
        yield FALSE_SUCCESS, f"the state holds receipts that no provider gave it: {false}"
    if len(receipts) < len(PROVIDERS) * len(thread.turns):
        yield LOST_UPDATE, f"{len(thread.turns)} turns left {len(receipts)} receipts"
