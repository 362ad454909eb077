"""Exporting a thread as one file: the segment that its archive would hold, and its metadata."""

import asyncio
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from consistency.base import payloads
from consistency.effects.unsettled import refuse_if_unsettled
from consistency.operations.runs.accept import settings_of
from consistency.operations.threads.copying import refuse_if_turn_has_acted
from consistency.operations.threads.holding import holding
from consistency.records.audit import log
from consistency.records.threads.rows import ThreadRow
from consistency.storage.archives import store, tables
from consistency.storage.objects.errors import CorruptObject
from consistency.storage.objects.format import Segment, frame, unframe


@dataclass
class Export:
    thread_id: str
    rows: Segment
    graph_id: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    created_at: datetime | None = None
    # The static gates that the thread's last run added. They still apply if the thread is paused.
    gates: dict[str, Any] = field(default_factory=dict)

    def dump(self) -> bytes:
        return frame(vars(self) | {"rows": vars(self.rows)})

    @classmethod
    def load(cls, data: bytes, name: str) -> Self:
        content = unframe(data, name)
        if "rows" not in content:
            raise CorruptObject(f"{name} is not an exported thread.")
        return cls(rows=Segment(**content.pop("rows")), **content)


async def export_thread(thread: ThreadRow, by: str) -> Export:
    """The effect ledger is not exported, so a thread that could repeat an effect is refused."""
    rows = await _archived_rows(thread)
    if rows is None:
        async with holding(thread.id) as (thread, _):
            await tables.extend_idle_timeout()
            await refuse_if_unsettled(thread.id)
            if not thread.is_at_rest:
                await refuse_if_turn_has_acted(thread.id)
            rows = await tables.read_rows(thread.id)
    spec = await settings_of(thread)
    gates = {"interrupt_before": spec.interrupt_before, "interrupt_after": spec.interrupt_after}
    await log.record(by, "thread.exported", f"thread {thread.id}", thread=thread.id)
    metadata = payloads.load(thread.metadata)
    return Export(thread.thread_id, rows, thread.graph_id, metadata, thread.created_at, gates)


async def _archived_rows(thread: ThreadRow) -> Segment | None:
    """Read the archive itself, so that exporting does not restore every thread to Postgres."""
    if not (thread.archive and thread.is_at_rest):
        return None
    try:
        return await asyncio.to_thread(store.download, thread.archive)
    except CorruptObject:
        return None  # The thread has just been restored, or restoring will report the fault.
