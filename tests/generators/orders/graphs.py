"""A graph for each design. Version 1 counts an `amount` in euros, and version 2 counts `cents`."""

import asyncio
from typing import TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.config import get_config
from langgraph.graph import END, START, StateGraph
from langgraph.types import interrupt

from consistency import (
    ConvertField,
    NotPerformed,
    Policy,
    RenameField,
    idempotency_key,
    idempotent_call,
    idempotent_node,
    request_approval,
    versioned,
)
from tests.generators.orders.designs import DESIGNS
from tests.generators.orders.provider import Payment, Provider

TO_CENTS = [RenameField("amount", "cents"), ConvertField("cents", lambda euros: euros * 100)]


class Broken(Exception):
    pass


def provider():
    return Provider(get_config()["configurable"]["thread_id"])


async def send(order, cents):
    payment = Payment(order, cents)
    if not await provider().pay(payment, idempotency_key()):
        raise NotPerformed("Declined.")
    return payment.receipt


async def mishap(when):
    if provider().strikes(f"fail {when}"):
        raise Broken
    if provider().strikes(f"ask {when}"):
        interrupt("Go on?")
    if provider().strikes(f"hold {when}"):
        provider().held.touch()
        await asyncio.Event().wait()


async def conclude(receipts):
    for receipt in receipts:
        provider().note("receipt", receipt)
    provider().note("end")
    await mishap("after")


async def euro_call(order: str, amount: int) -> str:
    """Pay."""
    return await send(order, amount * 100)


async def cent_call(order: str, cents: int) -> str:
    return await send(order, cents)


async def euro_node(state):
    return {"receipt": await send(state["order"], state["amount"] * 100)}


async def cent_node(state):
    return {"receipt": await send(state["order"], state["cents"])}


def effect_of(design, field):
    functions = (euro_node, cent_node) if design.effect == "node" else (euro_call, cent_call)
    declare = idempotent_node if design.effect == "node" else idempotent_call
    return declare(
        key_fields=["order", field] if design.is_keyed else None,
        name="transfer" if design.tie == "loose" else "pay",
        approval="pay" if design.is_governed else None,
    )(functions[field == "cents"])


def shop(design, field, policy):
    fields = {"wish": str, "order": str, field: int, "is_approved": bool, "receipt": str}
    schema = TypedDict("Order", fields | {"note": str}, total=False)
    effect = effect_of(design, field)

    async def quote(state):
        return None

    async def review(state):
        asked = {"order": state["order"], field: state[field]}
        decision = request_approval("pay", asked, policy=policy)
        return {field: decision.args[field], "is_approved": decision.approved}

    async def prepare(state):
        await mishap("before")

    async def calling(state):
        return {"receipt": await effect(state["order"], state[field])}

    async def thank(state):
        await conclude([state["receipt"]] if state["is_approved"] else [])

    async def begin(state):
        return "quote" if state["wish"] == "order" else END

    def graph_of(**nodes):
        builder = StateGraph(schema)
        for name, node in nodes.items():
            builder.add_node(name, node, input_schema=schema)
        for source, target in zip([START, *nodes], nodes, strict=False):
            if target == "quote":
                builder.add_conditional_edges(source, begin, ["quote", END])
            elif target == "pay":
                ways = {True: "pay", False: "thank" if "thank" in nodes else END}
                builder.add_conditional_edges(source, is_approved, ways)
            else:
                builder.add_edge(source, target)
        return builder.compile()

    pay = effect if design.effect == "node" else calling
    pay = graph_of(send=pay) if design.nesting == "payment" else pay
    desk = {"review": review, "prepare": prepare, "pay": pay}
    desk = {"desk": graph_of(**desk)} if design.nesting == "desk" else desk
    return graph_of(quote=quote, **desk, thank=thank)


async def is_approved(state):
    return state["is_approved"]


class Clerk(BaseChatModel):
    """Calls `pay` for each word such as "A1:5" in the customer's message."""

    _llm_type = "clerk"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, *args, **options):
        raise NotImplementedError

    async def _agenerate(self, messages, *args, **options):
        last, calls = messages[-1], []
        if last.type == "human":
            for order, euros in (word.split(":") for word in last.content.split() if ":" in word):
                asked = {"order": order, "amount": int(euros)}
                calls.append({"name": "pay", "args": asked, "id": f"{len(messages)}-{order}"})
        else:
            asked_at = max(n for n, each in enumerate(messages) if each.type == "ai")
            results = (each.text.splitlines()[-1] for each in messages[asked_at + 1 :])
            await conclude([each for each in results if each.startswith("paid")])
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


def agent(design):
    pay = tool("pay")(effect_of(design, "amount"))
    return create_agent(Clerk(), [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})])


def factory(design):
    policy = Policy(approvals=2) if design.tie == "pair" else None
    old = shop(design, "amount", policy)
    new = versioned(shop(design, "cents", policy), {1: TO_CENTS})

    async def deployed(config: RunnableConfig):
        thread = config["configurable"].get("thread_id", "none")
        return new if Provider(thread).version_2.exists() else old

    return deployed


globals().update({each.name: (agent if each.is_agent else factory)(each) for each in DESIGNS})
