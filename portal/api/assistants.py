"""Routes for assistants and their versions."""

import uuid
from datetime import datetime
from typing import Annotated, Any, Literal

from django.http import HttpResponse
from ninja import Router
from pydantic import Field
from typing_extensions import TypedDict

from consistency.records.principal import Principal
from portal import searching
from portal.api.handler import ApiRequest
from portal.api.headers import request_key
from portal.api.listing import Page, SortedPage, new_id, page_response
from portal.api.responses import respond
from portal.assistants import changes, rows
from portal.protocol.bodies import Body, Items, Name, RunConfig

router = Router(tags=["Assistants"])

SortField = Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"]
OtherField = Literal["description", "config", "context", "metadata", "version"]


class AssistantChange(Body):
    graph_id: Name = ""
    name: Name = "Untitled"
    description: str | None = None
    config: RunConfig = RunConfig()
    context: dict[str, Any] = {}
    metadata: dict[str, Any] = {}

    def saved_fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in AssistantChange.model_fields}
        return fields | {"config": self.config.model_dump(exclude_defaults=True)}


class AssistantCreate(AssistantChange):
    graph_id: Name = Field()
    assistant_id: Annotated[uuid.UUID, Field(strict=False)] | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"


class AssistantFilter(Body):
    metadata: dict[str, Any] = {}
    graph_id: Name | None = None
    name: Name = Field(default="", description="Any part of the name, in either case.")

    def params(self, principal: Principal) -> dict[str, Any]:
        return rows.params_for(principal, self.metadata, graph_id=self.graph_id, name=self.name)


class AssistantSearch(AssistantFilter, SortedPage):
    sort_by: SortField = "created_at"
    select: Items[Literal[SortField, OtherField]] = []


class VersionSearch(Page):
    metadata: dict[str, Any] = {}


class VersionChoice(Body):
    version: int = Field(ge=1, lt=2**31)


class Assistant(TypedDict):
    assistant_id: str
    graph_id: str
    name: str
    description: str | None
    config: dict[str, Any]
    context: dict[str, Any]
    metadata: dict[str, Any]
    version: int
    created_at: datetime
    updated_at: datetime


@router.post("/assistants", response=Assistant)
async def create_assistant(request: ApiRequest, body: AssistantCreate) -> HttpResponse:
    key = request_key(request)
    assistant_id = str(body.assistant_id or new_id(key))
    made = await changes.create_assistant(
        request.principal,
        assistant_id,
        body.saved_fields(),
        exist_ok=body.if_exists == "do_nothing",
        key=key,
    )
    return respond(
        _assistant_json(made or await rows.find_assistant(request.principal, assistant_id))
    )


@router.post("/assistants/search", response=list[Assistant])
async def search_assistants(request: ApiRequest, body: AssistantSearch) -> HttpResponse:
    order = f"{body.sort_by} {body.sort_order}, assistant_id"
    found, total = await _page(rows.MATCHING, body.params(request.principal), order, body)
    return page_response(map(_assistant_json, found), total, body, body.select)


@router.post("/assistants/count", response=int)
async def count_assistants(request: ApiRequest, body: AssistantFilter) -> HttpResponse:
    return respond(await searching.count(rows.MATCHING, body.params(request.principal)))


@router.get("/assistants/{assistant_id}", response=Assistant)
async def get_assistant(request: ApiRequest, assistant_id: str) -> HttpResponse:
    return respond(_assistant_json(await rows.find_assistant(request.principal, assistant_id)))


@router.patch("/assistants/{assistant_id}", response=Assistant)
async def update_assistant(
    request: ApiRequest, assistant_id: str, body: AssistantChange
) -> HttpResponse:
    """Makes a new version. Metadata is merged, and any other field that is sent is replaced."""
    sent = {name: new for name, new in body.saved_fields().items() if name in body.model_fields_set}
    assistant = await changes.update_assistant(request.principal, assistant_id, sent)
    return respond(_assistant_json(assistant))


@router.delete("/assistants/{assistant_id}", response={204: None})
async def delete_assistant(
    request: ApiRequest, assistant_id: str, delete_threads: bool = False
) -> HttpResponse:
    await changes.delete_assistant(request.principal, assistant_id, with_threads=delete_threads)
    return HttpResponse(status=204)


@router.post("/assistants/{assistant_id}/versions", response=list[Assistant])
async def get_versions(request: ApiRequest, assistant_id: str, body: VersionSearch) -> HttpResponse:
    """Newest first."""
    assistant = await rows.find_assistant(request.principal, assistant_id)
    params = rows.params_for(request.principal, body.metadata, assistant_id=assistant.assistant_id)
    found, total = await _page(rows.HISTORY, params, "version DESC", body)
    versions = (each._replace(created_at=each.saved_at, updated_at=each.saved_at) for each in found)
    return page_response(map(_assistant_json, versions), total, body)


@router.post("/assistants/{assistant_id}/latest", response=Assistant)
async def set_latest(request: ApiRequest, assistant_id: str, body: VersionChoice) -> HttpResponse:
    assistant = await changes.use_version(request.principal, assistant_id, body.version)
    return respond(_assistant_json(assistant))


def _assistant_json(assistant: rows.AssistantRow) -> dict[str, Any]:
    known = assistant._asdict() | rows.details_of(assistant)
    return {field: known[field] for field in Assistant.__annotations__}


async def _page(
    query: str, params: dict[str, Any], order: str, page: Page
) -> tuple[list[rows.AssistantRow], int]:
    found, total = await searching.page(query, params, order, page.limit, page.offset)
    return [rows.AssistantRow(*row[:-1]) for row in found], total
