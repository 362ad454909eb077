"""Reading the latest states of many threads, with statements that the threads share."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from consistency.base.connections import postgres
from consistency.base.values.errors import UnreadableValue
from consistency.storage.checkpoints import queries
from consistency.storage.encoding import steps
from consistency.storage.encoding.blobs import Pieces, join, roots_of
from consistency.storage.encoding.steps import Step

BLOB_TREES = f"""
SELECT key::bigint AS thread, found.* FROM json_each(%(roots)s::json), LATERAL (
    {queries.BLOB_TREES.replace("%(thread)s", "key::bigint").replace("%(roots)s", "value")}
) AS found
"""

# A field's name, with its value or something that was written to it.
Stored = tuple[str, Pieces]


async def encoded_fields(threads: list[int]) -> AsyncIterator[tuple[int, str, bytes]]:
    """Yield thread, field and value, also of running subgraphs. Unreadable values are left out."""
    heads = await queries.heads(threads)
    latest = heads + await queries.inner_heads(heads)
    stored: dict[int, list[Stored]] = {thread: [] for thread in threads}
    for step in latest:
        stored[step.thread] += _fields_of(step)
    async for step, channels in _replay_paths(latest):
        stored[step.thread] += [each for each in _fields_of(step) if each[0] in channels]
    for thread, rows in (await _blob_rows(stored)).items():
        for name, data in _joined(stored[thread], rows):
            yield thread, name, data


def _fields_of(step: Step) -> list[Stored]:
    values = [(name, value.pieces) for name, value in step.record.values.items()]
    return values + [(write.channel, write.pieces) for write in step.writes]


async def _replay_paths(latest: list[Step]) -> AsyncIterator[tuple[Step, set[str]]]:
    """As `steps.replay_path`, but for many threads in each statement."""
    paths = [(step, step.record.deltas) for step in latest]
    size = 16
    while paths := [(step, channels) for step, channels in paths if channels and step.parent_id]:
        parents = [(step.thread, step.ns, step.parent_id) for step, _ in paths]
        found = await queries.lineages(parents, size, or_hidden=True)
        ancestors = {(step.thread, step.ns, step.record.checkpoint_id): step for step in found}
        unfinished = []
        for start, channels in paths:
            step = start
            while channels and (parent := ancestors.get((step.thread, step.ns, step.parent_id))):
                yield parent, channels
                step, channels = parent, channels & parent.record.valueless
            if step is not start:  # Otherwise the parent has been deleted meanwhile.
                unfinished.append((step, channels))
        paths, size = unfinished, min(size * 4, 256)


async def _blob_rows(stored: dict[int, list[Stored]]) -> dict[int, list[Any]]:
    """The rows stay packed, so that a damaged blob spoils only its own thread."""
    roots = {
        thread: [digest.hex() for digest in roots_of(pieces for _, pieces in fields)]
        for thread, fields in stored.items()
    }
    by_thread: dict[int, list[Any]] = {thread: [] for thread in stored}
    if any(roots.values()):
        for row in await postgres.fetch(BLOB_TREES, roots=json.dumps(roots)):
            by_thread[row.thread].append(row)
    return by_thread


def _joined(fields: list[Stored], blob_rows: list[Any]) -> Iterator[tuple[str, bytes]]:
    blobs: dict[bytes, Pieces] = {}
    with contextlib.suppress(UnreadableValue):
        blobs = steps.blobs_in(blob_rows)
    for name, pieces in fields:
        with contextlib.suppress(KeyError):  # A blob is damaged, or has gone.
            yield name, join(pieces, blobs)
