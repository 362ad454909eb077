"""The API's ASGI handler. It checks every request's key before it looks up the route.

Django's own handler runs middleware and signals on a new thread for each request, which costs more
than most of these routes do. The routes are async, use no sessions, and reach the ORM only through
`connections.orm`.
"""

import io
from collections.abc import Awaitable, Callable
from typing import Any, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler, ASGIRequest
from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.urls import Resolver404, get_resolver

from consistency.base.connections import postgres
from consistency.base.errors import NotFound
from consistency.records.principal import Principal, Scope
from portal.access.keys import principal_of
from portal.api import cors, withholding
from portal.api.live import send_live
from portal.api.responses import LiveResponse, error_response, refusal
from portal.submission import limits

PUBLIC_PATHS = {"/ok", "/info", "/ready"}
# The protocol uses POST for these reads. Any other request but a GET needs the `run` scope.
READING_POSTS = ("/history", "/state/checkpoint", "/search", "/count", "/versions", "/namespaces")
# The key check is each request's first statement. If Postgres is silent, this limit gives a 503.
WAIT_FOR_KEY = 5.0

Receive = Callable[[], Awaitable[Any]]


class ApiRequest(ASGIRequest):
    principal: Principal
    # If set, the request is carried out only on a thread that has no state yet.
    needs_new_thread = False

    @property
    def may_read(self) -> bool:
        return self.principal.may(Scope.READ)


async def authenticate(key: str) -> Principal | None:
    """Look the key up, and count this request against its rate limit."""
    if principal := await postgres.within(WAIT_FOR_KEY, principal_of(key)):
        limits.admit_request(principal.key)
    return principal


class ApiHandler(ASGIHandler):
    # Large, because a response is in memory already, and each chunk costs a copy and a write.
    chunk_size = 2**22

    def __init__(self) -> None:
        self.resolver = get_resolver()

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        if scope["type"] != "http":
            return
        send = cors.with_headers(scope, send)
        try:
            response = await self._respond(scope, receive)
        except Exception as error:
            response = error_response(error)
        if isinstance(response, LiveResponse):
            await send_live(response, receive, send)
        elif response is not None:
            await self.send_response(response, send)

    async def _respond(self, scope: dict[str, Any], receive: Receive) -> HttpResponseBase | None:
        if cors.is_preflight(scope):
            return HttpResponse(status=204)
        body = io.BytesIO()
        try:
            request = ApiRequest(scope, body)
        except UnicodeDecodeError:
            return refusal(400, "The query string is not UTF-8.")
        if request.path not in PUBLIC_PATHS:
            key = request.META.get("HTTP_X_API_KEY", "")
            principal = await authenticate(key)
            if principal is None:
                return refusal(401, "Send a valid API key in the x-api-key header.")
            request.principal = principal
        try:
            if "\0" in request.path:
                raise Resolver404
            match = request.resolver_match = self.resolver.resolve(request.path_info)
        except Resolver404:
            raise NotFound("There is no such route.") from None
        if request.path not in PUBLIC_PATHS:
            is_read = request.method == "GET" or match.route.endswith(READING_POSTS)
            request.principal.require(Scope.READ if is_read else Scope.RUN)

        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        message = {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body.write(message.get("body", b""))
            if body.tell() > limit:
                return refusal(413, f"A request body may be at most {limit >> 20} MB.")
        body.seek(0)
        view = match.func if iscoroutinefunction(match.func) else sync_to_async(match.func)
        response: HttpResponseBase = await view(request, **match.kwargs)
        if isinstance(response, LiveResponse):
            response.key, response.scopes = key, request.principal.scopes
        elif request.path not in PUBLIC_PATHS and not request.may_read:
            return withholding.without_content(cast(HttpResponse, response))
        return response
