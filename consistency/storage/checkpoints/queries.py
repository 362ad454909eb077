"""The statements that read checkpoints, their pending writes and their blobs.

Reading an archived thread first downloads its archive from the object store and restores it.
"""

import json
import sys
from collections.abc import Iterable
from typing import Any, cast

from consistency.base.connections import postgres
from consistency.records.graph_schemas import GraphSchema, load_schema
from consistency.storage.archives.restoring import restore
from consistency.storage.encoding.blobs import Digest, Pieces
from consistency.storage.encoding.steps import (
    END,
    NO_LIMIT,
    REFS,
    MissingRows,
    Place,
    Source,
    Step,
    blobs_in,
    from_rows,
)

# If a thread that is `asked` for is archived, it gets a row of nulls. The same statement that finds
# no checkpoints thus says why, and no reader can mistake the thread for an empty one.
WITH_WRITES = f"""
SELECT * FROM (
SELECT chosen.thread_id, chosen.ns, chosen.checkpoint_id, chosen.parent_id, chosen.position, part.*
FROM chosen, LATERAL (
    SELECT NULL AS task_id, NULL AS task_path, NULL::int AS idx, NULL AS channel, NULL AS node,
        chosen.fence, chosen.run_id, chosen.shape_id, chosen.data,
        {REFS.format("chosen")} AS refs
    UNION ALL
    SELECT task_id, task_path, idx, channel, node, fence, run_id, shape_id, data,
        {REFS.format("write")}
    FROM consistency_pendingwrite AS write
    WHERE thread_id = chosen.thread_id AND ns = chosen.ns AND checkpoint_id = chosen.checkpoint_id
        AND fence <= %(as_of)s
) AS part
UNION ALL
SELECT id{", NULL" * 14} FROM consistency_thread WHERE id = {{asked}} AND archive IS NOT NULL
) AS found ORDER BY position, task_id IS NOT NULL, fence
"""
OF_ONE = WITH_WRITES.replace("{asked}", "%(thread)s")
OF_MANY = WITH_WRITES.replace("{asked}", "ANY(%(threads)s::bigint[])")
NEWEST = f"""
WITH chosen AS (
    SELECT *, row_number() OVER (ORDER BY fence DESC, checkpoint_id DESC) AS position
    FROM consistency_checkpoint
    WHERE thread_id = %(thread)s AND ns = %(ns)s AND NOT is_hidden
        AND (fence, checkpoint_id) < (%(before_fence)s::bigint, %(before_id)s)
    ORDER BY fence DESC, checkpoint_id DESC LIMIT %(limit)s
) {OF_ONE}"""
HEADS = f"""
WITH chosen AS (
    SELECT head.*, position
    FROM unnest(%(threads)s::bigint[]) WITH ORDINALITY AS wanted(id, position),
    LATERAL (
        SELECT * FROM consistency_checkpoint
        WHERE thread_id = wanted.id AND ns = '' AND NOT is_hidden
        ORDER BY fence DESC, checkpoint_id DESC LIMIT 1
    ) AS head
) {OF_MANY}"""
INNER_HEADS = f"""
WITH chosen AS (
    SELECT inner_head.*, row_number() OVER () AS position
    FROM unnest(%(threads)s::bigint[], %(fences)s::bigint[], %(ids)s::text[])
        AS head(id, fence, at),
    LATERAL (
        SELECT DISTINCT ON (ns) * FROM consistency_checkpoint
        WHERE thread_id = head.id AND ns > '' AND (fence, checkpoint_id) > (head.fence, head.at)
        ORDER BY ns DESC, fence DESC, checkpoint_id DESC
    ) AS inner_head
) {OF_MANY}"""
LINEAGES = f"""
WITH RECURSIVE walk AS (
    SELECT first.*, 1 AS depth
    FROM unnest(%(threads)s::bigint[], %(namespaces)s::text[], %(ids)s::text[])
        AS start(id, ns, at),
    LATERAL (
        SELECT * FROM consistency_checkpoint
        WHERE thread_id = start.id AND ns = start.ns AND checkpoint_id = start.at
            AND fence <= %(as_of)s AND (%(or_hidden)s OR NOT is_hidden) OFFSET 0
    ) AS first
    UNION ALL
    SELECT parent.*, depth + 1 FROM walk, LATERAL (
        SELECT * FROM consistency_checkpoint
        WHERE thread_id = walk.thread_id AND ns = walk.ns AND checkpoint_id = walk.parent_id
        OFFSET 0
    ) AS parent
    WHERE depth < %(limit)s
), chosen AS (SELECT *, row_number() OVER (ORDER BY depth) AS position FROM walk) {OF_MANY}"""
# This searches every namespace, since a replayed subgraph asks for what came before its parent's
# checkpoint. A deleted checkpoint is placed by its id.
PLACE = """
SELECT fence, checkpoint_id FROM consistency_checkpoint
WHERE thread_id = %(thread)s AND checkpoint_id >= %(checkpoint_id)s ORDER BY checkpoint_id LIMIT 1
"""
NAMESPACES = """
SELECT DISTINCT ns, thread_id FROM consistency_checkpoint WHERE thread_id = %(thread)s
UNION ALL SELECT NULL, id FROM consistency_thread WHERE id = %(thread)s AND archive IS NOT NULL
"""
BLOB_TREES = f"""
WITH RECURSIVE tree(digest) AS (
    SELECT json_array_elements_text(%(roots)s::json)::uuid
    UNION
    SELECT child FROM tree, LATERAL (
        SELECT unnest(refs) AS child FROM consistency_blob
        WHERE thread_id = %(thread)s AND digest = tree.digest
    ) AS children
)
SELECT uuid_send(tree.digest) AS digest, blob.data, {REFS.format("blob")} AS refs
FROM tree, LATERAL (
    SELECT data, refs FROM consistency_blob
    WHERE thread_id = %(thread)s AND digest = tree.digest OFFSET 0
) AS blob
"""


