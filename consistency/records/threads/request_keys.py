"""`Idempotency-Key`: a repeated request gets what the first one created."""

from dataclasses import dataclass
from typing import Any

from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid
from consistency.records.threads import models

# Waits here while another transaction holds the same key.
RESERVE = """
INSERT INTO consistency_requestkey (client_id, key, fingerprint)
VALUES (%(client)s, %(key)s, %(fingerprint)s) ON CONFLICT DO NOTHING RETURNING id
"""
FIND = "SELECT * FROM consistency_requestkey WHERE client_id = %(client)s AND key = %(key)s"
FORGET = "DELETE FROM consistency_requestkey WHERE client_id = %(client)s AND key = %(key)s"
RECORD = """
UPDATE consistency_requestkey SET thread_id = %(thread)s, run_id = %(run)s
WHERE client_id = %(client)s AND key = %(key)s
"""


@dataclass(frozen=True)
class RequestKey:
    """Call `earlier_use`, create the thing and call `record`, all in one transaction."""

    client: int
    key: str
    # A digest of the route and the body.
    fingerprint: bytes

    async def earlier_use(self) -> Any:
        if await postgres.fetch(RESERVE, **vars(self)):
            return None
        return await self.find()

    async def find(self) -> Any:
        """Look without reserving the key."""
        earlier = await postgres.fetch_one(FIND, **vars(self))
        if earlier is None:
            return None
        self._check_same_request(earlier.fingerprint)
        if earlier.thread_id is None:
            raise Conflict(
                "The request with this Idempotency-Key was carried out, and its thread or run has "
                "since been deleted."
            )
        return earlier

    async def forget(self) -> None:
        await postgres.fetch(FORGET, **vars(self))

    async def record(self, thread: int, run: int | None = None) -> None:
        await postgres.fetch(RECORD, thread=thread, run=run, **vars(self))

    def reserve_with_orm(self) -> bool:
        """For a request that creates an assistant or a cron. Return whether it is a repeat."""
        row, is_new = models.RequestKey.objects.get_or_create(
            client_id=self.client, key=self.key, defaults={"fingerprint": self.fingerprint}
        )
        self._check_same_request(bytes(row.fingerprint))
        return not is_new

    def _check_same_request(self, fingerprint: bytes) -> None:
        if fingerprint != self.fingerprint:
            raise Invalid(
                "This Idempotency-Key was already used for a different request. "
                "Send the same request again, or use a new key."
            )
