"""Calls the hotel, payment and messaging provider at `$SANDBOX_URL`."""

import os
from typing import Any

import httpx

from consistency import NotPerformed, idempotency_key

# The provider is on loopback: no proxy applies, and a new connection costs next to nothing.
client = httpx.AsyncClient(
    timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
)


async def find_hotels(city: str) -> list[dict[str, Any]]:
    response = await client.get(_url("/hotels"), params={"city": city})
    return list(response.raise_for_status().json())


async def find_charge(charge_id: str) -> dict[str, Any] | None:
    response = await client.get(_url("/refundable"), params={"charge_id": charge_id})
    return None if response.status_code == 404 else dict(response.raise_for_status().json())


async def create(path: str, body: dict[str, Any]) -> str:
    """Book, pay or send, and return the new id. Repeating a key makes nothing new."""
    headers = {"Idempotency-Key": idempotency_key()}
    response = await client.post(_url(path), json=body, headers=headers)
    if response.status_code in (409, 503):  # For these, this provider has done nothing.
        raise NotPerformed(response.json()["error"])
    return str(response.raise_for_status().json()["id"])


def _url(path: str) -> str:
    if not os.environ.get("SANDBOX_URL"):
        raise RuntimeError("SANDBOX_URL is not set. `interlock up --demo` starts the provider.")
    return os.environ["SANDBOX_URL"].rstrip("/") + path
