"""The reading half of the checkpointer, which is all that a web process needs."""

import contextlib
from collections import defaultdict
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from typing import Any, Self, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    get_checkpoint_id,
)

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Conflict
from consistency.base.langgraph_internals.names import Transcript, TranscriptEntry, TranscriptRef
from consistency.base.locks.fence import Fence
from consistency.base.values.codec import salvaging
from consistency.storage.checkpoints import blob_cache, queries
from consistency.storage.encoding import steps
from consistency.storage.encoding.blobs import Pieces, join
from consistency.storage.encoding.records import Blobs, StoredValue, ThreadMemory, read_field
from consistency.storage.encoding.steps import (
    END,
    NO_LIMIT,
    MissingRows,
    Place,
    Source,
    Step,
    Write,
)

T = TypeVar("T")

PAGE = 200
REREADS = 5


class CheckpointDeleted(Conflict):
    """LangGraph asked for more of a checkpoint that has been deleted since it was first read."""

    def __init__(self) -> None:
        super().__init__("The checkpoint was rolled back or pruned while it was read. Try again.")


def locate(config: RunnableConfig) -> tuple[str, str]:
    configurable = config["configurable"]
    return configurable["thread_id"], configurable.get("checkpoint_ns", "")


def address(thread_id: str, ns: str, checkpoint_id: str) -> RunnableConfig:
    return {
        "configurable": {
            "thread_id": thread_id,
            "checkpoint_ns": ns,
            "checkpoint_id": checkpoint_id,
        }
    }


