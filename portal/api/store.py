"""Routes for the store."""

from typing import Annotated, Any, Literal

from django.http import HttpResponse
from langgraph.store.base import NOT_PROVIDED, BaseStore
from ninja import Router
from pydantic import Field

from portal.api.handler import ApiRequest
from portal.api.listing import Limit, Page
from portal.api.responses import respond
from portal.deployment import deployments
from portal.protocol.bodies import Body, Items

router = Router(tags=["Store"])


class ItemAddress(Body):
    namespace: Items[str]
    key: str


class ItemPut(ItemAddress):
    value: dict[str, Any]
    index: Literal[False] | Items[str] = Field(default=False, description="Only `false`.")
    ttl: float | None = Field(default=None, description="Minutes.")


class ItemSearch(Page):
    namespace_prefix: Items[str] = []
    filter: dict[str, Any] = {}
    query: str | None = Field(default=None, description="Not supported.")
    refresh_ttl: bool | None = None


class NamespaceSearch(Page):
    prefix: Items[str] = []
    suffix: Items[str] = []
    max_depth: Annotated[int, Field(ge=1, le=1000)] | None = None
    limit: Limit = 100


@router.put("/store/items", response={204: None})
async def put_item(request: ApiRequest, body: ItemPut) -> HttpResponse:
    ttl = NOT_PROVIDED if body.ttl is None else body.ttl
    await _store(request).aput(tuple(body.namespace), body.key, body.value, body.index, ttl=ttl)
    return HttpResponse(status=204)


@router.get("/store/items")
async def get_item(
    request: ApiRequest, namespace: str, key: str, refresh_ttl: bool | None = None
) -> HttpResponse:
    """`namespace` is joined with dots. A missing item is `null`, as it is for a graph."""
    item = await _store(request).aget(tuple(namespace.split(".")), key, refresh_ttl=refresh_ttl)
    return respond(item and item.dict())


@router.delete("/store/items", response={204: None})
async def delete_item(request: ApiRequest, body: ItemAddress) -> HttpResponse:
    await _store(request).adelete(tuple(body.namespace), body.key)
    return HttpResponse(status=204)


@router.post("/store/items/search")
async def search_items(request: ApiRequest, body: ItemSearch) -> HttpResponse:
    """The most recently written first."""
    options = body.model_dump(exclude={"namespace_prefix"})
    items = await _store(request).asearch(tuple(body.namespace_prefix), **options)
    return respond({"items": [item.dict() for item in items]})


@router.post("/store/namespaces")
async def list_namespaces(request: ApiRequest, body: NamespaceSearch) -> HttpResponse:
    found = await _store(request).alist_namespaces(**body.model_dump())
    return respond({"namespaces": [list(labels) for labels in found]})


def _store(request: ApiRequest) -> BaseStore:
    # All graphs share one store.
    return next(iter(deployments().values())).store_of(request.principal)
