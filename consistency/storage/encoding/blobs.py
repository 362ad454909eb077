"""Splits encoded values into pieces, so that a thread never stores the same content twice.

Joining the pieces always gives back the bytes, so the cuts affect only how much is shared. Cuts
follow the value's structure. Long strings and large items become blobs, named by their hash. A
list's items are grouped by eights into a tree whose full branches never change. So a list that grew
costs only its new items, and reading descends a tree of logarithmic depth.
"""

import hashlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgpack

from consistency.base import payloads

# Below this size a blob's row and index entry would cost more than sharing saves.
SMALLEST_BLOB = 128
SMALLEST_CUT = 256
GROUP = 8
DEEPEST_CUT = 12

ARRAY_MARKERS = {*range(0x90, 0xA0), 0xDC, 0xDD}
MAP_MARKERS = {*range(0x80, 0x90), 0xDE, 0xDF}
EXTENSION_HEADER_SIZES = {0xC7: 3, 0xC8: 4, 0xC9: 6}


class Digest(bytes):
    """A piece that refers to a blob by its hash."""

    __slots__ = ()


Pieces = list[bytes]


class Packed(NamedTuple):
    """A row's two columns. In `data`, each None stands for the next digest in `refs`."""

    data: bytes
    refs: list[bytes]


def pack(values: Iterable[Pieces]) -> Packed:
    refs: list[bytes] = []
    layout = []
    for pieces in values:
        refs += [piece for piece in pieces if type(piece) is Digest]
        layout.append([None if type(piece) is Digest else piece for piece in pieces])
    return Packed(payloads.dump(layout), refs)


def unpack(data: bytes, refs: bytes) -> list[Pieces]:
    """The reverse of `pack`, given the digests joined together."""
    return _filled(payloads.load(data), refs)


def unpack_each(data: Sequence[bytes], refs: Iterable[bytes]) -> list[Pieces]:
    """For rows that hold one value each, as blobs do."""
    return _filled([pieces for (pieces,) in payloads.load_all(data)], b"".join(refs))


def _filled(layout: list[list[bytes | None]], refs: bytes) -> list[Pieces]:
    digests = iter([Digest(refs[start : start + 16]) for start in range(0, len(refs), 16)])
    return [[next(digests) if piece is None else piece for piece in pieces] for pieces in layout]


def roots_of(values: Iterable[Pieces]) -> set[bytes]:
    """The blobs that these values refer to directly."""
    return {piece for pieces in values for piece in pieces if type(piece) is Digest}


def join(pieces: Pieces, blobs: Mapping[bytes, Pieces]) -> bytes:
    parts: list[bytes] = []

    def collect(pieces: Pieces) -> None:
        for piece in pieces:
            if type(piece) is Digest:
                collect(blobs[piece])
            else:
                parts.append(piece)

    collect(pieces)
    return b"".join(parts)


class BlobSplitter:
    """Cuts the values of one write, and collects the blobs that the thread does not have yet."""

    def __init__(self, stored: Container[bytes]) -> None:
        self._stored = stored
        self.new_blobs: dict[bytes, Pieces] = {}

    def cut(self, data: bytes) -> Pieces:
        if len(data) < SMALLEST_CUT:
            return [data]
        is_container = data[0] in ARRAY_MARKERS or data[0] in MAP_MARKERS
        return self._parts(data, 0) if is_container else self._items(data, [0, len(data)], 0)

    def _parts(self, data: bytes, depth: int) -> Pieces:
        """Split one value into its header and its items."""
        edges = _item_edges(data) if len(data) >= SMALLEST_CUT and depth < DEEPEST_CUT else None
        if edges is None:
            return [data]
        pieces = [data[: edges[0]]]
        for first, size in _full_groups(len(edges) - 1):
            pieces += self._items(data, edges[first : first + size + 1], depth + 1)
        return _merged(pieces)

    def _items(self, data: bytes, edges: Sequence[int], depth: int) -> Pieces:
        """Store one item, or one full group of items, as a blob if it is large enough."""
        content = memoryview(data)[edges[0] : edges[-1]]
        if len(content) < SMALLEST_BLOB:
            return [bytes(content)]
        digest = Digest(hashlib.sha256(content).digest()[:16])
        if digest in self._stored or digest in self.new_blobs:
            return [digest]
        count = len(edges) - 1
        if count == 1:
            pieces = self._parts(bytes(content), depth)
        elif len(content) < SMALLEST_CUT * GROUP and len(content) < count * 16:
            pieces = [bytes(content)]  # Small items such as numbers: one blob is enough.
        else:
            size = count // GROUP
            groups = (edges[first : first + size + 1] for first in range(0, count, size))
            pieces = _merged(piece for group in groups for piece in self._items(data, group, depth))
        if sum(map(len, pieces)) < SMALLEST_BLOB:
            return pieces
        self.new_blobs[digest] = pieces
        return [digest]


def _full_groups(count: int) -> Iterator[tuple[int, int]]:
    """Start and size of the largest groups that fill `count` items: 75 is 64, 8, 1, 1, 1."""
    size, first = 1, 0
    while size * GROUP <= count:
        size *= GROUP
    while first < count:
        while first + size > count:
            size //= GROUP
        yield first, size
        first += size


def _item_edges(data: bytes) -> list[int] | None:
    """Where the items of a msgpack array or map, also one inside an extension, begin and end."""
    start = EXTENSION_HEADER_SIZES.get(data[0], 0)
    if data[start] not in ARRAY_MARKERS and data[start] not in MAP_MARKERS:
        return None
    reader = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
    reader.feed(memoryview(data)[start:])
    try:
        is_map = data[start] in MAP_MARKERS
        count = 2 * reader.read_map_header() if is_map else reader.read_array_header()
        edges = [start + reader.tell()]
        for _ in range(count):
            reader.skip()
            edges.append(start + reader.tell())
    except (msgpack.UnpackException, ValueError):
        return None  # An extension that holds raw bytes.
    return edges if edges[-1] == len(data) else None


def _merged(pieces: Iterable[bytes]) -> Pieces:
    merged: Pieces = []
    for piece in pieces:
        if merged and type(piece) is not Digest and type(merged[-1]) is not Digest:
            merged[-1] += piece
        else:
            merged.append(piece)
    return merged
