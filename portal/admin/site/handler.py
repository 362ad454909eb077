"""The admin's ASGI handler. It keeps the admin from using up resources that the API needs.

Django alone would store a body of any size before it looked at the request, and would give every
request a thread and a connection to Postgres of its own.
"""

import asyncio
from typing import Any

from django.conf import settings
from django.core.exceptions import RequestAborted, RequestDataTooBig
from django.core.handlers.asgi import ASGIHandler
from django.http import HttpResponse

from consistency.base.connections.loops import per_loop

PAGES_AT_ONCE = 16

_slots = per_loop(lambda: asyncio.Semaphore(PAGES_AT_ONCE))


class AdminHandler(ASGIHandler):
    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        request = LimitedRequest(receive, send)
        try:
            await super().__call__(scope, request.receive, request.send)
        except RequestDataTooBig as error:
            refusal = HttpResponse(str(error), status=413, content_type="text/plain")
            await self.send_response(refusal, send)
        finally:
            request.end()


class LimitedRequest:
    """One request. It holds a slot from the end of its body to the start of its response,
    so that a slow sender or reader keeps nobody waiting."""

    def __init__(self, receive: Any, send: Any) -> None:
        self._receive, self._send = receive, send
        self._size = 0
        self._has_slot = False
        self._has_answered = asyncio.Event()
        self._disconnect: asyncio.Future[Any] | None = None

    async def receive(self) -> Any:
        if self._disconnect:
            # Hide a disconnect until the view has answered. Django would cancel the request and
            # free the slot while the view's thread is still running.
            await self._has_answered.wait()
            return await self._disconnect
        message = await self._receive()
        self._size += len(message.get("body", b""))
        if self._size > (limit := settings.DATA_UPLOAD_MAX_MEMORY_SIZE):
            raise RequestDataTooBig(f"A request body may be at most {limit >> 20} MB.")
        if message["type"] == "http.request" and not message.get("more_body"):
            self._disconnect = asyncio.ensure_future(self._receive())
            self._has_slot = await _slots().acquire()
            if self._disconnect.done():
                raise RequestAborted
        return message

    async def send(self, message: Any) -> None:
        self._release_slot()
        self._has_answered.set()
        await self._send(message)

    def end(self) -> None:
        self._release_slot()
        if self._disconnect:
            self._disconnect.cancel()

    def _release_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            _slots().release()
