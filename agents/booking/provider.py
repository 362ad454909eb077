"""Calls the hotel and payment provider at `$SANDBOX_URL`."""

import os
from typing import Any

import httpx

from consistency import idempotency_key

# The provider is on loopback: no proxy applies, and a new connection costs next to nothing.
client = httpx.AsyncClient(
    timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
)


async def find_hotels(city: str) -> list[dict[str, Any]]:
    response = await client.get(_url("/hotels"), params={"city": city})
    return list(response.raise_for_status().json())


async def create(path: str, body: dict[str, Any]) -> str:
    """Make a booking or a charge, and return its id. Repeating a key makes nothing new."""
    headers = {"Idempotency-Key": idempotency_key()}
    response = await client.post(_url(path), json=body, headers=headers)
    return str(response.raise_for_status().json()["id"])


def _url(path: str) -> str:
    if not os.environ.get("SANDBOX_URL"):
        raise RuntimeError("SANDBOX_URL is not set. `interlock up --demo` starts the provider.")
    return os.environ["SANDBOX_URL"].rstrip("/") + path
