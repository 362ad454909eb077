"""The WebSocket on which a page hears of its topics: `/admin/live/?topic=inbox`."""

import asyncio
import contextlib
import time
from importlib import import_module
from typing import Any
from urllib.parse import parse_qs

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncWebsocketConsumer
from channels.sessions import CookieMiddleware
from django.conf import settings
from django.contrib.auth import get_user
from django.db import DatabaseError
from django.http import HttpRequest
from django.http.request import split_domain_port, validate_host
from redis.exceptions import RedisError

from consistency.base.connections import redis
from portal.live.topics import PERMISSIONS

PATH = "/admin/live/"
# Someone who logs out or loses a permission is cut off within this time.
RECHECK_AFTER = 2.0


class PageSocket(AsyncWebsocketConsumer):
    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        self.scope = scope
        self.groups = sorted(set(parse_qs(scope["query_string"].decode()).get("topic", ())))
        try:
            is_ours = scope["path"] == PATH and _is_from_our_page(scope)
            if is_ours and await self._may_listen() and await redis.is_usable():
                await self._serve(receive, send)
            else:
                await send({"type": "websocket.close"})
        except (RedisError, OSError) as error:
            redis.outage.report(error)  # The socket closes, and the page tries again.

    async def changed(self, message: dict[str, str]) -> None:
        await self.send(text_data=message["topic"])

    async def recheck(self, message: dict[str, str]) -> None:
        if not await self._may_listen():
            await self.close()
            await self.websocket_disconnect({"code": 1000})

    async def _serve(self, receive: Any, send: Any) -> None:
        """The permission check is queued as a message, so it never overlaps an announcement."""
        due = time.monotonic() + RECHECK_AFTER

        async def receive_or_recheck() -> Any:
            nonlocal due
            if (left := due - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    return await asyncio.wait_for(receive(), left)
            due = time.monotonic() + RECHECK_AFTER
            return {"type": "recheck"}

        await super().__call__(self.scope, receive_or_recheck, send)

    async def _may_listen(self) -> bool:
        if not self.groups or not PERMISSIONS.keys() >= set(self.groups):
            return False
        session_key = self.scope["cookies"].get(settings.SESSION_COOKIE_NAME)
        return bool(await _has_permissions(session_key, [PERMISSIONS[t] for t in self.groups]))


def _is_from_our_page(scope: dict[str, Any]) -> bool:
    """Browsers send cookies on any site's socket. Channels' own check would ignore the port."""
    headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
    origin, host = headers.get(b"origin", ""), headers.get(b"host", "")
    if origin in settings.CSRF_TRUSTED_ORIGINS:
        return True
    is_our_host = validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)
    return is_our_host and origin in (f"http://{host}", f"https://{host}")


def _look_up(session_key: str | None, permissions: list[str]) -> bool:
    request = HttpRequest()
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(session_key)
    try:
        user = get_user(request)
        return user.is_staff and user.has_perms(permissions)
    except DatabaseError:
        return False


_has_permissions = database_sync_to_async(_look_up, thread_sensitive=False)
page_socket = CookieMiddleware(PageSocket.as_asgi())
