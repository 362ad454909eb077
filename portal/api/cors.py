"""Letting pages on the listed origins call the API. Keys travel in a header, never in cookies."""

from collections.abc import Awaitable, Callable
from typing import Any

from django.conf import settings

Send = Callable[[dict[str, Any]], Awaitable[None]]

EXPOSED = b"Content-Location, Location, ETag, Retry-After, X-Pagination-Total, X-Pagination-Next"


def is_preflight(scope: dict[str, Any]) -> bool:
    return scope["method"] == "OPTIONS" and _listed_origin(scope) is not None


def with_headers(scope: dict[str, Any], send: Send) -> Send:
    """Add the CORS headers to every response. Without them, a page could not read an error."""
    if not settings.INTERLOCK_CORS_ORIGINS:
        return send
    added = [(b"vary", b"Origin")]
    if origin := _listed_origin(scope):
        added += [(b"access-control-allow-origin", origin)]
        added += [(b"access-control-expose-headers", EXPOSED)]
    if is_preflight(scope):
        asked = dict(scope["headers"]).get(b"access-control-request-headers", b"")
        added += [
            (b"access-control-allow-methods", b"GET, POST, PUT, PATCH, DELETE"),
            (b"access-control-allow-headers", asked),
            (b"access-control-max-age", b"600"),
        ]

    async def send_with_headers(message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *added]
        await send(message)

    return send_with_headers


def _listed_origin(scope: dict[str, Any]) -> bytes | None:
    origin: bytes = dict(scope["headers"]).get(b"origin", b"")
    return origin if origin.decode("latin-1") in settings.INTERLOCK_CORS_ORIGINS else None
