"""The web process: the admin under `/admin/` and `/static/`, and the API everywhere else."""

from typing import Any

from portal.admin.site.handler import AdminHandler
from portal.api.handler import ApiHandler
from portal.api.metrics import MetricsHandler
from portal.live.socket import page_socket
from portal.monitoring.logs import with_request_id

admin = AdminHandler()
api = ApiHandler()
metrics = MetricsHandler()


async def application(scope: dict[str, Any], receive: Any, send: Any) -> None:
    if scope["type"] == "websocket":
        await page_socket(scope, receive, send)
        return
    path = scope["path"]
    is_admin = path in ("/", "/admin", "/favicon.ico") or path.startswith(("/admin/", "/static/"))
    handler = admin if is_admin else metrics if path == "/metrics" else api
    await handler(scope, receive, with_request_id(scope, send))
