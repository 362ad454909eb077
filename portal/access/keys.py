"""Issuing, checking and revoking API keys."""

import contextlib
import hashlib
import json
import secrets
from dataclasses import dataclass
from typing import Any, Self

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from consistency.base.connections import postgres
from consistency.base.connections.batching import Batcher
from consistency.base.connections.loops import per_loop, spawn
from consistency.base.errors import Forbidden
from consistency.models import Client
from consistency.operations.runs.accept import Caller
from portal.access.changes import record_change, record_creation
from portal.access.models import ApiKey, Scope

# Asked on every request, with no cache, so that a key stops working at once.
ACTIVE = """
SELECT key.id, digest, client_id, client.name, prefix, scopes, owner_id,
    coalesce(last_used_at < now() - interval '1 min', true) AS is_use_due
FROM portal_apikey AS key JOIN consistency_client AS client ON client.id = client_id
WHERE revoked_at IS NULL AND coalesce(expires_at > now(), true)
    AND (owner_id IS NULL OR (SELECT is_active FROM auth_user WHERE auth_user.id = owner_id))
"""
LOOK_UP = f"{ACTIVE} AND digest = ANY(ARRAY(SELECT json_array_elements_text(%(digests)s::json)))"
BY_ID = f"{ACTIVE} AND key.id = %(key)s"
NOTE_USE = """
UPDATE portal_apikey SET last_used_at = now() WHERE id IN (
    SELECT id FROM portal_apikey WHERE id = ANY(%(keys)s::bigint[]) FOR NO KEY UPDATE SKIP LOCKED
)
"""


@dataclass(frozen=True)
class Access:
    """What a request's key may do."""

    client: int
    name: str
    scopes: list[str]
    owner: int | None
    key: int

    @classmethod
    def of(cls, row: Any) -> Self:
        name = f"{row.name} (key {row.prefix})"
        return cls(row.client_id, name, row.scopes, row.owner_id, row.id)

    @property
    def caller(self) -> Caller:
        return Caller(self.client, self.name, Scope.ANSWER in self.scopes, self.owner)

    def require(self, scope: Scope, purpose: str = "This") -> None:
        if scope not in self.scopes:
            raise Forbidden(f"{purpose} needs a key with the `{scope.value}` scope.")


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def issue_key(key: ApiKey, secret: str | None = None) -> str:
    """Save a new key and return its secret, which can never be shown again."""
    secret = secret or f"ilk_{secrets.token_urlsafe(32)}"
    key.prefix, key.digest = secret[:12], digest_of(secret)
    key.save()
    return secret


@transaction.atomic
def issue_key_to(client: str, key: ApiKey, by: str, secret: str | None = None) -> str:
    """As `issue_key`, for commands. A new name makes a new client."""
    key.client, is_new = Client.objects.get_or_create(name=client)
    if is_new:
        record_creation(by, key.client)
    secret = issue_key(key, secret)
    record_creation(by, key)
    return secret


@transaction.atomic
def revoke_keys(keys: QuerySet[ApiKey], by: str) -> int:
    active = list(ApiKey.objects.filter(id__in=keys, revoked_at=None).select_for_update())
    for key in active:
        key.revoked_at = Now()
        key.save(update_fields=["revoked_at"])
        record_change(by, "revoked", key, client=key.client.name, name=key.name)
    return len(active)


async def access_of(secret: str) -> Access | None:
    return await _batcher().submit(digest_of(secret)) if secret else None


async def access_of_key(key: int) -> Access | None:
    """For work that is done later on a key's behalf."""
    row = await postgres.fetch_one(BY_ID, key=key)
    return Access.of(row) if row else None


async def _look_up(digests: list[str]) -> list[Access | None]:
    rows = await postgres.fetch(LOOK_UP, digests=json.dumps(digests))
    if used := [row.id for row in rows if row.is_use_due]:
        spawn(_note_use(used))
    found = {row.digest: Access.of(row) for row in rows}
    return [found.get(digest) for digest in digests]


async def _note_use(keys: list[int]) -> None:
    """Once a minute for each key, and no request waits for it."""
    with contextlib.suppress(postgres.DatabaseDown):
        await postgres.fetch(NOTE_USE, keys=keys)


@per_loop
def _batcher() -> Batcher[str, Access | None]:
    return Batcher(_look_up)
