"""Replaces threads' stored state in one transaction, if it has not changed since it was read.

Checkpoints keep their ids. Undoing is the same rewrite, with the original's contents.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from consistency.approvals import updates as action_updates
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.effects import updates as effect_updates
from consistency.records.runs import updates as run_updates
from consistency.records.threads import updates as thread_updates
from consistency.storage.checkpoints import rewriting
from consistency.storage.encoding.blobs import BlobSplitter, Packed, pack
from consistency.storage.encoding.records import CheckpointRecord
from consistency.storage.encoding.steps import Write

Rows = list[dict[str, Any]]

# Skips a locked thread, since the transaction that holds the lock is about to change it.
TAKE = f"""
WITH migrated AS (
    SELECT thread.id, new.shape, new.searchable
    FROM json_to_recordset(%(rows)s::json)
        AS new(id bigint, stamp text, shape bigint, searchable text)
    JOIN consistency_thread AS thread ON thread.id = new.id
    WHERE thread.xmin::text = new.stamp AND fence IS NOT DISTINCT FROM %(fence)s::bigint
    FOR NO KEY UPDATE OF thread SKIP LOCKED
), lifted AS (DELETE FROM consistency_quarantine WHERE thread_id IN (SELECT id FROM migrated))
{thread_updates.SET_MIGRATED}"""
QUESTIONS = """
SELECT thread_id, question FROM consistency_pendingaction
WHERE thread_id = ANY(%(threads)s::bigint[]) ORDER BY id FOR NO KEY UPDATE
"""
# Each part of `Contents`, with the function that stores it. The order matters.
WRITERS = {
    "moves": rewriting.move_namespaces,
    "blobs": rewriting.add_blobs,
    "checkpoints": rewriting.replace_checkpoints,
    "writes": rewriting.add_writes,
    "actions": action_updates.replace_questions,
    "orders": run_updates.replace_specs,
    "effect_uses": effect_updates.replace_positions,
}


@dataclass
class Contents:
    shape: int | None
    searchable: str
    moves: Rows = field(default_factory=list)
    blobs: Rows = field(default_factory=list)
    checkpoints: Rows = field(default_factory=list)
    writes: Rows = field(default_factory=list)
    actions: Rows = field(default_factory=list)
    orders: Rows = field(default_factory=list)
    effect_uses: Rows = field(default_factory=list)

    def add_step(
        self, ns: str, record: CheckpointRecord, shape: int | None, writes: list[Write]
    ) -> None:
        place = {"ns": ns, "checkpoint_id": record.checkpoint_id}
        self.checkpoints.append(place | {"shape": shape} | _columns(record.pack()))
        for write in writes:
            columns = write._asdict()
            self.writes.append(place | _columns(pack([columns.pop("pieces")])) | columns)

    def add_blobs(self, splitter: BlobSplitter) -> None:
        self.blobs += [
            {"digest": digest.hex(), **_columns(pack([pieces]))}
            for digest, pieces in splitter.new_blobs.items()
        ]


@dataclass
class Rewrite:
    thread: int
    # The `xmin` of the thread's row when the rewrite was planned.
    stamp: str
    contents: Contents
    # The replaced rows, which are kept for an undo. None if the state fits as it is.
    original: Contents | None = None


async def apply(
    rewrites: list[Rewrite], *, fence: int | None = None, backfill: int | None = None
) -> set[int]:
    """Return the threads that were rewritten. With no `fence`, only those that no run holds."""
    heads = [
        {"id": each.thread, "stamp": each.stamp}
        | {"shape": each.contents.shape, "searchable": each.contents.searchable}
        for each in rewrites
    ]
    async with postgres.transaction():
        taken = {row.id for row in await postgres.fetch(TAKE, rows=_json(heads), fence=fence)}
        rewrites = [each for each in rewrites if each.thread in taken]
        await _find_questions(rewrites)
        for part, store in WRITERS.items():
            rows = [
                row | {"thread": each.thread}
                for each in rewrites
                for row in getattr(each.contents, part)
            ]
            if rows:
                await store(_json(rows))
        if kept := [_original_row(each, each.original) for each in rewrites if each.original]:
            await rewriting.keep_originals(_json(kept), backfill, fence)
    return taken


async def _find_questions(rewrites: list[Rewrite]) -> None:
    """Questions are matched by their bytes, which key rotation changes under the same stamp."""
    wanted = {each.thread: each.contents.actions for each in rewrites if each.contents.actions}
    for row in await postgres.fetch(QUESTIONS, threads=list(wanted)) if wanted else ():
        for action in wanted[row.thread_id]:
            if payloads.are_same(action["was"], row.question):
                action["was"] = row.question


def _original_row(rewrite: Rewrite, original: Contents) -> dict[str, Any]:
    return {
        "thread": rewrite.thread,
        "from_shape": original.shape,
        "to_shape": rewrite.contents.shape,
        "original": payloads.dump(vars(original)),
        "refs": [ref for row in (*original.checkpoints, *original.writes) for ref in row["refs"]],
    }


def _columns(packed: Packed) -> dict[str, Any]:
    return {"data": packed.data, "refs": [digest.hex() for digest in packed.refs]}


def _json(rows: Rows) -> str:
    return json.dumps(rows, default=lambda data: "\\x" + data.hex())
