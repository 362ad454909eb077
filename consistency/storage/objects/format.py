"""The bytes of heads, segments and export files. See docs/reference/object-store.md."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from consistency.base import payloads
from consistency.base.values.errors import UnreadableValue
from consistency.storage.encoding.blobs import BlobSplitter, Packed, pack
from consistency.storage.encoding.steps import Step, Write
from consistency.storage.objects.errors import CorruptObject

MAGIC, FORMAT = b"INTERLOCK", 1
# The magic, the format's version, and the payload's length and SHA-256.
HEADER = struct.Struct(">9sHQ32s")

Row = dict[str, Any]


def frame(content: Row) -> bytes:
    payload = payloads.dump(content)
    return HEADER.pack(MAGIC, FORMAT, len(payload), hashlib.sha256(payload).digest()) + payload


def unframe(data: bytes, name: str) -> Row:
    if not data.startswith(MAGIC[: len(data)]):
        raise CorruptObject(f"{name} was not written by Interlock.")
    if len(data) < HEADER.size:
        raise CorruptObject(f"{name} is truncated.")
    _, version, size, digest = HEADER.unpack_from(data)
    payload = data[HEADER.size :]
    if version != FORMAT:
        raise UnreadableValue(f"{name} is in format {version}, which this release cannot read.")
    if len(payload) < size:
        raise CorruptObject(f"{name} is truncated: it has {len(payload)} of {size} bytes.")
    if hashlib.sha256(payload).digest() != digest:
        raise CorruptObject(f"{name} is corrupt: its checksum does not match.")
    content: Row = payloads.load(payload)
    return content


@dataclass
class Segment:
    """Rows of the checkpoint tables, without the thread column.

    `data` is not encrypted, since the segment is encrypted whole. `refs` are joined digests.
    """

    checkpoints: list[Row] = field(default_factory=list)
    writes: list[Row] = field(default_factory=list)
    blobs: list[Row] = field(default_factory=list)
    shapes: list[Row] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @classmethod
    def joined(cls, segments: Iterable[Self]) -> Self:
        whole = cls()
        for segment in segments:
            for table, rows in vars(segment).items():
                getattr(whole, table).extend(rows)
        return whole

    def add_step(self, step: Step) -> None:
        record = step.record
        self.checkpoints.append(
            {
                "ns": step.ns,
                "checkpoint_id": record.checkpoint_id,
                "parent_id": step.parent_id,
                "source": record.metadata.get("source", ""),
                "fence": step.fence,
                "run_id": step.run_id,
                "shape_id": step.shape,
                "is_hidden": False,
                "created_at": record.progress["ts"],
                **_columns(record.pack()),
            }
        )
        self.add_writes(step.ns, record.checkpoint_id, [*step.writes, *step.overruled])

    def add_writes(self, ns: str, checkpoint_id: str, writes: Iterable[Write]) -> None:
        for write in writes:
            row: Row = write._asdict() | {"ns": ns, "checkpoint_id": checkpoint_id}
            row["shape_id"] = row.pop("shape")
            del row["pieces"]
            self.writes.append(row | _columns(pack([write.pieces])))

    def add_blobs(self, splitter: BlobSplitter) -> None:
        for digest, pieces in splitter.new_blobs.items():
            self.blobs.append({"digest": bytes(digest), **_columns(pack([pieces]))})


def _columns(packed: Packed) -> Row:
    return {"data": payloads.unseal(packed.data), "refs": b"".join(map(bytes, packed.refs))}


def digests_in(refs: bytes) -> list[bytes]:
    return [refs[start : start + 16] for start in range(0, len(refs), 16)]