class CheckpointReader(BaseCheckpointSaver[int]):
    """Reads the threads in `fences`, by their ids, as they were up to the fence `as_of`."""

    def __init__(
        self,
        fences: Mapping[str, Fence],
        as_of: int = NO_LIMIT,
        source: Source = queries.POSTGRES,
    ) -> None:
        self.fences = fences
        self.source = source
        self.as_of = as_of
        self.first_read: Step | None = None
        # The thread's head, if it has been read already with those of other threads.
        self.known_head: Step | None = None
        self.memory: defaultdict[int, ThreadMemory] = defaultdict(ThreadMemory)
        # Only for showing a thread: a value that cannot be rebuilt is read in part, with a note.
        self.salvages = False
        self.salvaged: list[str] = []
        # The id of the graph schema that wrote each checkpoint read so far.
        self.shapes: dict[str, int | None] = {}
        # The highest fence of anything read so far.
        self.latest_fence = 0

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        async def read() -> CheckpointTuple | None:
            step = await self.find_step(config)
            return await self.load_step(config, step) if step else None

        return await _retrying_after_deletion(read)

    async def find_step(self, config: RunnableConfig) -> Step | None:
        thread_id, ns = locate(config)
        thread = self.fences[thread_id].thread
        if checkpoint_id := get_checkpoint_id(config):
            found = await self.source.lineage(thread, ns, checkpoint_id, as_of=self.as_of)
        elif self.known_head and not ns:
            found = [self.known_head]
        else:
            found = await self.source.newest(thread, ns, 1, as_of=self.as_of)
        return found[0] if found else None

    async def load_step(self, config: RunnableConfig, step: Step) -> CheckpointTuple:
        thread_id, ns = locate(config)
        fence = self.fences[thread_id]
        self.first_read = self.first_read or step
        self.known_head = None  # If its blobs are gone, the step must be read again.
        blobs = await self._blobs_of(fence, [step])
        self.memory[fence.thread].heads[ns] = step.record
        return await self.as_tuple(thread_id, step, blobs)

    async def as_tuple(self, thread_id: str, step: Step, blobs: Blobs) -> CheckpointTuple:
        self.shapes[step.record.checkpoint_id] = step.shape
        with self._decoding():
            checkpoint = step.record.load(blobs)
            writes = [_load_write(write, blobs) for write in step.writes]
        return CheckpointTuple(
            config=address(thread_id, step.ns, step.record.checkpoint_id),
            checkpoint=checkpoint,
            metadata=cast(CheckpointMetadata, dict(step.record.metadata)),
            parent_config=address(thread_id, step.ns, step.parent_id) if step.parent_id else None,
            pending_writes=writes,
        )

    def _decoding(self) -> contextlib.AbstractContextManager[None]:
        return salvaging(self.salvaged) if self.salvages else contextlib.nullcontext()

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        wanted = config["configurable"] if config else {}
        left = NO_LIMIT if limit is None else limit
        before_id = get_checkpoint_id(before) if before else None
        only = wanted.get("checkpoint_id")
        for thread_id in [wanted["thread_id"]] if config else list(self.fences):
            fence = self.fences[thread_id]
            start = await self.source.place_of(fence.thread, before_id) if before_id else END
            one_ns = wanted.get("checkpoint_ns")
            for ns in await self.source.namespaces(fence.thread) if one_ns is None else [one_ns]:
                place: Place | None = start
                while place and left > 0:
                    read = partial(self._page, fence, ns, only, place, filter, left)
                    page, blobs, place = await _retrying_after_deletion(read)
                    left -= len(page)
                    for step in page:
                        yield await self.as_tuple(thread_id, step, blobs)

    async def _page(
        self,
        fence: Fence,
        ns: str,
        only: str | None,
        before: Place,
        filter: dict[str, Any] | None,
        most: int,
    ) -> tuple[list[Step], Blobs, Place | None]:
        """Matching steps, their blobs, and where to go on from if there may be more."""
        size = PAGE if filter else min(most, PAGE)
        if only:
            found = await self.source.lineage(fence.thread, ns, only, as_of=self.as_of)
        else:
            found = await self.source.newest(fence.thread, ns, size, before, self.as_of)
        page = [step for step in found if step.place < before and _matches(step, filter)][:most]
        goes_on = not only and len(found) == size
        return page, await self._blobs_of(fence, page), found[-1].place if goes_on else None

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        memory = self.memory[self.fences[locate(config)[0]].thread]
        if ref not in memory.transcripts:
            await self.aget_tuple(config)
        if ref not in memory.transcripts:
            raise CheckpointDeleted
        channel, value = memory.transcripts[ref]
        with self._decoding():
            messages = value.load(channel, memory.transcript_blobs)
        entries = [
            TranscriptEntry(seq, getattr(item, "id", ""), item)
            for seq, item in enumerate(messages, 1)
        ]
        # This makes LangGraph append under a new id, so that two forks never share a transcript.
        return Transcript(ref.transcript_id, entries, has_later_entries=True)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await _retrying_after_deletion(partial(self._delta_histories, config, channels))

    async def _delta_histories(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        fence = self.fences[locate(config)[0]]
        target = await self.find_step(config)
        if target is None:
            raise CheckpointDeleted
        seeds: dict[str, StoredValue] = {}
        writes: list[Write] = []
        async for step, names in steps.replay_path(fence.thread, target, channels, self.as_of):
            writes += [write for write in reversed(step.writes) if write.channel in names]
            seeds |= {name: step.record.values[name] for name in names & {*step.record.values}}
        blobs: dict[bytes, Pieces] = {}
        needed = [*(seed.pieces for seed in seeds.values()), *(write.pieces for write in writes)]
        await self._fetch_blobs(fence, needed, blobs)
        # A rollback also deletes writes of ancestors that stay, so check that the target is still
        # there. The fence's holder need not check, since no one else can roll back.
        checkpoint_id = target.record.checkpoint_id
        if fence.number is None and not await self.source.lineage(
            fence.thread, target.ns, checkpoint_id
        ):
            raise CheckpointDeleted
        histories: dict[str, DeltaChannelHistory] = {name: {"writes": []} for name in channels}
        with self._decoding():
            for write in reversed(writes):
                histories[write.channel]["writes"].append(_load_write(write, blobs))
            for name, seed in seeds.items():
                histories[name]["seed"] = seed.load(name, blobs)
        return histories

    async def _blobs_of(self, fence: Fence, found: list[Step]) -> Blobs:
        needed = [value.pieces for step in found for value in step.record.values.values()]
        needed += [write.pieces for step in found for write in step.writes]
        memory = self.memory[fence.thread]
        blobs = memory.transcript_blobs if any(s.record.has_transcript for s in found) else {}
        await self._fetch_blobs(fence, needed, blobs)
        memory.stored.update(blobs)
        for step in found:
            memory.note_transcripts(step.record)
            fences = [step.fence, *(write.fence for write in step.writes)]
            self.latest_fence = max(self.latest_fence, *fences)
        return blobs

    async def _fetch_blobs(
        self, fence: Fence, values: Iterable[Pieces], blobs: dict[bytes, Pieces]
    ) -> None:
        may_recall = fence.number is None and self.source is queries.POSTGRES
        await (blob_cache if may_recall else self.source).fetch_blobs(fence.thread, values, blobs)

    def with_allowlist(self, extra_allowlist: object) -> Self:
        """The codec has its own allowlist. A clone would hide its failures from the original."""
        return self

    # A sync node that invokes a subgraph comes through these.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return run_sync(self.aget_tuple(config))

    def get_transcript(self, **kwargs: Any) -> Transcript:
        return run_sync(self.aget_transcript(**kwargs))

    def get_delta_channel_history(self, **kwargs: Any) -> Mapping[str, DeltaChannelHistory]:
        return run_sync(self.aget_delta_channel_history(**kwargs))

    def list(self, config: RunnableConfig | None, **kwargs: Any) -> Iterator[CheckpointTuple]:
        async def collect() -> Sequence[CheckpointTuple]:
            return [found async for found in self.alist(config, **kwargs)]

        return iter(run_sync(collect()))


async def _retrying_after_deletion(read: Callable[[], Awaitable[T]]) -> T:
    """Readers take no lock, so a rollback or prune may come between two of their statements."""
    for _ in range(REREADS):
        with contextlib.suppress(MissingRows):
            return await read()
    return await read()


def _matches(step: Step, filter: dict[str, Any] | None) -> bool:
    return all(step.record.metadata.get(key) == value for key, value in (filter or {}).items())


def _load_write(write: Write, blobs: Blobs) -> PendingWrite:
    return write.task_id, write.channel, read_field(write.channel, join(write.pieces, blobs))
