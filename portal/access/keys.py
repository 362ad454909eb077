"""Issuing, checking and revoking API keys."""

import contextlib
import hashlib
import json
import secrets
from typing import NamedTuple

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from consistency.base.connections import postgres
from consistency.base.connections.batching import Batcher
from consistency.base.connections.loops import per_loop, spawn
from consistency.models import Client
from consistency.records.principal import Principal
from portal.access.changes import record_change, record_creation
from portal.access.models import ApiKey

# Every request runs this, with no cache, so that a revoked key stops working at once.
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


class ActiveKey(NamedTuple):
    """A row of `ACTIVE`."""

    id: int
    digest: str
    client_id: int
    client_name: str
    prefix: str
    scopes: list[str]
    owner_id: int | None
    # Whether `last_used_at` needs updating.
    is_use_due: bool

    def principal(self) -> Principal:
        name = f"{self.client_name} (key {self.prefix})"
        return Principal(self.client_id, name, self.scopes, self.owner_id, self.id)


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


async def principal_of(secret: str) -> Principal | None:
    return await _batcher().submit(digest_of(secret)) if secret else None


async def principal_of_key(key: int) -> Principal | None:
    """For work that is done later on a key's behalf, such as a cron's firing."""
    rows = await postgres.fetch_as(ActiveKey, BY_ID, key=key)
    return rows[0].principal() if rows else None


async def _look_up(digests: list[str]) -> list[Principal | None]:
    rows = await postgres.fetch_as(ActiveKey, LOOK_UP, digests=json.dumps(digests))
    if used := [row.id for row in rows if row.is_use_due]:
        spawn(_note_use(used))
    found = {row.digest: row.principal() for row in rows}
    return [found.get(digest) for digest in digests]


async def _note_use(keys: list[int]) -> None:
    """Update `last_used_at`, at most once a minute for each key. No request waits for this."""
    with contextlib.suppress(postgres.DatabaseDown):
        await postgres.fetch(NOTE_USE, keys=keys)


@per_loop
def _batcher() -> Batcher[str, Principal | None]:
    return Batcher(_look_up)
