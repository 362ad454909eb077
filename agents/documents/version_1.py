"""The pipeline as first deployed, when it could only send email. It makes threads to migrate."""

from typing import TypedDict

from langgraph.graph import START, StateGraph

from consistency import idempotent_node, llm_node, pure_node

from ..booking import provider
from .summary import summary_of


class Document(TypedDict):
    title: str
    text: str
    recipient: str
    summary: str
    delivery_id: str


@pure_node
def ingest(state: Document) -> dict[str, str]:
    return {"text": state["text"].strip(), "summary": "", "delivery_id": ""}


@llm_node
async def summarise(state: Document) -> dict[str, str]:
    return {"summary": await summary_of(state["text"])}


@idempotent_node(name="deliver", key_fields=["title", "text", "recipient"])
async def deliver(state: Document) -> dict[str, str]:
    email = {"to": state["recipient"], "subject": state["title"], "text": state["summary"]}
    return {"delivery_id": await provider.create("/emails", email)}


builder = StateGraph(Document).add_sequence([ingest, summarise, deliver])
graph = builder.add_edge(START, "ingest").compile(name="documents")