POSTGRES = cast(Source, sys.modules[__name__])


async def newest(
    thread: int, ns: str, limit: int, before: Place = END, as_of: int = NO_LIMIT
) -> list[Step]:
    """`as_of` is a fence: what later attempts stored is left out."""
    fence, checkpoint_id = min(before, (as_of + 1, ""))
    place = {"before_fence": fence, "before_id": checkpoint_id}
    return await _read(NEWEST, thread=thread, ns=ns, limit=limit, as_of=as_of, **place)


async def heads(threads: list[int]) -> list[Step]:
    return await _read(HEADS, threads=threads, as_of=NO_LIMIT)


async def inner_heads(outer: list[Step]) -> list[Step]:
    """The latest step of each subgraph that has stored one since its thread's latest step."""
    return await _read(
        INNER_HEADS,
        threads=[head.thread for head in outer],
        fences=[head.fence for head in outer],
        ids=[head.record.checkpoint_id for head in outer],
        as_of=NO_LIMIT,
    )


async def lineage(
    thread: int,
    ns: str,
    checkpoint_id: str,
    limit: int = 1,
    as_of: int = NO_LIMIT,
    *,
    or_hidden: bool = False,
) -> list[Step]:
    """A checkpoint, then its parent, and so on."""
    return await lineages([(thread, ns, checkpoint_id)], limit, as_of, or_hidden=or_hidden)


async def lineages(
    starts: list[tuple[int, str, str]], limit: int, as_of: int = NO_LIMIT, *, or_hidden: bool
) -> list[Step]:
    threads, namespaces, ids = map(list, zip(*starts, strict=True))
    places = {"threads": threads, "namespaces": namespaces, "ids": ids}
    return await _read(LINEAGES, limit=limit, as_of=as_of, or_hidden=or_hidden, **places)


async def place_of(thread: int, checkpoint_id: str) -> Place:
    row = await postgres.fetch_one(PLACE, thread=thread, checkpoint_id=checkpoint_id)
    if row is None and await newest(thread, "", 1):  # `newest` may have restored an archive.
        row = await postgres.fetch_one(PLACE, thread=thread, checkpoint_id=checkpoint_id)
    return (row.fence, row.checkpoint_id) if row else END


async def schema_of(step: Step) -> GraphSchema | None:
    return await load_schema(step.shape) if step.shape else None


async def namespaces(thread: int) -> list[str]:
    return [row.ns for row in await _fetch(NAMESPACES, thread=thread)]


async def fetch_blobs(thread: int, values: Iterable[Pieces], blobs: dict[bytes, Pieces]) -> None:
    """Add to `blobs` whatever `values` need and it lacks."""
    roots = set()
    seen = set()
    unvisited = list(values)
    while unvisited:
        for piece in unvisited.pop():
            if type(piece) is Digest and piece not in seen:
                seen.add(piece)
                if piece in blobs:
                    unvisited.append(blobs[piece])
                else:
                    roots.add(piece)
    if roots:
        rows = await postgres.fetch(
            BLOB_TREES, thread=thread, roots=json.dumps([digest.hex() for digest in roots])
        )
        blobs.update(blobs_in(rows))
        # One statement sees whole trees, so only a root can have been deleted meanwhile.
        if not roots <= blobs.keys():
            raise MissingRows


async def _read(statement: str, **params: Any) -> list[Step]:
    return from_rows(await _fetch(statement, **params), POSTGRES)


async def _fetch(statement: str, **params: Any) -> list[Any]:
    while True:
        rows = await postgres.fetch(statement, **params)
        archived = [row.thread_id for row in rows if row.ns is None]
        if not archived:
            return rows
        for thread in archived:
            await restore(thread)
