"""Sending a response that lasts until it ends, its reader leaves, or its key is revoked."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from consistency.base.values.jsonform import to_json
from portal.access.revocation import revocations
from portal.api.responses import EVENT_STREAM, LiveResponse

REVOKED = to_json({"error": "KeyRevoked", "message": "The API key was revoked or lost a scope."})

# A web process that is stopping gives these waits time to end.
open_waits: set[asyncio.Future[None]] = set()


async def send_live(
    response: LiveResponse, receive: Callable[[], Awaitable[Any]], send: Any
) -> None:
    async def send_parts() -> None:
        # `send` waits while the socket is full, so nothing more is read for a slow reader.
        async for part in response.parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})

    headers = [(name.encode(), value.encode("latin1")) for name, value in response.items()]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    sending, disconnect = asyncio.ensure_future(send_parts()), asyncio.ensure_future(receive())
    endings = sending, disconnect, revocations().of(response.key, response.scopes)
    is_stream = response["Content-Type"] == EVENT_STREAM
    if not is_stream:
        open_waits.add(sending)
    try:
        done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        open_waits.discard(sending)
        for ending in endings:
            ending.cancel()
    if sending in done:
        sending.result()
        await send({"type": "http.response.body"})
    elif disconnect not in done:
        form = b"event: error\ndata: %b\n\n" if is_stream else b'{"__error__":%b}'
        await send({"type": "http.response.body", "body": form % REVOKED})
    elif response.on_disconnect:
        await response.on_disconnect()
