"""`Idempotency-Key`: a repeated request gets what the first one created."""

from dataclasses import dataclass
from typing import NamedTuple

from consistency.base.connections import postgres
from consistency.base.errors import Conflict, Invalid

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
# A key outlives its thread and its run, so that a repeated request does not do its work again.
DETACH = "UPDATE consistency_requestkey SET thread_id = NULL, run_id = NULL WHERE {}"
DETACH_THREAD = DETACH.format("thread_id = %(thread)s")
DETACH_RUNS = DETACH.format("run_id = ANY(%(runs)s::bigint[])")
DELETE_OF_RUN = "DELETE FROM consistency_requestkey WHERE run_id = %(run)s"
DELETE = "DELETE FROM consistency_requestkey WHERE id = ANY(%(ids)s::bigint[])"


class EarlierUse(NamedTuple):
    """What the first request with a key created. An id is 0 if it created no such thing."""

    thread_id: int
    run_id: int


@dataclass(frozen=True)
class RequestKey:
    """Call `earlier_use`, create the thing and call `record`, all in one transaction."""

    client: int
    key: str
    # A digest of the route and the body.
    fingerprint: bytes

    async def earlier_use(self) -> EarlierUse | None:
        if await postgres.fetch(RESERVE, **vars(self)):
            return None
        return await self.find()

    async def find(self) -> EarlierUse | None:
        """Look without reserving the key."""
        earlier = await postgres.fetch_one(FIND, **vars(self))
        if earlier is None:
            return None
        self.check_same_request(earlier.fingerprint)
        if earlier.thread_id is None:
            raise Conflict(
                "The request with this Idempotency-Key was carried out, and its thread or run has "
                "since been deleted."
            )
        return EarlierUse(earlier.thread_id or 0, earlier.run_id or 0)

    async def forget(self) -> None:
        await postgres.fetch(FORGET, **vars(self))

    async def record(self, thread: int, run: int | None = None) -> None:
        await postgres.fetch(RECORD, thread=thread, run=run, **vars(self))

    def check_same_request(self, fingerprint: bytes) -> None:
        if fingerprint != self.fingerprint:
            raise Invalid(
                "This Idempotency-Key was already used for a different request. "
                "Send the same request again, or use a new key."
            )


async def detach_from_thread(thread: int) -> None:
    await postgres.fetch(DETACH_THREAD, thread=thread)


async def detach_from_runs(runs: list[int]) -> None:
    await postgres.fetch(DETACH_RUNS, runs=runs)


async def delete_key_of(run: int) -> None:
    await postgres.fetch(DELETE_OF_RUN, run=run)


async def delete_keys(ids: list[int]) -> None:
    await postgres.fetch(DELETE, ids=ids)
