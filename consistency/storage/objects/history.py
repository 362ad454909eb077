"""One thread's rows in memory, with the same queries as the checkpoint tables in Postgres."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

from consistency.records.graph_schemas import GraphSchema
from consistency.storage.encoding import steps
from consistency.storage.encoding.blobs import Pieces, roots_of
from consistency.storage.encoding.steps import END, NO_LIMIT, Place, Step
from consistency.storage.objects.errors import CorruptObject
from consistency.storage.objects.format import Row, Segment, digests_in

# A namespace and a checkpoint's id.
Key = tuple[str, str]


class History:
    """A `Source` that ignores `thread`, since it holds one, and `as_of`, since it keeps no past."""

    def __init__(self, *segments: Segment) -> None:
        self.checkpoints: dict[Key, Row] = {}
        self.writes: defaultdict[Key, dict[tuple[str, int, int], Row]] = defaultdict(dict)
        self.blobs: dict[bytes, Row] = {}
        self.shapes: dict[int, GraphSchema] = {}
        # The schema to assume for rows that name none.
        self.unrecorded: GraphSchema | None = None
        self.top_fence = 0
        self._heads: dict[str, Row] = {}
        for segment in segments:
            self.add(segment)

    def add(self, segment: Segment) -> None:
        for row in segment.checkpoints:
            self.checkpoints[key_of(row)] = row
            head = self._heads.get(row["ns"])
            if not row["is_hidden"] and (head is None or place_of(row) > place_of(head)):
                self._heads[row["ns"]] = row
        for row in segment.writes:
            self.writes[key_of(row)][row["task_id"], row["idx"], row["fence"]] = row
        fences = [row["fence"] for row in (*segment.checkpoints, *segment.writes)]
        self.top_fence = max([self.top_fence, *fences])
        self.blobs.update((row["digest"], row) for row in segment.blobs)
        self.shapes.update((row["id"], GraphSchema(**row)) for row in segment.shapes)

    def whole(self) -> Segment:
        writes = [row for rows in self.writes.values() for row in rows.values()]
        return self.only(list(self.checkpoints.values()), writes)

    def only(self, checkpoints: list[Row], writes: list[Row]) -> Segment:
        """These rows, with just the blobs and schemas that they use."""
        rows = [*checkpoints, *writes]
        used = self._trees(digest for row in rows for digest in digests_in(row["refs"]))
        shapes = {row["shape_id"] for row in rows}
        described = [schema_row(schema) for schema in self.shapes.values() if schema.id in shapes]
        return Segment(checkpoints, writes, list(used), described)

    def head_id(self, ns: str = "") -> str:
        return str(self._heads[ns]["checkpoint_id"]) if ns in self._heads else ""

    def step(self, ns: str, checkpoint_id: str) -> Step | None:
        """Also finds a hidden checkpoint."""
        row = self.checkpoints.get((ns, checkpoint_id))
        return self._step(row) if row else None

    def ancestry(self, ns: str, checkpoint_id: str) -> Iterator[Step]:
        while step := self.step(ns, checkpoint_id):
            yield step
            checkpoint_id = step.parent_id

    def children(self, ns: str, checkpoint_id: str) -> Iterator[Step]:
        for row in self.checkpoints.values():
            if (row["ns"], row["parent_id"]) == (ns, checkpoint_id):
                yield self._step(row)

    def head_schema(self) -> GraphSchema | None:
        return self.shapes.get(self._heads[""]["shape_id"]) if "" in self._heads else None

    def schema_after(self, segment: Segment) -> int:
        """The version of the thread's state, once it has this segment too."""
        roots = [row for row in segment.checkpoints if not row["ns"]]
        shapes = self.shapes | {row["id"]: GraphSchema(**row) for row in segment.shapes}
        schema = shapes.get(max(roots, key=place_of)["shape_id"]) if roots else self.head_schema()
        return schema.version if schema else 1

    async def newest(
        self, thread: int, ns: str, limit: int, before: Place = END, as_of: int = NO_LIMIT
    ) -> list[Step]:
        if limit == 1 and before == END:
            return [self._step(self._heads[ns])] if ns in self._heads else []
        shown = (row for row in self.checkpoints.values() if not row["is_hidden"])
        rows = (row for row in shown if row["ns"] == ns and place_of(row) < before)
        return list(map(self._step, heapq.nlargest(limit, rows, key=place_of)))

    async def lineage(
        self,
        thread: int,
        ns: str,
        checkpoint_id: str,
        limit: int = 1,
        as_of: int = NO_LIMIT,
        *,
        or_hidden: bool = False,
    ) -> list[Step]:
        if not or_hidden and self.checkpoints.get((ns, checkpoint_id), {}).get("is_hidden"):
            return []
        return list(itertools.islice(self.ancestry(ns, checkpoint_id), limit))

    async def place_of(self, thread: int, checkpoint_id: str) -> Place:
        later = [row for (_, each), row in self.checkpoints.items() if each >= checkpoint_id]
        return place_of(min(later, key=lambda row: row["checkpoint_id"])) if later else END

    async def namespaces(self, thread: int) -> list[str]:
        return list(self._heads)

    async def fetch_blobs(
        self, thread: int, values: Iterable[Pieces], blobs: dict[bytes, Pieces]
    ) -> None:
        blobs.update(self.blobs_for(values))

    async def schema_of(self, step: Step) -> GraphSchema | None:
        return self.shapes.get(step.shape or 0, self.unrecorded)

    def blobs_for(self, values: Iterable[Pieces]) -> dict[bytes, Pieces]:
        return steps.blobs_in([SimpleNamespace(**row) for row in self._trees(roots_of(values))])

    def _trees(self, roots: Iterable[bytes]) -> Iterator[Row]:
        unvisited, seen = list(roots), set()
        while unvisited:
            if (digest := unvisited.pop()) not in seen:
                seen.add(digest)
                if digest not in self.blobs:
                    raise CorruptObject("Cannot read a stored value: part of it is missing.")
                yield self.blobs[digest]
                unvisited += digests_in(self.blobs[digest]["refs"])

    def _step(self, row: Row) -> Step:
        writes = sorted(self.writes.get(key_of(row), {}).values(), key=lambda each: each["fence"])
        rows = [SimpleNamespace(**row, thread_id=0, task_id=None)]
        (step,) = steps.from_rows(rows + [SimpleNamespace(**each) for each in writes], self)
        step.shape = step.shape or (self.unrecorded.id if self.unrecorded else None)
        return step


def key_of(row: Row) -> Key:
    return row["ns"], row["checkpoint_id"]


def place_of(row: Row) -> Place:
    return row["fence"], row["checkpoint_id"]


def schema_row(schema: GraphSchema) -> Row:
    return {"id": schema.id, "graph_id": schema.graph_id, "description": schema.description}
