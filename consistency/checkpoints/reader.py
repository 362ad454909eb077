"""The reading half of the checkpointer, which is all that a web process needs."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    get_checkpoint_id,
)

from consistency.checkpoints import steps
from consistency.checkpoints.records import Blobs, Record, StoredValue, ThreadMemory, read_field
from consistency.checkpoints.sharing import Pieces, join
from consistency.checkpoints.steps import Step, Write
from consistency.connections.loops import run_sync
from consistency.langgraph_private import Transcript, TranscriptEntry, TranscriptRef
from consistency.locks.fence import Hold

PAGE = 200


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
    """Reads the threads in `holds`, by their ids, as they were up to the fence `as_of`."""

    def __init__(self, holds: Mapping[str, Hold], as_of: int = steps.NO_LIMIT) -> None:
        self.holds = holds
        self.as_of = as_of
        self.memory: defaultdict[int, ThreadMemory] = defaultdict(ThreadMemory)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        step = await self.find_step(config)
        return await self.load_step(config, step) if step else None

    async def find_step(self, config: RunnableConfig) -> Step | None:
        thread_id, ns = locate(config)
        thread = self.holds[thread_id].thread
        if checkpoint_id := get_checkpoint_id(config):
            found = await steps.lineage(thread, ns, checkpoint_id, as_of=self.as_of)
        else:
            found = await steps.newest(thread, ns, 1, as_of=self.as_of)
        return found[0] if found else None

    async def load_step(self, config: RunnableConfig, step: Step) -> CheckpointTuple:
        thread_id, ns = locate(config)
        hold = self.holds[thread_id]
        blobs = await self._blobs_of(hold, [step])
        self.memory[hold.thread].heads[ns] = step.record
        return _as_tuple(thread_id, step, blobs)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        wanted = config["configurable"] if config else {}
        left = steps.NO_LIMIT if limit is None else limit
        for thread_id in [wanted["thread_id"]] if config else list(self.holds):
            hold = self.holds[thread_id]
            one_ns = wanted.get("checkpoint_ns")
            for ns in await steps.namespaces(hold.thread) if one_ns is None else [one_ns]:
                pages = _pages(
                    hold.thread,
                    ns,
                    only=wanted.get("checkpoint_id"),
                    before=get_checkpoint_id(before) if before else None,
                    size=PAGE if filter else min(left, PAGE),
                )
                while left > 0 and (page := await anext(pages, None)):
                    page = [step for step in page if _matches(step, filter)][:left]
                    left -= len(page)
                    blobs = await self._blobs_of(hold, page)
                    for step in page:
                        yield _as_tuple(thread_id, step, blobs)

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        # Read by checkpoint, since two forks can hold different entries under one pointer.
        thread_id, ns = locate(config)
        hold = self.holds[thread_id]
        memory = self.memory[hold.thread]
        record = memory.heads.get(ns)
        if record is None or record.checkpoint_id != get_checkpoint_id(config):
            record = cast(Step, await self.find_step(config)).record
        await self._fetch_transcripts(hold, record)
        channel = next(name for name, value in record.values.items() if value.transcript == ref)
        memory.transcripts[ref] = record.values[channel]
        messages = record.values[channel].load(channel, memory.transcript_blobs)
        entries = [TranscriptEntry(seq, item.id, item) for seq, item in enumerate(messages, 1)]
        return Transcript(ref.transcript_id, entries, has_later_entries=False)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        target = await self.find_step(config)
        thread = self.holds[locate(config)[0]].thread
        seeds: dict[str, StoredValue] = {}
        writes: list[Write] = []
        unseeded = set(channels)
        async for step in steps.ancestors(thread, target):
            writes += [write for write in reversed(step.writes) if write.channel in unseeded]
            seeds |= {name: step.record.values[name] for name in unseeded & {*step.record.values}}
            unseeded -= seeds.keys()
            if not unseeded:
                break
        blobs: dict[bytes, Pieces] = {}
        needed = [*(seed.pieces for seed in seeds.values()), *(write.pieces for write in writes)]
        await steps.fetch_blobs(thread, needed, blobs)
        histories: dict[str, DeltaChannelHistory] = {name: {"writes": []} for name in channels}
        for write in reversed(writes):
            histories[write.channel]["writes"].append(_load_write(write, blobs))
        for name, seed in seeds.items():
            histories[name]["seed"] = seed.load(name, blobs)
        return histories

    async def _blobs_of(self, hold: Hold, found: list[Step]) -> Blobs:
        needed = [value.pieces for step in found for value in step.record.values.values()]
        needed += [write.pieces for step in found for write in step.writes]
        memory = self.memory[hold.thread]
        blobs = memory.transcript_blobs if any(s.record.has_transcript for s in found) else {}
        await steps.fetch_blobs(hold.thread, needed, blobs)
        memory.stored.update(blobs)
        return blobs

    async def _fetch_transcripts(self, hold: Hold, record: Record) -> None:
        needed = [value.pieces for value in record.values.values() if value.transcript]
        await steps.fetch_blobs(hold.thread, needed, self.memory[hold.thread].transcript_blobs)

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


async def _pages(
    thread: int, ns: str, only: str | None, before: str | None, size: int
) -> AsyncIterator[list[Step]]:
    if only:
        yield await steps.lineage(thread, ns, only)
        return
    last = None
    if before:
        last = next(iter(await steps.lineage(thread, ns, before)), None)
        if last is None:
            return
    while page := await steps.newest(thread, ns, size, last):
        yield page
        if len(page) < size:
            return
        last = page[-1]


def _matches(step: Step, filter: dict[str, Any] | None) -> bool:
    return all(step.record.metadata.get(key) == value for key, value in (filter or {}).items())


def _load_write(write: Write, blobs: Blobs) -> PendingWrite:
    return write.task_id, write.channel, read_field(write.channel, join(write.pieces, blobs))


def _as_tuple(thread_id: str, step: Step, blobs: Blobs) -> CheckpointTuple:
    return CheckpointTuple(
        config=address(thread_id, step.ns, step.record.checkpoint_id),
        checkpoint=step.record.load(blobs),
        metadata=cast(CheckpointMetadata, dict(step.record.metadata)),
        parent_config=address(thread_id, step.ns, step.parent_id) if step.parent_id else None,
        pending_writes=[_load_write(write, blobs) for write in step.writes],
    )
