"""Graphs in which an operator's approval leads to an effect. See `effects.py` for the provider."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.types import interrupt

from consistency import NotPerformed, idempotent_call, idempotent_node, request_approval
from tests.graphs.effects import TOOLS, Payer, chain, send, setting, waits


def reviews(state):
    if state["order"] != "hello?" and state["order"] != setting("skips_review"):
        request_approval("refund", {"order": state["order"], "amount": 500})


@idempotent_call(approval="refund")
def issue_refund(order, amount):
    return send("refund")


def refunds(state):
    if state["order"] not in ("hello?", setting("skips_refund")):
        return {"log": [issue_refund(state["order"], 500)]}
    return None


def apologises(state):
    try:
        return refunds(state)
    except NotPerformed:
        return {"log": ["sorry"]}


@idempotent_node
def transfers(state):
    return {"log": [send("transfer")]} if state["order"] != "hello?" else None


def asks(state):
    request = {"action": "refund", "args": {"order": state["order"], "amount": 500}}
    interrupt({"action_request": request, "config": {"allow_accept": True}})


def confirms(state):
    if state["order"] == "A1":
        interrupt("Go on?")


@idempotent_call(name="refund")
def named_refund(order, amount):
    return send("refund")


def refunds_by_name(state):
    return {"log": [named_refund(state["order"], 500)]}


@idempotent_node
def transfers_order(state):
    return {"log": [send(state["order"])]}


def may_fail(state):
    if setting("fails") == state["order"]:
        raise ConnectionError


refund = chain(reviews, refunds)
apologising_refund = chain(reviews, apologises)
slow_refund = chain(reviews, waits, refunds)
# Nothing in the code ties this approval to its effect.
loose_refund = chain(reviews, may_fail, transfers)
# These have no policy, so they can be edited.
open_refund = chain(asks, may_fail, refunds_by_name)
open_loose_refund = chain(asks, may_fail, transfers_order)
confirmed_refund = chain(asks, confirms, transfers_order)
failing_afterwards = chain(reviews, refunds, may_fail)
no_effects = chain(reviews, may_fail)


class Asker(Payer):
    """Calls the tools that the user names, once."""

    def _generate(self, messages, *args, **options):
        result = super()._generate(messages, *args, **options)
        if messages[-1].type != "human" or messages[-1].content == "hello?":
            result.generations[0].message.tool_calls = []
        return result


refund_agent = create_agent(Asker(), TOOLS, middleware=[HumanInTheLoopMiddleware({"plain": True})])
