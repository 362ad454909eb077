"""A thread in a bucket: immutable segments, and a head object that lists them.

A change uploads a segment and then replaces the head, provided that the head has not changed. A
segment's name holds the head's `life` and `revision`, so a sweep can tell from the head alone which
segments no writer will ever use.
"""

import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from urllib.parse import quote, unquote

from consistency.storage.objects.bucket import Bucket, back_off
from consistency.storage.objects.errors import CorruptObject, StoreUnavailable
from consistency.storage.objects.format import Segment, frame, unframe
from consistency.storage.objects.history import History

# This many segments of one level are merged into one of the next, which keeps the head small.
MERGED = 16
ATTEMPTS = 60
LONGEST_FOLDER = 700


@dataclass(frozen=True)
class LogHead:
    # A random id, new each time the thread is created, so that deleted segments are never reused.
    life: str
    revision: int = 0
    # The `versioned` version of the newest checkpoint.
    schema: int = 1
    # Each segment's name and merge level, oldest first.
    segments: list[tuple[str, int]] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.segments]


class LogAppend(NamedTuple):
    segment: Segment
    # If true, this segment replaces all earlier ones.
    is_whole: bool = False


class ThreadLog:
    """Not thread-safe. It caches segments, so that a second read fetches only the head."""

    def __init__(self, bucket: Bucket, thread_id: str) -> None:
        self.bucket, self.folder = bucket, quote(thread_id, safe="").replace(".", "%2E") + "/"
        if not 1 < len(self.folder) <= LONGEST_FOLDER:
            raise ValueError(f"A thread id takes 1 to {LONGEST_FOLDER - 1} bytes once URL-encoded.")
        self.head: LogHead | None = None
        self.history = History()
        self._etag: str | None = None
        self._segments: dict[str, Segment] = {}

    def read(self) -> History:
        head, etag = self._read_head()
        while missing := self._follow(head):
            # A merge, a prune or a deletion may have come in between.
            head, etag = self._read_head()
            if head and missing in head.names:
                raise CorruptObject(f"{self.bucket.url_of(self.folder + missing)} is missing.")
        self._etag = etag
        return self.history

    def change(self, plan: Callable[[History], LogAppend | None]) -> None:
        """`plan` is called again after each conflict, and raises if it no longer applies."""
        needs_sweep = False
        try:
            for attempt in range(ATTEMPTS):
                planned = plan(self.read())
                if planned is None:
                    return
                if self.head is None:
                    # Write an empty head first, since a segment's name needs the head's `life`.
                    self._swap(LogHead(uuid.uuid4().hex[:12]))
                if before := self.head:
                    is_done = self._commit(before, planned)
                    needs_sweep |= not is_done or self.head.names[:-1] != before.names
                    if is_done:
                        return
                back_off(attempt)
            raise StoreUnavailable(
                f"Gave up on {self.bucket.url_of(self.folder)} after {ATTEMPTS} conflicts in a row."
            )
        finally:
            if needs_sweep:
                with contextlib.suppress(StoreUnavailable):  # The next sweep will retry.
                    self.sweep()

    def rows(self) -> Segment:
        """The rows as last read, exactly as they were written."""
        return Segment.joined(self._segments.values())

    def delete(self) -> None:
        self.bucket.delete(self.folder + "head")
        self.sweep()

    def sweep(self) -> None:
        """Delete the segments that no head will ever list, such as those of a crashed writer."""
        names = [key.removeprefix(self.folder) for key in self.bucket.keys(self.folder)]
        # Read after listing, so that no listed segment has a newer `life`.
        head, _ = self._read_head()
        for name in set(names) - {"head", *(head.names if head else ())}:
            life, _, rest = name.partition("-")
            revision = rest.partition("-")[0]
            if revision.isdecimal() and not (
                head and life == head.life and int(revision) > head.revision
            ):
                self.bucket.delete(self.folder + name)

    def _commit(self, head: LogHead, change: LogAppend) -> bool:
        segment, level = change.segment, 0
        kept = [] if change.is_whole else head.segments
        while [each for _, each in kept[1 - MERGED :]] == [level] * (MERGED - 1):
            merged = [self._segments[name] for name, _ in kept[1 - MERGED :]]
            segment, level = Segment.joined([*merged, segment]), level + 1
            kept = kept[: 1 - MERGED]
        name = f"{head.life}-{head.revision + 1}-{uuid.uuid4().hex[:12]}"
        if not self.bucket.put(self.folder + name, frame(vars(segment))):
            return False
        schema = self.history.schema_after(change.segment)
        segments = [*kept, (name, level)]
        after = replace(head, revision=head.revision + 1, schema=schema, segments=segments)
        return self._swap(after, {name: segment})

    def _swap(self, head: LogHead, new: dict[str, Segment] | None = None) -> bool:
        if etag := self.bucket.put(self.folder + "head", frame(vars(head)), self._etag):
            self._segments |= new or {}
            self._follow(head)
            self._etag = etag
        return bool(etag)

    def _read_head(self) -> tuple[LogHead | None, str | None]:
        key = self.folder + "head"
        if found := self.bucket.get(key):
            return LogHead(**unframe(found[0], self.bucket.url_of(key))), found[1]
        return None, None

    def _follow(self, head: LogHead | None) -> str | None:
        """Bring `history` up to this head, or return the name of a segment that is gone."""
        names, known = head.names if head else [], self.head.names if self.head else []
        segments = {}
        for name in names:
            if name in self._segments:
                segments[name] = self._segments[name]
            elif found := self.bucket.get(self.folder + name):
                content = unframe(found[0], self.bucket.url_of(self.folder + name))
                segments[name] = Segment(**content)
            else:
                return name
        if names[: len(known)] != known:
            self.history, known = History(), []
        for name in names[len(known) :]:
            self.history.add(segments[name])
        self.head, self._segments = head, segments
        return None


def thread_ids(bucket: Bucket) -> list[str]:
    return [unquote(folder) for folder in bucket.folders()]
