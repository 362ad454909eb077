"""Ingest, summarise, deliver. `langgraph.json` restarts a run that cannot connect."""

from typing import Any, Literal, TypedDict

import httpx
from langgraph.graph import START, StateGraph
from pydantic import BaseModel, ConfigDict, Field

from consistency import (
    AddField,
    ConvertField,
    idempotent_node,
    llm_node,
    pure_node,
    versioned,
)

from ..booking import provider
from .summary import summary_of

Channel = Literal["email", "chat"]


class Document(TypedDict, total=False):
    title: str
    text: str
    #: An email address, or the name of a chat room.
    recipient: str
    output_channel: Channel
    summary: str | None
    delivery_id: str
    status: Literal["ingested", "summarised", "delivered"]


class Submission(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)

    title: str = Field(min_length=1, max_length=200)
    text: str = Field(min_length=1, max_length=100_000)
    recipient: str = Field(min_length=1, max_length=200)
    output_channel: Channel = "email"


@pure_node
def ingest(state: Document) -> dict[str, Any]:
    submission = Submission.model_validate(state).model_dump()
    return {**submission, "summary": None, "delivery_id": "", "status": "ingested"}


@llm_node
async def summarise(state: Document) -> Document:
    return {"summary": await summary_of(state["text"]), "status": "summarised"}


# A refused connection sent nothing, so a restart may try again. A lost reply waits for an
# operator, because mail servers and chat webhooks do not drop repeats.
@idempotent_node(
    name="deliver", key_fields=["title", "text", "recipient"], harmless=[httpx.ConnectError]
)
async def deliver(state: Document) -> Document:
    path = "/emails" if state["output_channel"] == "email" else "/chat"
    message = {"to": state["recipient"], "subject": state["title"], "text": state["summary"]}
    return {"delivery_id": await provider.create(path, message), "status": "delivered"}


def add_status(state: dict[str, Any]) -> dict[str, Any]:
    if state.get("delivery_id"):
        return {**state, "status": "delivered"}
    return {**state, "status": "summarised" if state.get("summary") else "ingested"}


builder = StateGraph(Document).add_sequence([ingest, summarise, deliver])
graph = versioned(
    builder.add_edge(START, "ingest").compile(name="documents"),
    migrations={
        1: [
            ConvertField("summary", lambda summary: summary or None),
            AddField("output_channel", "email"),
            add_status,
        ]
    },
)
