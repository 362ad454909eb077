"""Graphs that pay. `done` lists what each went on to do. Tests add rules for the `ruled_` ones."""

import asyncio
import random
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.config import get_config
from langgraph.types import interrupt

import consistency
from consistency import (
    ConvertField,
    Policy,
    idempotent_call,
    idempotent_node,
    request_approval,
    versioned,
)
from tests.graphs import pauses
from tests.graphs.pauses import GatedState, Scripted, asks, chain, does, side_by_side


class Payment(GatedState, total=False):
    amount: Any
    policy: dict
    # A file. The price is read from it, or a node waits until it has something in it.
    path: str


def setting(name):
    return get_config()["configurable"].get(name)


def review(state):
    amount = int(Path(state["path"]).read_text()) if "path" in state else state["amount"]
    policy = Policy(**state.get("policy", {}))
    decision = request_approval("pay", {"amount": amount}, policy=policy)
    return {"done": [[decision.approved, decision.args["amount"], decision.by]]}


def review_then_ask(state):
    return {"done": [*review(state)["done"], interrupt("Anything else?")]}


def review_only(state):
    request_approval("pay", {"amount": 5}, policy=Policy())
    return {"done": [["paid", setting("account")]]}


def review_with_no_policy(state):
    decision = request_approval("pay", {"amount": state["amount"]})
    return {"done": [[decision.approved, decision.args["amount"]]]}


def hidden_review(state):
    """No reading of the code's names finds this policy."""
    policy = vars(consistency)["policy".title()]()
    return {"done": [request_approval("pay", {}, policy=policy).approved]}


def ask_price(state):
    price = int(Path(state["path"]).read_text())
    return {"done": [[interrupt({"action": "pay", "amount": price}), price]]}


def ask_inbox(state):
    action = {"action": "send_email", "args": {"to": "a@example.com"}}
    config = {"allow_accept": True, "allow_edit": True}
    return {"done": interrupt([{"action_request": action, "config": config}])}


async def hold(state):
    while not Path(state["path"]).read_text():
        await asyncio.sleep(0.02)


async def pay_when_let(state):
    await hold(state)
    return {"done": [["paid", setting("account")]]}


@idempotent_node(key_fields=["amount"], approval="pay")
def pay(state):
    return {"done": [["paid", state["amount"]]]}


@idempotent_call(approval="pay")
def transfer(amount):
    return ["paid", amount]


def pay_twice(state):
    return {"done": [transfer(state["amount"]), transfer(state["amount"])]}


def propose(state):
    return {"pending_action": {"amount": state["amount"]}, "human_approved": False}


def wire(state):
    return {"done": [["wire", state["pending_action"]["amount"], state["human_approved"]]]}


def payment(*nodes, **gates):
    return chain(*nodes, state=Payment, **gates)


governed = payment(review, does("after"))
two_questions = payment(review_then_ask)
beside = side_by_side(review=review_only, other=asks("other"))
slow_to_ask = payment(hold, review_only)
slow_to_pay = payment(("review", lambda state: review({"amount": 5})), pay_when_let)
hidden = payment(hidden_review)
free = payment(does("after"))
price = payment(ask_price)
# These pay whatever the answer, so only the effect's own check stands in the way.
careless = payment(review_with_no_policy, pay)
greedy = payment(review_with_no_policy, pay_twice)

ruled_request = payment(review_with_no_policy)
ruled_price = payment(ask_price)
ruled_gate = payment(propose, wire, interrupt_before=["wire"])
ruled_batched = pauses.batched
ruled_per_call = pauses.per_call
ruled_inbox = payment(ask_inbox)
ruled_sibling = pauses.sibling_before


def redeployed(config):
    """The file that the setting `code` names says which code is deployed."""
    path = config["configurable"].get("code")
    code = Path(path).read_text() if path else "first"
    if code == "first":
        return governed
    convert = (lambda amount: amount * 100) if code == "cents" else (lambda amount: amount / 0)
    return versioned(payment(review, does("after")), {1: ConvertField("amount", convert)})


two_branches = chain(("inner", pauses.parallel))


def act(state):
    with Path(state["path"]).open("a") as file:
        file.write("acted\n")


child_acts = payment(("child", payment(act, ("ask", asks("ask")))))


class Insistent(Scripted):
    """Proposes its payment again after the first result."""

    def _generate(self, messages, *args, **options):
        call = {"name": "pay", "args": {"amount": 5}, "id": f"pay-{len(messages)}"}
        message = AIMessage("ok", tool_calls=[call] if len(messages) < 4 else [])
        return ChatResult(generations=[ChatGeneration(message=message)])


reviewer = pauses.HumanInTheLoopMiddleware({"pay": True})
insistent = create_agent(Insistent(), [pauses.pay], middleware=[reviewer])


class Triple(Scripted):
    def _generate(self, messages, *args, **options):
        calls = [{"name": "send", "args": {"to": to}, "id": to} for to in "abc"]
        message = AIMessage("ok", tool_calls=calls if len(messages) == 1 else [])
        return ChatResult(generations=[ChatGeneration(message=message)])


async def send(to: str):
    """Send money."""
    await asyncio.sleep(random.uniform(0, 0.03))
    decision = request_approval(f"send_{to}", {"to": to}, policy=Policy())
    return f"sent to {decision.args['to']}" if decision else "not sent"


three_tools = create_agent(Triple(), [send])
