"""The writes of a state migration: checkpoints replaced in place, and copies of the originals.

Each function takes its rows as a JSON array, so that one statement serves many threads.
"""

from consistency.base.connections import postgres

NEW = "json_to_recordset(%(rows)s::json) AS new(thread bigint, {})"
STEP = "ns text, checkpoint_id text, shape bigint, data bytea, refs uuid[]"
TASK = "task_id text, task_path text, idx int, node text, channel text, fence bigint, run_id text"
SAME_STEP = """(stored.thread_id, stored.ns, stored.checkpoint_id)
    = (new.thread, new.ns COLLATE "C", new.checkpoint_id COLLATE "C")"""
MOVE = f"""SET ns = new.new FROM {NEW.format("old text, new text")}
WHERE thread_id = thread AND ns = old"""
MOVES = f"UPDATE consistency_checkpoint {MOVE}", f"UPDATE consistency_pendingwrite {MOVE}"
ADD_BLOBS = f"""
INSERT INTO consistency_blob (thread_id, digest, data, refs)
SELECT * FROM {NEW.format("digest uuid, data bytea, refs uuid[]")} ON CONFLICT DO NOTHING
"""
REPLACE_CHECKPOINTS = f"""
WITH new AS (SELECT * FROM {NEW.format(STEP)}),
    writes AS (DELETE FROM consistency_pendingwrite AS stored USING new WHERE {SAME_STEP})
UPDATE consistency_checkpoint AS stored
SET shape_id = shape, data = new.data, refs = new.refs FROM new WHERE {SAME_STEP}
"""
ADD_WRITES = f"""
INSERT INTO consistency_pendingwrite (thread_id, ns, checkpoint_id, shape_id, data, refs,
    task_id, task_path, idx, node, channel, fence, run_id)
SELECT * FROM {NEW.format(f"{STEP}, {TASK}")}
"""
KEEP_ORIGINALS = f"""
INSERT INTO consistency_statemigration
    (thread_id, from_shape_id, to_shape_id, original, refs, backfill_id, fence)
SELECT new.*, %(backfill)s, coalesce(%(fence)s::bigint - 1, nextval('consistency_fence'))
FROM {NEW.format("from_shape bigint, to_shape bigint, original bytea, refs uuid[]")}
"""
SET_UNDONE = """
UPDATE consistency_statemigration SET undone_at = now() WHERE id = ANY(%(ids)s::bigint[])
"""


async def move_namespaces(rows_json: str) -> None:
    for statement in MOVES:
        await postgres.fetch(statement, rows=rows_json)


async def add_blobs(rows_json: str) -> None:
    await postgres.fetch(ADD_BLOBS, rows=rows_json)


async def replace_checkpoints(rows_json: str) -> None:
    """This also deletes their pending writes."""
    await postgres.fetch(REPLACE_CHECKPOINTS, rows=rows_json)


async def add_writes(rows_json: str) -> None:
    await postgres.fetch(ADD_WRITES, rows=rows_json)


async def keep_originals(rows_json: str, backfill: int | None, fence: int | None) -> None:
    await postgres.fetch(KEEP_ORIGINALS, rows=rows_json, backfill=backfill, fence=fence)


async def set_undone(migrations: list[int]) -> None:
    await postgres.fetch(SET_UNDONE, ids=migrations)
