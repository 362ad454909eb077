"""JSON log lines that say which request, thread and run they are about.

Django loads this module while it sets up logging, so the module must not import models.
"""

import json
import logging
import re
import secrets
import time
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

logger = logging.getLogger("portal.requests")

# A log call may also give these in `extra`.
FIELDS = ("request_id", "thread_id", "run_id", "graph_id", "attempt", "status", "seconds")
# An X-Request-ID header from a proxy is used if it matches this pattern.
REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")
IDS_IN_PATH = re.compile(r"/threads/(?P<thread_id>[^/]+)(?:/runs/(?P<run_id>[0-9a-f-]{36}))?")
NOT_THREADS = ("/threads/search", "/threads/count", "/threads/prune")

# The ids to add to log lines. Tasks, and the threads that run sync nodes, inherit them.
log_ids: ContextVar[dict[str, Any] | None] = ContextVar("log_ids", default=None)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "pid": record.process,
            **(log_ids.get() or {}),
            **{name: getattr(record, name) for name in FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def with_request_id(scope: dict[str, Any], send: Any) -> Any:
    """Mark this task's log lines, and return a `send` that puts the id in the response."""
    given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    request_id = given.decode() if REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
    ids = {"request_id": request_id, **_ids_in(scope["path"])}
    log_ids.set(ids)
    began = time.perf_counter()

    async def send_with_id(message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            if logger.isEnabledFor(logging.INFO):
                _log_request(scope, message, time.perf_counter() - began)
        await send(message)

    return send_with_id


def _log_request(scope: dict[str, Any], response: dict[str, Any], seconds: float) -> None:
    """Logs the id of any run created. Omits the query string, which holds people's searches."""
    headers = {name.lower(): value for name, value in response["headers"]}
    made = _ids_in(headers.get(b"content-location", b"").decode("latin-1"))
    extra = {**made, **_ids_in(scope["path"]), "status": response["status"]}
    extra["seconds"] = round(seconds, 4)
    path = scope["raw_path"].decode("latin-1")
    logger.info("%s %s %d", scope["method"], path, response["status"], extra=extra)


def _ids_in(path: str) -> dict[str, str]:
    found = None if path in NOT_THREADS else IDS_IN_PATH.match(path)
    return {name: value for name, value in found.groupdict().items() if value} if found else {}
