"""Research in parallel, write and review in a loop, then prepare, approve and send."""

import operator
from typing import Annotated, Any, Literal, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Overwrite, Send
from pydantic import BaseModel, ConfigDict, Field

from consistency import idempotent_call, llm_node, pure_node

from ..booking import provider
from ..model import chat_model
from . import scripts

ANGLES = ["benefits", "costs", "risks"]
MOST_DRAFTS = 3


class Input(TypedDict):
    topic: str
    recipient: str


class Team(Input, total=False):
    notes: Annotated[list[str], operator.add]
    drafts: Annotated[list[str], operator.add]
    critiques: Annotated[list[str], operator.add]
    verdict: Literal["accept", "revise"]
    #: What the inbox shows at the gate. Approving sets `human_approved`.
    pending_action: dict[str, str] | None
    human_approved: bool
    email_id: str | None


class Assignment(TypedDict):
    topic: str
    angle: str


class Brief(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)

    topic: str = Field(min_length=1, max_length=200)
    recipient: str = Field(pattern=r"^[^@\s]+@[^@\s]+$", max_length=200)


class Review(BaseModel):
    """Whether the email is ready to send, and how to improve it."""

    verdict: Literal["accept", "revise"]
    advice: str


researcher = chat_model(scripts.researcher)
writer = chat_model(scripts.writer)
critic = chat_model(scripts.critic).with_structured_output(Review)


@pure_node
def plan(state: Input) -> dict[str, Any]:
    """Check the brief, and clear what the last turn left."""
    return {
        **Brief.model_validate(state).model_dump(),
        "notes": Overwrite([]),
        "drafts": Overwrite([]),
        "critiques": Overwrite([]),
        "email_id": None,
    }


def assign(state: Team) -> list[Send]:
    return [Send("research", {"topic": state["topic"], "angle": angle}) for angle in ANGLES]


@llm_node
async def research(state: Assignment) -> dict[str, Any]:
    reply = await researcher.ainvoke(f"List the {state['angle']} of: {state['topic']}")
    return {"notes": [str(reply.text)]}


@llm_node
async def write(state: Team) -> dict[str, Any]:
    brief = [f"Topic: {state['topic']}", *state["notes"]]
    if state["drafts"]:
        brief += [f"Last draft: {state['drafts'][-1]}", f"Critique: {state['critiques'][-1]}"]
    reply = await writer.ainvoke([("system", "Write a short email."), ("user", "\n".join(brief))])
    return {"drafts": [str(reply.text)]}


@llm_node
async def criticise(state: Team) -> dict[str, Any]:
    reply = await critic.ainvoke([("system", "Review this email."), ("user", state["drafts"][-1])])
    review = Review.model_validate(reply)
    return {"verdict": review.verdict, "critiques": [review.advice]}


def after_review(state: Team) -> Literal["write", "prepare"]:
    is_done = state["verdict"] == "accept" or len(state["drafts"]) >= MOST_DRAFTS
    return "prepare" if is_done else "write"


@pure_node
def prepare(state: Team) -> dict[str, Any]:
    email = {"to": state["recipient"], "subject": state["topic"], "text": state["drafts"][-1]}
    return {"pending_action": email, "human_approved": False}


# `approval` names the gated node. `human_approved` alone is not enough, since a client can set it.
@idempotent_call(name="send_email", approval="send")
async def send_email(**email: str) -> str:
    return await provider.create("/emails", email)


async def send(state: Team) -> dict[str, Any]:
    email = state["pending_action"]
    email_id = await send_email(**email) if email and state["human_approved"] else None
    return {"email_id": email_id, "pending_action": None, "human_approved": False}


builder = StateGraph(Team, input_schema=Input)
builder.add_node(plan)
builder.add_sequence([research, write, criticise])
builder.add_sequence([prepare, send])
builder.add_edge(START, "plan")
builder.add_conditional_edges("plan", assign, ["research"])
builder.add_conditional_edges("criticise", after_review)
graph = builder.compile(name="writing", interrupt_before=["send"])
