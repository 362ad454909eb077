"""A cache of blobs, so that reading a thread again fetches only what is new in it.

An entry is never out of date: a digest always stands for the same bytes, and the digests come from
rows just read from Postgres. Writers skip the cache, as they must know what Postgres has.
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
    """Like `queries.fetch_blobs`, but each blob comes with its nested blobs joined in."""
    cache = _cache()
    missing: Pieces = []
    for digest in roots_of(values):
        if content := cache.get((thread, digest)):
            blobs[digest] = [content]
        else:
            missing.append(digest)
    fetched: dict[bytes, Pieces] = {}
    await queries.fetch_blobs(thread, [missing], fetched)
    for digest in missing:
        content = join([digest], fetched)
        blobs[digest] = [content]
        if len(content) <= LARGEST:
            cache[thread, digest] = content


@per_loop
def _cache() -> LRUCache[tuple[int, bytes], bytes]:
    return LRUCache(MOST_BYTES, getsizeof=lambda content: len(content) + BYTES_PER_ENTRY)
