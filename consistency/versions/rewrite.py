"""Replaces threads' stored state in place: in one transaction, and only if it is as it was read.

Checkpoints keep their ids. Undoing is the same rewrite, with the original's contents.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.storage.encoding.blobs import BlobSplitter, Packed, pack
from consistency.storage.encoding.records import CheckpointRecord
from consistency.storage.encoding.steps import Write

Rows = list[dict[str, Any]]

# Whoever has a thread's row locked is about to change it.
TAKE = """
WITH unchanged AS (
    SELECT thread.id, new.shape, new.searchable
    FROM json_to_recordset(%(rows)s::json)
        AS new(id bigint, stamp text, shape bigint, searchable text)
    JOIN consistency_thread AS thread ON thread.id = new.id
    WHERE thread.xmin::text = new.stamp AND fence IS NOT DISTINCT FROM %(fence)s::bigint
    FOR NO KEY UPDATE OF thread SKIP LOCKED
), lifted AS (DELETE FROM consistency_quarantine WHERE thread_id IN (SELECT id FROM unchanged))
UPDATE consistency_thread AS thread SET shape_id = shape, searchable_values = searchable::jsonb
FROM unchanged WHERE thread.id = unchanged.id RETURNING thread.id
"""
QUESTIONS = """
SELECT thread_id, question FROM consistency_pendingaction
WHERE thread_id = ANY(%(threads)s::bigint[]) ORDER BY id FOR NO KEY UPDATE
"""
NEW = "json_to_recordset(%(rows)s::json) AS new(thread bigint, {})"
STEP = "ns text, checkpoint_id text, shape bigint, data bytea, refs uuid[]"
SAME_STEP = """(stored.thread_id, stored.ns, stored.checkpoint_id)
    = (new.thread, new.ns COLLATE "C", new.checkpoint_id COLLATE "C")"""
MOVE = f"""
UPDATE {{}} SET ns = new.new FROM {NEW.format("old text, new text")}
WHERE thread_id = thread AND ns = old
"""
# In this order, each with the part of `Contents` that it takes.
STATEMENTS = [
    ("moves", MOVE.format("consistency_checkpoint")),
    ("moves", MOVE.format("consistency_pendingwrite")),
    (
        "blobs",
        f"""INSERT INTO consistency_blob (thread_id, digest, data, refs)
        SELECT * FROM {NEW.format("digest uuid, data bytea, refs uuid[]")}
        ON CONFLICT DO NOTHING""",
    ),
    (
        "checkpoints",
        f"""WITH new AS (SELECT * FROM {NEW.format(STEP)}),
        writes AS (DELETE FROM consistency_pendingwrite AS stored USING new WHERE {SAME_STEP})
        UPDATE consistency_checkpoint AS stored
        SET shape_id = shape, data = new.data, refs = new.refs FROM new WHERE {SAME_STEP}""",
    ),
    (
        "writes",
        f"""INSERT INTO consistency_pendingwrite (thread_id, ns, checkpoint_id, shape_id, data,
            refs, task_id, task_path, idx, node, channel, fence, run_id)
        SELECT * FROM {
            NEW.format(
                STEP
                + ''', task_id text, task_path text, idx int, node text,
            channel text, fence bigint, run_id text'''
            )
        }""",
    ),
    (
        # Not by id: after a refused run, the same question is open under a new one.
        "actions",
        f"""UPDATE consistency_pendingaction AS stored
        SET question = new.question, name = new.name, revision = revision + is_revised::int,
            edited_answer = CASE WHEN NOT is_revised THEN edited_answer END
        FROM {NEW.format("was bytea, question bytea, name text, is_revised bool")}
        WHERE stored.thread_id = thread AND stored.question = was""",
    ),
    (
        "orders",
        f"""UPDATE consistency_run AS stored SET work_order = new.work_order
        FROM {NEW.format("id bigint, work_order bytea")} WHERE stored.id = new.id""",
    ),
    (
        "effect_uses",
        f"""UPDATE consistency_effectuse AS stored SET position = new.position
        FROM {NEW.format("id bigint, position text")} WHERE stored.id = new.id""",
    ),
]
KEEP = f"""
INSERT INTO consistency_statemigration
    (thread_id, from_shape_id, to_shape_id, original, refs, backfill_id, fence)
SELECT new.*, %(backfill)s, coalesce(%(fence)s::bigint - 1, nextval('consistency_fence'))
FROM {NEW.format("from_shape bigint, to_shape bigint, original bytea, refs uuid[]")}
"""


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
    # The version of the thread's row that it was worked out from.
    stamp: str
    contents: Contents
    # What it replaces, to be kept. None if the state fits as it is.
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
        for part, statement in STATEMENTS:
            rows = [
                row | {"thread": each.thread}
                for each in rewrites
                for row in getattr(each.contents, part)
            ]
            if rows:
                await postgres.fetch(statement, rows=_json(rows))
        if kept := [_kept(each, each.original) for each in rewrites if each.original]:
            await postgres.fetch(KEEP, rows=_json(kept), backfill=backfill, fence=fence)
    return taken


async def _find_questions(rewrites: list[Rewrite]) -> None:
    """They are found by their bytes, which a change of key alters without changing the stamp."""
    wanted = {each.thread: each.contents.actions for each in rewrites if each.contents.actions}
    for row in await postgres.fetch(QUESTIONS, threads=list(wanted)) if wanted else ():
        for action in wanted[row.thread_id]:
            if payloads.are_same(action["was"], row.question):
                action["was"] = row.question


def _kept(rewrite: Rewrite, original: Contents) -> dict[str, Any]:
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
