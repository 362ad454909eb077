"""The ledger's record types, and the protocol of its Postgres store and its test store."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

# In place of a result whose thread has been erased.
ERASED = "(erased with its thread)"


class Status(StrEnum):
    STARTED = "started"  # The intent is stored, and no result yet.
    DONE = "done"
    NOT_PERFORMED = "not_performed"
    UNKNOWN = "unknown"  # Its run ended with no result. An operator settles it.


class EffectEventKind(StrEnum):
    """An entry in an effect's history."""

    SENT = "sent"
    ASKED = "asked"  # The provider was asked what became of it.
    RETURNED = "returned"
    DECLINED = "declined"
    RAISED = "raised"
    UNSTORABLE = "unstorable"  # It returned a result that cannot be stored.
    SETTLED_DONE = "settled_done"
    SETTLED_NOT_DONE = "settled_not_done"


class EffectKind(StrEnum):
    NODE = "node"
    CALL = "call"
    MODEL = "model"


class Slot(NamedTuple):
    """One call in one execution of a task."""

    position: str
    label: str
    digest: str
    # Tells apart calls that have the same arguments.
    ordinal: int


@dataclass(frozen=True, kw_only=True)
class Intent:
    slot: Slot
    kind: EffectKind
    name: str
    node: str
    arguments: bytes
    # Names the effect across steps, if it has key fields.
    business_key: str | None
    # Picks the series of provider keys. It tells the call from others in its turn or, with key
    # fields, in its scope. It holds nothing that would differ if the turn ran again.
    likeness: Any
    is_global: bool
    # Seconds for which the business key matches. None is for as long as the record is kept.
    ttl: float | None
    # JSON Schema of the result, for checking a result that an operator enters.
    result_schema: str | None


@dataclass(frozen=True, kw_only=True)
class EffectRecord:
    id: int
    provider_key: uuid.UUID
    status: str
    # The id of the latest try. A takeover succeeds only if this has not changed.
    sender: uuid.UUID
    # Started by an attempt of this thread that has since been fenced out.
    is_abandoned: bool
    seconds_since_sent: float
    result: bytes | None
    # False if an operator gave the result, as JSON.
    is_result_typed: bool
    shape_id: int | None = None


class Use(NamedTuple):
    """A slot that an earlier execution filled."""

    slot: Slot
    effect: int
    status: str
    is_keyed: bool
    # Another effect began at this position after this one had ended.
    is_followed: bool


class PastCall(NamedTuple):
    """A use that the thread has gone back over, with the data to compare a new call with."""

    id: int
    use: Use
    shape: int | None
    arguments: bytes


class EffectStore(Protocol):
    """Each write is one atomic step, refused unless the run still holds its thread."""

    async def uses_at(self, position: str) -> list[Use]:
        """In the order in which they were filled."""

    async def past_calls(self, uses: Collection[int]) -> list[PastCall]:
        """Those of these uses whose effect has not answered another call since, oldest first."""

    async def get(self, effect: int) -> EffectRecord: ...

    async def may_repeat_unrecorded(self, intent: Intent) -> bool:
        """True if the business key's record decides the call, or the run has `repeat_effects`."""

    async def claim(self, intent: Intent, sender: uuid.UUID) -> EffectRecord:
        """Store the intent and fill its slot, unless its business key is taken."""

    async def take(
        self,
        record: EffectRecord,
        intent: Intent,
        sender: uuid.UUID,
        why: EffectEventKind,
        is_undone: bool,
    ) -> EffectRecord:
        """Begin a new try, unless another caller has begun one since `record` was read.

        A provider repeats its error for the same key. So if the effect certainly did not happen
        (`is_undone`), and its last try got a reply, this try gets a new key.
        """

    async def link(self, record: EffectRecord, slot: Slot) -> EffectRecord:
        """Fill the slot with another call's record, and return that record's current state."""

    async def conclude(
        self,
        record: EffectRecord,
        what: EffectEventKind,
        detail: bytes,
        status: Status,
        spends_key: bool,
    ) -> None:
        """End the try. If the run has been fenced out, only add an event to the history."""

    async def remember(self, intent: Intent, result: bytes) -> None:
        """Store a result that needed no intent."""
