"""The Ninja API with all its routers, and the three routes that need no key."""

from importlib.metadata import version
from typing import Any

from django.http import HttpRequest, HttpResponse
from ninja import NinjaAPI
from ninja.errors import HttpError, ValidationError
from ninja.parser import Parser
from ninja.security import APIKeyHeader

from consistency.base.values.jsoninput import from_json
from portal.api import (
    assistants,
    crons,
    drawings,
    runs,
    stateless,
    states,
    store,
    thread_search,
    thread_streams,
    threads,
)
from portal.api.responses import error_response, refusal, respond
from portal.monitoring import readiness

VERSION = version("interlock-portal")


class ApiKey(APIKeyHeader):
    """Puts the key in the OpenAPI document, and refuses a request that bypassed `ApiHandler`."""

    param_name = "x-api-key"

    async def authenticate(self, request: HttpRequest, key: str | None) -> Any:
        return getattr(request, "principal", None)


class StrictJson(Parser):
    def parse_body(self, request: HttpRequest) -> Any:
        return from_json(request.body)


def refusing_unknown_parameters(run: Any) -> Any:
    """Refuse a query parameter that the route does not declare, which Ninja would ignore.

    Empty ones pass, because clients send unset parameters as empty.
    """
    known = {
        name
        for model in run.__self__.models
        if model.__ninja_param_source__ == "query"
        for name in model.__ninja_flatten_map__
    }

    async def checked(request: HttpRequest, **path: Any) -> Any:
        for name, values in request.GET.lists() if request.META["QUERY_STRING"] else ():
            if name not in known and any(values):
                return refusal(422, f"The query parameter {name!r} is not supported.")
        return await run(request, **path)

    return checked


api = NinjaAPI(
    title="Interlock",
    version=VERSION,
    description="The LangGraph server protocol, with `Idempotency-Key` and `If-Match`.",
    auth=ApiKey(),
    parser=StrictJson(),
)
api.add_decorator(refusing_unknown_parameters, mode="view")
# The order matters: "crons" would be taken for a run's id, and "search" for a thread's.
for module in (assistants, crons, store, drawings, runs, stateless):
    api.add_router("", module.router)
for module in (thread_search, threads, states, thread_streams):
    api.add_router("", module.router)
for kind in (Exception, HttpError, ValidationError):
    api.add_exception_handler(kind, lambda request, error: error_response(error))  # type: ignore[arg-type]


@api.get("/ok", auth=None, tags=["Health"])
async def ok(request: HttpRequest) -> HttpResponse:
    """The process is alive."""
    return respond({"ok": True})


@api.get("/ready", auth=None, tags=["Health"])
async def ready(request: HttpRequest) -> HttpResponse:
    """200 if a run could succeed now. Otherwise 503, naming what is wrong."""
    problems = await readiness.problems()
    body = {"ready": not problems, "problems": problems}
    if "database" not in problems and (warnings := await readiness.warnings()):
        body["warnings"] = warnings
    return respond(body, 503 if problems else 200)


@api.get("/info", auth=None, tags=["Health"])
async def info(request: HttpRequest) -> HttpResponse:
    flags = {"assistants": True, "crons": True, "langsmith": False, "strict_resume": True}
    flags["stream_lifecycle"] = True  # `useStream` needs it to ask for `lifecycle` and `tools`.
    return respond({"version": VERSION, "flags": flags, "host": {"kind": "self-hosted"}})
