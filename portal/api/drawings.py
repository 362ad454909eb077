"""Routes that describe an assistant's graph: its picture, its schemas and its subgraphs."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

from django.http import HttpResponse
from langgraph.pregel import Pregel
from ninja import Router
from pydantic import Field, PydanticUserError, TypeAdapter

from consistency.base.errors import Conflict, Invalid, NotFound
from consistency.base.graph import Graph
from portal.api.handler import ApiRequest
from portal.api.responses import respond
from portal.assistants.presets import find_preset

router = Router(tags=["Assistants"])

Depth = Annotated[str, Field(description="`true`, `false`, or how many levels of subgraphs.")]


@router.get("/assistants/{assistant_id}/graph")
async def get_graph(request: ApiRequest, assistant_id: str, xray: Depth = "") -> HttpResponse:
    depth = _depth(xray)
    async with _opened(request, assistant_id) as (_, graph):
        return respond((await graph.aget_graph(xray=depth)).to_json())


@router.get("/assistants/{assistant_id}/schemas")
async def get_schemas(request: ApiRequest, assistant_id: str) -> HttpResponse:
    """A schema is null if its types cannot be put as JSON Schema."""
    async with _opened(request, assistant_id) as (graph_id, graph):
        return respond(schemas_of(graph_id, graph))


@router.get("/assistants/{assistant_id}/subgraphs")
async def get_subgraphs(
    request: ApiRequest, assistant_id: str, recurse: bool = False
) -> HttpResponse:
    return respond(await _subgraphs(request, assistant_id, None, recurse))


@router.get("/assistants/{assistant_id}/subgraphs/{namespace}")
async def get_subgraph(
    request: ApiRequest, assistant_id: str, namespace: str, recurse: bool = False
) -> HttpResponse:
    if found := await _subgraphs(request, assistant_id, namespace, recurse):
        return respond(found)
    raise NotFound(f"The graph has no subgraph {namespace!r}.")


@asynccontextmanager
async def _opened(request: ApiRequest, assistant_id: str) -> AsyncIterator[tuple[str, Graph]]:
    deployment, spec = await find_preset(request.principal, assistant_id)
    try:
        async with deployment.for_reading("", spec) as graph:
            yield deployment.name, graph
    except Exception as error:
        # The graph's factory failed, perhaps because it needs a setting that only a run supplies.
        cause = type(error).__name__
        raise Conflict(f"The graph {deployment.name} cannot be described: {cause}.") from error


async def _subgraphs(
    request: ApiRequest, assistant_id: str, namespace: str | None, recurse: bool
) -> dict[str, Any]:
    async with _opened(request, assistant_id) as (graph_id, graph):
        return {
            path: schemas_of(graph_id, subgraph)
            for path, subgraph in graph.get_subgraphs(recurse=recurse or namespace is not None)
            if isinstance(subgraph, Pregel)
            and (namespace in (None, path) or (recurse and path.startswith(f"{namespace}|")))
        }


def _depth(xray: str) -> int | bool:
    if xray.isascii() and xray.isdigit() and len(xray) < 4:
        return int(xray)
    if xray.lower() not in ("", "true", "false"):
        raise Invalid("xray: expected true, false or a depth below 1,000.")
    return xray.lower() == "true"


def schemas_of(graph_id: str, graph: Graph) -> dict[str, Any]:
    state = getattr(getattr(graph, "builder", None), "state_schema", None)
    context = _if_possible(graph.get_context_jsonschema)
    return {
        "graph_id": graph_id,
        "input_schema": _if_possible(graph.get_input_jsonschema),
        "output_schema": _if_possible(graph.get_output_jsonschema),
        "state_schema": state and _if_possible(lambda: TypeAdapter(state).json_schema()),
        # LangGraph derives the older config schema from the context's.
        "config_schema": context,
        "context_schema": context,
    }


def _if_possible(schema: Callable[[], Any]) -> Any:
    try:
        return schema()
    except PydanticUserError:
        return None
