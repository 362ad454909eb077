"""A LangGraph checkpoint in its stored form, and back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, cast

from langgraph.checkpoint.base import ChannelVersions, Checkpoint
from langgraph.constants import END, START

from consistency.base.langgraph_internals.names import (
    DELTA_COUNTERS,
    ERROR,
    INTERRUPT,
    RETURN,
    TASKS,
    DeltaSnapshot,
    TranscriptRef,
    TranscriptWrite,
)
from consistency.base.values.codec import decode, encode
from consistency.base.values.errors import UnreadableValue, UnstorableValue
from consistency.storage.encoding.blobs import BlobSplitter, Packed, Pieces, join, pack, unpack

Blobs = Mapping[bytes, Pieces]


class UnstorableField(ValueError):
    """Says which node and field hold an `UnstorableValue`."""


@dataclass(frozen=True)
class StoredValue:
    """A channel's value. Delta snapshots and transcripts are stored as the values they hold."""

    pieces: Pieces
    is_snapshot: bool = False
    transcript: TranscriptRef | None = None

    def load(self, channel: str, blobs: Blobs) -> Any:
        value = read_field(channel, join(self.pieces, blobs))
        return DeltaSnapshot(value) if self.is_snapshot else value


@dataclass(frozen=True)
class CheckpointRecord:
    """Each record lists all its channels, so none depends on the checkpoints before it."""

    checkpoint_id: str
    # LangGraph's own bookkeeping: the checkpoint without its id and values.
    progress: dict[str, Any]
    metadata: dict[str, Any]
    values: dict[str, StoredValue]

    @property
    def has_transcript(self) -> bool:
        return any(value.transcript for value in self.values.values())

    @property
    def valueless(self) -> set[str]:
        """Channels that have been written but hold nothing here: emptied, or kept as deltas."""
        return set(self.progress["channel_versions"]) - self.values.keys()

    @property
    def deltas(self) -> set[str]:
        """The delta channels that have no snapshot here."""
        return self.valueless & set(self.metadata.get(DELTA_COUNTERS, ()))

    def pack(self) -> Packed:
        channels = [
            [channel, value.is_snapshot, value.transcript and list(value.transcript)]
            for channel, value in self.values.items()
        ]
        header = encode([self.progress, self.metadata, channels])
        return pack([[header], *(value.pieces for value in self.values.values())])

    @classmethod
    def unpack(cls, checkpoint_id: str, data: bytes, refs: bytes) -> Self:
        (header,), *all_pieces = unpack(data, refs)
        progress, metadata, channels = decode(header)
        values = {
            channel: StoredValue(pieces, is_snapshot, transcript and TranscriptRef(*transcript))
            for (channel, is_snapshot, transcript), pieces in zip(channels, all_pieces, strict=True)
        }
        return cls(checkpoint_id, progress, metadata, values)

    def load(self, blobs: Blobs) -> Checkpoint:
        values = {
            channel: value.transcript or value.load(channel, blobs)
            for channel, value in self.values.items()
        }
        # LangGraph changes the versions in place, and this record is kept to compare with.
        seen = self.progress["versions_seen"]
        own = {
            "channel_versions": dict(self.progress["channel_versions"]),
            "versions_seen": {node: dict(versions) for node, versions in seen.items()},
        }
        return cast(
            Checkpoint, {**self.progress, **own, "id": self.checkpoint_id, "channel_values": values}
        )


@dataclass
class ThreadMemory:
    """A checkpointer's cache of one thread, which saves repeated reads and writes."""

    stored: set[bytes] = field(default_factory=set)
    # By namespace, the record last read or written.
    heads: dict[str, CheckpointRecord] = field(default_factory=dict)
    # LangGraph passes only a transcript's new entries, so the earlier ones are kept here.
    transcripts: dict[TranscriptRef, tuple[str, StoredValue]] = field(default_factory=dict)
    transcript_blobs: dict[bytes, Pieces] = field(default_factory=dict)

    def note_transcripts(self, record: CheckpointRecord) -> None:
        """The record's blobs must all be in `transcript_blobs` already."""
        for channel, value in record.values.items():
            if value.transcript:
                self.transcripts[value.transcript] = channel, value


def make_record(
    checkpoint: Checkpoint,
    metadata: dict[str, Any],
    new_versions: ChannelVersions,
    parent: CheckpointRecord | None,
    splitter: BlobSplitter,
    memory: ThreadMemory,
) -> CheckpointRecord:
    """Encode the channels that changed, and take the others from the parent."""
    inherited = parent.values if parent else {}
    parent_versions = parent.progress["channel_versions"] if parent else {}
    values = {}
    for channel, version in checkpoint["channel_versions"].items():
        is_unchanged = channel not in new_versions and parent_versions.get(channel) == version
        if is_unchanged and channel in inherited:
            values[channel] = inherited[channel]
        elif channel in checkpoint["channel_values"]:
            value = checkpoint["channel_values"][channel]
            values[channel] = _store(channel, value, inherited.get(channel), splitter, memory)
    progress = {
        key: value for key, value in checkpoint.items() if key not in ("id", "channel_values")
    }
    return CheckpointRecord(checkpoint["id"], progress, metadata, values)


def _store(
    channel: str,
    value: Any,
    before: StoredValue | None,
    splitter: BlobSplitter,
    memory: ThreadMemory,
) -> StoredValue:
    if isinstance(value, DeltaSnapshot):
        return StoredValue(splitter.cut(write_field(channel, value.value)), is_snapshot=True)
    if isinstance(value, TranscriptRef):
        # Only a copied checkpoint has a bare reference, and its original has just been read.
        return memory.transcripts[value][1]
    if isinstance(value, TranscriptWrite):
        kept = (
            before.load(channel, memory.transcript_blobs)[: value.base]
            if before and value.base
            else []
        )
        messages = kept + [entry.value for entry in value.entries]
        if len(messages) != value.head:
            raise ValueError(f"The transcript in {channel!r} does not continue the stored one.")
        ref = TranscriptRef(value.transcript_id, value.head)
        return StoredValue(splitter.cut(write_field(channel, messages)), transcript=ref)
    return StoredValue(splitter.cut(write_field(channel, value)))


def write_field(channel: str, value: Any) -> bytes:
    if channel == ERROR and isinstance(value, BaseException):
        value = repr(value).encode(errors="backslashreplace").decode()
    try:
        return encode(value)
    except UnstorableValue as error:
        raise UnstorableField(f"{_field_name(channel)}: {error}") from None


def read_field(channel: str, data: bytes) -> Any:
    try:
        return decode(data)
    except UnreadableValue as error:
        raise UnreadableValue(f"In {_field_name(channel)}: {error}") from None


def _field_name(channel: str) -> str:
    return {
        START: "the input",
        RETURN: "the result",
        END: "the result",
        INTERRUPT: "the question",
        TASKS: "the argument of a Send",
    }.get(channel, f"field {channel!r}")
