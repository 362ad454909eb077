"""Running Uvicorn: a shutdown that lets waits finish, and safe handling of X-Forwarded-For."""

import asyncio
import contextlib
import logging
import socket
import time
from typing import Any

import uvicorn
from django.conf import settings
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from portal.api.http_parser import BoundedProtocol
from portal.api.live import open_waits

logger = logging.getLogger(__name__)

# Seconds that requests other than waits get at shutdown. A stream that is cut off reconnects.
GRACE = 3.0
FORWARDED_FOR = b"x-forwarded-for"


def serve(application: Any, host: str, port: int) -> None:
    config = uvicorn.Config(
        application,
        host=host,
        port=port,
        http=BoundedProtocol,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        ws_max_size=1024,  # The admin's pages only receive over their WebSocket.
        # Longer than clients keep an idle connection, or one could send as we close it.
        timeout_keep_alive=75,
    )
    if config.forwarded_allow_ips in ("*", "0.0.0.0/0"):
        config.app = _behind_one_proxy(application, config.forwarded_allow_ips)
        config.proxy_headers = False
    with contextlib.suppress(KeyboardInterrupt):
        DrainingServer(config).run()


class DrainingServer(uvicorn.Server):
    """Lets open waits finish at shutdown, because the JavaScript SDK does not retry a wait.

    Streams stay open as long as waits do. If they were cut off sooner, their clients could use up
    their reconnect attempts while the next process waits for this one to end.
    """

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.ensure_future(super().shutdown(sockets))
        stop_at = time.monotonic() + GRACE
        latest = stop_at + settings.INTERLOCK_DRAIN_SECONDS
        while not closing.done() and time.monotonic() < stop_at:
            if open_waits:
                stop_at = min(time.monotonic() + GRACE, latest)
            await asyncio.wait([closing], timeout=0.1)
        closing.cancel()
        if open_waits:
            logger.warning(
                "Stopping with %d waits open. Their runs go on. "
                "INTERLOCK_DRAIN_SECONDS gives them longer.",
                len(open_waits),
            )


def _behind_one_proxy(application: Any, proxies: str) -> Any:
    """Use the last address in X-Forwarded-For, which is the one that the proxy added.

    When every address is trusted, Uvicorn takes the first, which the client may have forged.
    """
    forwarded: Any = ProxyHeadersMiddleware(application, proxies)

    async def with_last_address(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if given := [value for name, value in scope["headers"] if name == FORWARDED_FOR]:
            others = [header for header in scope["headers"] if header[0] != FORWARDED_FOR]
            scope["headers"] = [*others, (FORWARDED_FOR, given[-1].rpartition(b",")[2])]
        await forwarded(scope, receive, send)

    return with_last_address
