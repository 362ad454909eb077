"""JSON responses, and what each kind of error looks like to a client."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.http import HttpResponse
from django.http.response import HttpResponseBase
from langgraph.store.base import InvalidNamespaceError
from ninja.errors import HttpError, ValidationError

from consistency.base import errors
from consistency.base.connections.postgres import DatabaseDown
from consistency.base.values.errors import UnreadableValue, UnstorableValue
from consistency.base.values.jsonform import to_json_anyway
from consistency.storage.objects.errors import StoreUnavailable
from portal.submission.limits import TooManyRequests

logger = logging.getLogger(__name__)

EVENT_STREAM = "text/event-stream"
STATUS_OF = {
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Stale: 412,
    errors.Invalid: 422,
    errors.Unavailable: 503,
    UnreadableValue: 409,
    UnstorableValue: 422,
    InvalidNamespaceError: 422,
}


class LiveResponse(HttpResponseBase):
    """A response that goes on for as long as a run does."""

    streaming = True
    # The request's API key, and its scopes when the response began. The handler sets both.
    key: str
    scopes: Collection[str]

    def __init__(
        self,
        parts: AsyncIterator[bytes],
        content_type: str,
        headers: dict[str, str],
        on_disconnect: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        unbuffered = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(content_type=content_type, headers=headers | unbuffered)
        self.parts, self.on_disconnect = parts, on_disconnect


def respond(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> HttpResponse:
    body = to_json_anyway(data)
    headers = {
        "Content-Type": "application/json",
        "Content-Length": str(len(body)),
        **(headers or {}),
    }
    return HttpResponse(body, status=status, headers=headers)


def refusal(status: int, message: str, headers: dict[str, str] | None = None) -> HttpResponse:
    return respond({"detail": message}, status, headers)


def error_response(error: Exception) -> HttpResponse:
    if isinstance(error, StoreUnavailable):
        logger.warning("%s", error)  # The error names the bucket, so only the log gets it.
        return refusal(503, "The thread is archived, and the archive cannot be reached. Try again.")
    if isinstance(error, TooManyRequests):
        return refusal(429, str(error), {"Retry-After": "1"})
    for kind, status in STATUS_OF.items():
        if isinstance(error, kind):
            return refusal(status, str(error))
    if isinstance(error, DatabaseDown):
        message = (
            "The database is unavailable. Try again; "
            "an Idempotency-Key makes that safe for a request that creates something."
        )
        return refusal(503, message, {"Retry-After": "1"})
    if isinstance(error, ValidationError):
        # Join the errors into one string, because the SDK does not show a list.
        return refusal(422, " ".join(map(_describe, error.errors[:5])))
    if isinstance(error, HttpError):
        if isinstance(error.__cause__, ValueError):  # The body is not valid JSON.
            return refusal(422, str(error.__cause__))
        return refusal(error.status_code, str(error))
    if isinstance(error, SuspiciousOperation):
        return refusal(400, str(error))
    logger.error("A request failed.", exc_info=error)
    return refusal(500, "The server failed. Its log has the cause.")


def _describe(error: dict[str, Any]) -> str:
    source, *path = error["loc"]
    # After "body" comes the name of the view's parameter, which means nothing to a client.
    place = ".".join(map(str, path[1:] if source == "body" else path)) or source
    return f"{place}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."
