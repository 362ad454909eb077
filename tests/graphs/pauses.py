"""A graph for each kind of pause. `done` lists what the graph went on to do."""

import asyncio
import operator
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, field_validator

from consistency import request_approval


class State(TypedDict, total=False):
    given: Any
    done: Annotated[list, operator.add]


class GatedState(State, total=False):
    pending_action: dict | None
    human_approved: bool


def chain(*nodes, state=State, **gates):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes))).compile(**gates)


def side_by_side(**nodes):
    builder = StateGraph(State)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile()


def asks(name):
    return lambda state: {"done": [[name, interrupt({"action": name})]]}


def does(name):
    return name, lambda state: {"done": [name]}


def review(state):
    args = {"amount": Decimal(state.get("given") or "19.90"), "order": 7}
    decision = request_approval("refund", args, description="Refund order 7.")
    amount = repr(decision.args["amount"])
    return {"done": [[decision.approved, amount, decision.by, decision.comment]]}


def ask(state):
    return {"done": [interrupt(state.get("given", "Go on?"))]}


class Seats(BaseModel):
    seats: int

    @field_validator("seats")
    @classmethod
    def in_pairs(cls, seats):
        if seats % 2:
            raise ValueError("Seats come in pairs.")
        return seats


def ask_typed(state):
    return {"done": [repr(interrupt("How many seats?", response_schema=Seats))]}


def ask_twice(state):
    return {"done": [interrupt("First?"), interrupt("Second?")]}


def ask_inbox(state):
    request = {
        "action_request": {"action": "send_email", "args": {"to": "a@example.com"}},
        "config": {
            "allow_accept": True,
            "allow_respond": True,
            "allow_ignore": state.get("given", True),
        },
    }
    return {"done": interrupt([request])}


def propose(state):
    return {"pending_action": {"tool": "wire", "amount": 250}, "human_approved": False}


def wire(state):
    return {"done": [["wire", state["human_approved"]]]}


async def needs_file(state):
    """Fails while the file is missing, and waits while it is empty."""
    while not Path(state["given"]).read_text():
        await asyncio.sleep(0.02)
    return {"done": ["read"]}


def fails_between_questions(state):
    first = interrupt("First?")
    Path(state["given"]).read_text()
    return {"done": [first, interrupt("Second?")]}


refund = chain(review)
plain = chain(ask, does("after"))
typed = chain(ask_typed)
repeated = chain(ask_twice)
inbox = chain(ask_inbox)
two_in_a_row = chain(("first", asks("first")), ("second", asks("second")))
parallel = side_by_side(left=asks("left"), right=asks("right"))
nested = chain(("outer", chain(("inner", plain))))
inner_two = chain(("inner", two_in_a_row))
slow_asker = chain(("first", asks("first")), needs_file, ("second", asks("second")))
fragile_asker = chain(fails_between_questions)
fragile = chain(does("start"), needs_file)

gate_before = chain(does("draft"), does("send"), interrupt_before=["send"])
gate_after = chain(does("draft"), does("send"), interrupt_after=["draft"])
two_gates = chain(does("draft"), does("send"), interrupt_before=["draft", "send"])
action_before = chain(propose, wire, state=GatedState, interrupt_before=["wire"])
action_after = chain(propose, wire, state=GatedState, interrupt_after=["propose"])
inner_before = chain(("inner", gate_before))
inner_after = chain(("inner", gate_after))
inner_action = chain(("inner", action_before), state=GatedState)
sibling_before = side_by_side(inner=gate_before, other=asks("other"))
sibling_after = side_by_side(inner=gate_after, other=asks("other"))


@task
def confirm(name):
    return [name, interrupt({"action": name})]


@entrypoint()
def functional(given):
    return {"done": [confirm("first").result(), confirm("second").result()]}


class Scripted(BaseChatModel):
    """Pays two people when told to pay. Like a real provider, it refuses unanswered calls."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        open_calls = set()
        for message in messages:
            if isinstance(message, ToolMessage):
                open_calls.remove(message.tool_call_id)
            else:
                assert not open_calls, "A tool call has no result."
                open_calls = {call["id"] for call in getattr(message, "tool_calls", [])}
        assert not open_calls, "A tool call has no result."
        calls = [
            {"name": name, "args": {"amount": 5}, "id": f"{name}-{len(messages)}"}
            for name in ("pay", "tip")
            if messages[-1].content == "pay"
        ]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("ok", tool_calls=calls))])


def pay(amount: int):
    """Pay the bill."""
    return f"paid {amount}"


def tip(amount: int):
    """Leave a tip."""
    return f"tipped {amount}"


def agent(mode, review=True):
    reviewer = HumanInTheLoopMiddleware({"pay": review, "tip": review}, interrupt_mode=mode)
    return create_agent(Scripted(), [pay, tip], middleware=[reviewer])


batched = agent("batched")
per_call = agent("per_call")
batched_yes_only = agent("batched", {"allowed_decisions": ["approve"]})
per_call_yes_only = agent("per_call", {"allowed_decisions": ["approve"]})
gated_agent = create_agent(Scripted(), [pay, tip], interrupt_before=["tools"])
