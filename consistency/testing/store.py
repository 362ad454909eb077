"""An effect ledger in memory."""

import itertools
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field

from consistency.effects.records import (
    EffectEventKind,
    EffectKind,
    EffectRecord,
    Intent,
    PastCall,
    Slot,
    Status,
    Use,
)
from consistency.testing.process import Process


@dataclass
class Entry:
    id: int
    intent: Intent
    sender: uuid.UUID
    provider_key: uuid.UUID
    attempt: int
    status: str = Status.STARTED
    result: bytes | None = None
    is_result_typed: bool = True
    # What the call returned to a worker that crashed before storing it.
    lost_result: bytes | None = None
    sends: int = 1
    sent_at: float = field(default_factory=time.monotonic)
    finished_at: float | None = None
    is_key_spent: bool = False

    def finish(self, status: str, result: bytes | None) -> None:
        self.status, self.result, self.finished_at = status, result, time.monotonic()


class MemoryStore:
    """An `EffectStore` in memory."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.entries: dict[int, Entry] = {}
        self._slots: dict[Slot, Entry] = {}
        self._ids = itertools.count(1)

    async def uses_at(self, position: str) -> list[Use]:
        here = {slot: entry for slot, entry in [*self._slots.items()] if slot.position == position}
        begun = [
            entry.sent_at
            for entry in here.values()
            if entry.status != Status.NOT_PERFORMED and entry.intent.kind is not EffectKind.MODEL
        ]
        return [
            Use(
                slot,
                entry.id,
                entry.status,
                is_keyed=entry.intent.business_key is not None,
                is_followed=any(entry.finished_at and entry.finished_at < at for at in begun),
            )
            for slot, entry in here.items()
        ]

    async def past_calls(self, uses: Collection[int]) -> list[PastCall]:
        return []  # A `LocalThread` has no way to go back.

    async def get(self, effect: int) -> EffectRecord:
        return self._record(self.entries[effect])

    async def may_repeat_unrecorded(self, intent: Intent) -> bool:
        return False  # Doubt comes from erasing, copying or importing, which never happen here.

    async def claim(self, intent: Intent, sender: uuid.UUID) -> EffectRecord:
        with self.process.lock:
            for entry in self.entries.values():
                is_same = intent.business_key and entry.intent.business_key == intent.business_key
                age = time.monotonic() - (entry.finished_at or 0)
                if is_same and not (entry.status == Status.DONE and age > (intent.ttl or age)):
                    return self._record(entry)
            self.process.reach(f"before the intent of {intent.name}")
            entry = self._add(intent, sender)
            self.process.reach(f"after the intent of {intent.name}")
            entry.sends = 1
            return self._record(entry)

    async def take(
        self,
        record: EffectRecord,
        intent: Intent,
        sender: uuid.UUID,
        why: EffectEventKind,
        is_undone: bool,
    ) -> EffectRecord:
        with self.process.lock:
            entry = self.entries[record.id]
            if (entry.sender, entry.status) == (record.sender, record.status):
                self.process.reach(f"before another try of {intent.name}")
                if entry.status == Status.NOT_PERFORMED:
                    entry.sent_at = time.monotonic()
                if is_undone and entry.is_key_spent:
                    entry.provider_key = sender
                entry.is_key_spent &= why != EffectEventKind.SENT
                entry.intent, entry.sender, entry.attempt = intent, sender, self.process.attempt
                entry.status, entry.result, entry.finished_at = Status.STARTED, None, None
                entry.is_result_typed = True
                entry.sends += why == EffectEventKind.SENT
                self._slots[intent.slot] = entry
            return self._record(entry)

    async def link(self, record: EffectRecord, slot: Slot) -> EffectRecord:
        self._slots[slot] = self.entries[record.id]
        return await self.get(record.id)

    async def conclude(
        self,
        record: EffectRecord,
        what: EffectEventKind,
        detail: bytes,
        status: Status,
        spends_key: bool,
    ) -> None:
        with self.process.lock:
            entry = self.entries[record.id]
            entry.lost_result = detail if status == Status.DONE else entry.lost_result
            self.process.reach(f"before the result of {entry.intent.name}")
            entry.is_key_spent |= spends_key
            if status != Status.STARTED:
                entry.finish(status, detail)
            self.process.reach(f"after the result of {entry.intent.name}")

    async def remember(self, intent: Intent, result: bytes) -> None:
        with self.process.lock:
            self.process.reach(f"before the result of {intent.name}")
            entry = self._add(intent, uuid.uuid4())
            entry.status, entry.result, entry.sends = Status.DONE, result, 1

    def _add(self, intent: Intent, sender: uuid.UUID) -> Entry:
        entry = Entry(next(self._ids), intent, sender, sender, self.process.attempt, sends=0)
        self.entries[entry.id] = self._slots[intent.slot] = entry
        return entry

    def _record(self, entry: Entry) -> EffectRecord:
        return EffectRecord(
            id=entry.id,
            provider_key=entry.provider_key,
            status=entry.status,
            sender=entry.sender,
            is_abandoned=entry.status == Status.STARTED and entry.attempt != self.process.attempt,
            seconds_since_sent=time.monotonic() - entry.sent_at,
            result=entry.result,
            is_result_typed=entry.is_result_typed,
        )
