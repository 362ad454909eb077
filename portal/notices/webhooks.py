"""Posting a signed message. This is the only module that makes HTTP requests."""

import contextlib
import functools
from datetime import UTC, datetime

import httpx
from standardwebhooks import Webhook

from portal.notices import addresses
from portal.notices.errors import NotDelivered

CONNECT_TIMEOUT = 4
LONGEST_RETRY_AFTER = 3600

_tls = functools.cache(httpx.create_ssl_context)


async def post(
    url: str, body: bytes, *, message_id: str, secret: str, networks: list[str] | None = None
) -> str:
    """Pass `networks` for a client's URL, which may reach only those and public addresses."""
    target, now = httpx.URL(url.strip()), datetime.now(UTC)
    host = target.raw_host.decode()
    found = await addresses.resolve(host)
    if networks is not None:
        found = [address for address in found if addresses.is_allowed(address, networks)]
    if not found:
        raise NotDelivered(
            f"{host} has no public address, and none that is allowed.", is_final=True
        )
    headers = {
        "host": target.netloc.decode(),
        "content-type": "application/json",
        "user-agent": "Interlock",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign(message_id, now, body),
    }
    extensions = {"sni_hostname": host, "timeout": {"connect": CONNECT_TIMEOUT}}
    # Connect to the address that was checked, since a second DNS lookup might give another.
    *others, last = (
        httpx.Request(
            "POST",
            target.copy_with(host=each),
            headers=headers,
            content=body,
            extensions=extensions,
        )
        for each in found
    )
    for request in others:
        with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await _send(request)
    return await _send(last)


async def _send(request: httpx.Request) -> str:
    # A bare transport follows no redirect, uses no proxy and logs no URL.
    async with httpx.AsyncHTTPTransport(verify=_tls()) as transport:
        reply = await transport.handle_async_request(request)
        await reply.aclose()  # The body is not read: it may be endless, or repeat a secret.
    result = f"HTTP {reply.status_code}"
    if reply.is_success:
        return result
    pause = reply.headers.get("retry-after", "")
    raise NotDelivered(
        f"{result}. Redirects are not followed." if reply.is_redirect else result,
        is_final=reply.status_code == httpx.codes.GONE,
        retry_after=int(min(float(pause), LONGEST_RETRY_AFTER)) if pause.isdecimal() else 0,
    )
