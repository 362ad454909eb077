"""Blobs that were read lately, so that reading a thread again fetches only what is new in it.

A digest always stands for the same bytes, and only a row that was just read from Postgres leads
here, so nothing is ever out of date. Writers go to Postgres: they must know which blobs it has.
"""

from collections.abc import Iterable

from cachetools import LRUCache

from consistency.base.connections.loops import per_loop
from consistency.storage.checkpoints import queries
from consistency.storage.encoding.blobs import Pieces, join, roots_of

MOST_BYTES = 32 * 2**20
# So that one thread does not push out all the others.
LARGEST = MOST_BYTES // 8
BYTES_PER_ENTRY = 400


async def fetch_blobs(thread: int, values: Iterable[Pieces], blobs: dict[bytes, Pieces]) -> None:
    """Like `steps.fetch_blobs`, but each blob comes with those inside it joined in."""
    kept = _kept()
    missing: Pieces = []
    for digest in roots_of(values):
        if content := kept.get((thread, digest)):
            blobs[digest] = [content]
        else:
            missing.append(digest)
    fetched: dict[bytes, Pieces] = {}
    await queries.fetch_blobs(thread, [missing], fetched)
    for digest in missing:
        content = join([digest], fetched)
        blobs[digest] = [content]
        if len(content) <= LARGEST:
            kept[thread, digest] = content


@per_loop
def _kept() -> LRUCache[tuple[int, bytes], bytes]:
    return LRUCache(MOST_BYTES, getsizeof=lambda content: len(content) + BYTES_PER_ENTRY)
