"""What the workloads' graphs share. A turn is named by its `op`, and a node logs "op:node"."""

import asyncio
import operator
import os
import random
import tempfile
from typing import Annotated, TypedDict

import httpx
from langgraph.graph import START, StateGraph

PROVIDERS = ("deduplicating", "forgetful")

http = httpx.AsyncClient(
    timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
)


class State(TypedDict, total=False):
    op: str
    count: int
    paid: str
    log: Annotated[list, operator.add]
    receipts: Annotated[list, operator.add]


def duration(state, name):
    """Long enough for faults to find runs inside their nodes."""
    return random.Random(f"{state['op']}:{name}").uniform(0.02, 0.3)


def step(name):
    async def node(state):
        # The file shows that this process has a step to store, should it be frozen now.
        with tempfile.NamedTemporaryFile(prefix=f"{os.getpid()}.", dir=os.environ["CHAOS_STEPS"]):
            await asyncio.sleep(duration(state, name))
        return {"log": [f"{state['op']}:{name}"]}

    return node


def chain(*nodes, **options):
    """A builder of nodes in a row. Each is a name, which makes a `step`, or a function."""
    pairs = [
        (each, step(each)) if isinstance(each, str) else (each.__name__, each) for each in nodes
    ]
    return StateGraph(State, **options).add_sequence(pairs).add_edge(START, pairs[0][0])


async def charge(provider, state, key):
    """Call it inside an effect and return its result, which the operator can also give."""
    await asyncio.sleep(duration(state, provider) / 3)
    reply = await http.post(
        f"{os.environ[f'CHAOS_{provider.upper()}']}/charges",
        json={"booking_id": state["op"], "amount_cents": 100, "currency": "EUR"},
        headers={"Idempotency-Key": key},
    )
    return {"receipts": [f"{provider}:{reply.raise_for_status().json()['id']}"]}
