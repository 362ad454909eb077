"""A stored checkpoint with its pending writes, and the interface of the places that store them."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from consistency.base.values.errors import UnreadableValue
from consistency.records.graph_schemas import GraphSchema
from consistency.storage.encoding.blobs import Pieces, unpack, unpack_each
from consistency.storage.encoding.records import CheckpointRecord

# Fetches a row's digests as one bytea, since the driver is slow to build UUID objects.
REFS = """CASE WHEN cardinality({0}.refs) = 0 THEN ''::bytea
    ELSE decode(translate({0}.refs::text, '{{-,}}', ''), 'hex') END"""
NO_LIMIT = 2**63 - 1
# Where a checkpoint comes in its thread: its fence, then its id.
Place = tuple[int, str]
END: Place = (NO_LIMIT, "")


class MissingRows(UnreadableValue):
    """A row refers to other rows that a later statement did not find."""

    def __init__(self) -> None:
        super().__init__("Cannot read a stored value: part of it is missing from the database.")


class Write(NamedTuple):
    # The first three fields are the order in which LangGraph applies writes.
    task_path: str
    task_id: str
    idx: int
    channel: str
    node: str
    pieces: Pieces
    fence: int
    run_id: str
    shape: int | None


class Source(Protocol):
    """Where steps are read from: Postgres, or a thread's history from an object store."""

    async def newest(
        self, thread: int, ns: str, limit: int, before: Place = END, as_of: int = NO_LIMIT
    ) -> list["Step"]: ...

    async def lineage(
        self,
        thread: int,
        ns: str,
        checkpoint_id: str,
        limit: int = 1,
        as_of: int = NO_LIMIT,
        *,
        or_hidden: bool = False,
    ) -> list["Step"]: ...

    async def place_of(self, thread: int, checkpoint_id: str) -> Place: ...

    async def namespaces(self, thread: int) -> list[str]: ...

    async def fetch_blobs(
        self, thread: int, values: Iterable[Pieces], blobs: dict[bytes, Pieces]
    ) -> None: ...

    async def schema_of(self, step: "Step") -> GraphSchema | None: ...


@dataclass
class Step:
    """A stored checkpoint with what its tasks wrote."""

    thread: int
    ns: str
    fence: int
    run_id: str
    shape: int | None
    parent_id: str
    record: CheckpointRecord
    writes: list[Write] = field(default_factory=list)
    # Other attempts' writes to the same slots. They apply again if `writes` are rolled back.
    overruled: list[Write] = field(default_factory=list)
    source: Source = field(kw_only=True, compare=False, repr=False)

    @property
    def place(self) -> Place:
        return self.fence, self.record.checkpoint_id


async def replay_path(
    thread: int, step: Step, channels: Iterable[str], as_of: int = NO_LIMIT
) -> AsyncIterator[tuple[Step, set[str]]]:
    """The ancestors that delta channels are rebuilt from, each with the channels that need it.

    A channel's path ends where it has a stored value, or had not been written yet.
    """
    unseeded, size = set(channels), 16
    page: list[Step] = []
    while unseeded and step.parent_id:
        if not page:
            page = await step.source.lineage(
                thread, step.ns, step.parent_id, size, as_of, or_hidden=True
            )
            size = min(size * 4, 1024)
        if not page:
            raise MissingRows
        step = page.pop(0)
        yield step, unseeded
        unseeded = unseeded & step.record.valueless


def blobs_in(rows: list[Any]) -> dict[bytes, Pieces]:
    found = unpack_each([row.data for row in rows], [row.refs for row in rows])
    return dict(zip([row.digest for row in rows], found, strict=True))


def from_rows(rows: list[Any], source: Source) -> list[Step]:
    """Each checkpoint's row is followed by those of its writes, in the order of their fences."""
    found: list[tuple[Step, dict[tuple[str, int], Write]]] = []
    for row in rows:
        if row.task_id is None:
            record = CheckpointRecord.unpack(row.checkpoint_id, row.data, row.refs)
            origin = row.fence, row.run_id, row.shape_id
            step = Step(row.thread_id, row.ns, *origin, row.parent_id, record, source=source)
            found.append((step, {}))
            continue
        step, writes = found[-1]
        (pieces,) = unpack(row.data, row.refs)
        place = row.task_path, row.task_id, row.idx
        write = Write(*place, row.channel, row.node, pieces, row.fence, row.run_id, row.shape_id)
        # A task's first result wins. For errors, questions and answers (idx < 0), the last wins.
        if earlier := writes.get((row.task_id, row.idx)):
            write, overruled = (write, earlier) if row.idx < 0 else (earlier, write)
            step.overruled.append(overruled)
        writes[row.task_id, row.idx] = write
    for step, writes in found:
        step.writes = sorted(writes.values())
    return [step for step, _ in found]
