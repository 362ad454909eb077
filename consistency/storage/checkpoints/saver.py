"""The LangGraph checkpointer: fenced, one round trip per write, each value stored once."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)

from consistency.base.connections.loops import run_sync
from consistency.base.langgraph_internals.names import (
    CONFIG_KEY_TASK_ID,
    ERROR,
    INTERRUPT,
    NULL_TASK_ID,
)
from consistency.base.langgraph_internals.task_ids import node_of_task
from consistency.base.locks.errors import FencedOut
from consistency.base.locks.fence import Fence
from consistency.storage.checkpoints import deleting, queries
from consistency.storage.checkpoints.commit import Commit, Row, commit
from consistency.storage.checkpoints.hooks import CommitBuffer, SaverHook, Writes
from consistency.storage.checkpoints.reader import CheckpointReader, address, locate
from consistency.storage.encoding.blobs import BlobSplitter, pack
from consistency.storage.encoding.records import UnstorableField, make_record, write_field
from consistency.storage.encoding.steps import Step

MANY_BLOBS = 32

# LangGraph names a node as it finishes, in the context from which it then saves the node's writes.
finished_node: ContextVar[str] = ContextVar("finished_node", default="")


class FencedSaver(CheckpointReader):
    """Writes to the threads in `fences`. It lives for one attempt of one run."""

    def __init__(self, fences: Mapping[str, Fence], shape: int | None = None) -> None:
        super().__init__(fences)
        self.shape = shape
        self.hooks: list[SaverHook] = []
        self.buffer: CommitBuffer | None = None
        self._has_large_write = False
        self._failure: BaseException | None = None
        self._writers: defaultdict[tuple[int, str], set[str]] = defaultdict(set)
        self._commits: set[asyncio.Future[None]] = set()
        # By thread and namespace, the last checkpoint put, or None if LangGraph's loop had not
        # just made it.
        self._made: dict[tuple[str, str], str | None] = {}

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        step = await self.find_step(config)
        found = await self.load_step(config, step) if step else None
        for hook in self.hooks:
            await hook.after_read(config, step, found)
        return found

    async def read_without_hooks(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await super().aget_tuple(config)

    async def find_step(self, config: RunnableConfig) -> Step | None:
        return None if self._is_first_call(config) else await super().find_step(config)

    def _is_first_call(self, config: RunnableConfig) -> bool:
        """A subgraph has stored nothing if its namespace is named after a task that is new."""
        thread_id, ns = locate(config)
        if (thread_id, ns) in self._made or get_checkpoint_id(config):
            return False
        task_id = config["configurable"].get(CONFIG_KEY_TASK_ID)
        parents = config["configurable"].get("checkpoint_map")
        # With checkpointer=True, or a name that the node chose, a namespace outlasts the call.
        if not (parents and task_id and task_id in ns):
            return False
        return all(self._made.get((thread_id, at)) == parent for at, parent in parents.items())

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        for hook in self.hooks:
            await hook.before_put(config, checkpoint, metadata)
        is_new = metadata.get("source") in ("input", "loop")
        self._made[locate(config)] = checkpoint["id"] if is_new else None
        if self._has_large_write:
            # Wait for the large write, so that this checkpoint can reuse its blobs.
            self._has_large_write = False
            await self.settle_commits()
        self.raise_if_failed()
        thread_id, ns = locate(config)
        fence = self.fences[thread_id]
        memory = self.memory[fence.thread]
        parent_id = get_checkpoint_id(config) or ""
        parent = memory.heads.get(ns)
        if parent_id and (parent is None or parent.checkpoint_id != parent_id):
            step = await self.find_step(config)
            parent = step.record if step else None
        if parent and parent.has_transcript:
            transcripts = [value.pieces for value in parent.values.values() if value.transcript]
            await queries.fetch_blobs(fence.thread, transcripts, memory.transcript_blobs)
        # `configurable` is left out: it may hold secrets, and LangGraph would copy them all.
        metadata = get_checkpoint_metadata({"metadata": config.get("metadata", {})}, metadata)
        splitter = BlobSplitter(memory.stored)
        writers = self._writers.pop((fence.thread, ns), set())
        try:
            record = make_record(
                checkpoint,
                dict(metadata),
                new_versions,
                parent if parent_id else None,
                splitter,
                memory,
            )
        except UnstorableField as error:
            raise self._fail(error, sorted(writers)) from None
        columns = self._columns(fence, ns, checkpoint["id"]) | {
            "run_id": fence.run_id or metadata.get("run_id", ""),
            "parent_id": parent_id,
            "source": metadata.get("source", ""),
        }
        await self._commit(Commit(fence, splitter.new_blobs, [(columns, record.pack())]))
        memory.heads[ns] = record
        if record.has_transcript:
            memory.transcript_blobs.update(splitter.new_blobs)
        for hook in self.hooks:
            hook.after_put(config, checkpoint)
        return address(thread_id, ns, checkpoint["id"])

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Writes,
        task_id: str,
        task_path: str = "",
    ) -> None:
        for hook in self.hooks:
            writes = hook.before_writes(config, writes, task_id, task_path)
        if not writes:
            return
        thread_id, ns = locate(config)
        fence = self.fences[thread_id]
        node = _node_name(writes, task_id, task_path)
        task = self._columns(fence, ns, config["configurable"]["checkpoint_id"])
        task |= {"task_id": task_id, "task_path": task_path, "node": node}
        splitter = BlobSplitter(self.memory[fence.thread].stored)
        rows: list[Row] = []
        for position, (channel, value) in enumerate(writes):
            if channel == ERROR and isinstance(value, asyncio.CancelledError | FencedOut):
                return  # The task was stopped; it did not fail.
            try:
                pieces = splitter.cut(write_field(channel, value))
            except UnstorableField as error:
                raise self._fail(error, [node] if node else []) from None
            idx = WRITES_IDX_MAP.get(channel, position)
            rows.append((task | {"idx": idx, "channel": channel}, pack([pieces])))
        if node:
            self._writers[fence.thread, ns].add(node)
        self._has_large_write |= len(splitter.new_blobs) > MANY_BLOBS
        await self._commit(Commit(fence, splitter.new_blobs, writes=rows))

    async def settle(self) -> None:
        """Wait until every write so far is durable, or raise why one is not."""
        await asyncio.sleep(0)  # LangGraph may have scheduled a write that has not begun.
        await self.settle_commits()
        if self.buffer:
            await self.buffer.flush()

    async def settle_commits(self) -> None:
        loop = asyncio.get_running_loop()
        if commits := [done for done in tuple(self._commits) if done.get_loop() is loop]:
            await asyncio.wait(commits)
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """LangGraph carries on after a failed `put_writes`, so the next `put` must stop it."""
        if self._failure:
            raise self._failure

    def _fail(self, error: UnstorableField, nodes: list[str]) -> BaseException:
        names = ", ".join(map(repr, nodes))
        self._failure = self._failure or UnstorableField(
            f"Node {names}, {error}" if nodes else f"In {error}"
        )
        return self._failure

    def _columns(self, fence: Fence, ns: str, checkpoint_id: str) -> dict[str, Any]:
        return {
            "run_id": fence.run_id,
            "shape": self.shape,
            "ns": ns,
            "checkpoint_id": checkpoint_id,
        }

    async def _commit(self, change: Commit) -> None:
        await (self.buffer.add(change) if self.buffer else self.send(change))

    async def send(self, change: Commit) -> None:
        done = asyncio.get_running_loop().create_future()
        self._commits.add(done)
        try:
            await commit(change)
        except (Exception, FencedOut) as error:
            self._failure = self._failure or error
            raise
        finally:
            self._commits.discard(done)
            done.set_result(None)
        self.memory[change.fence.thread].stored.update(change.blobs)

    async def adelete_thread(self, thread_id: str) -> None:
        await deleting.delete_all(self._forgetting(thread_id))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        for thread_id in self.fences:
            await deleting.delete_runs(self._forgetting(thread_id), run_ids)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await deleting.copy(
            self.fences[source_thread_id].thread, self._forgetting(target_thread_id)
        )

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        deleting.check_strategy(strategy)
        prune = deleting.delete_all if strategy == "delete" else deleting.keep_latest
        for thread_id in thread_ids:
            await prune(self._forgetting(thread_id))

    def _forgetting(self, thread_id: str) -> Fence:
        fence = self.fences[thread_id]
        self.memory.pop(fence.thread, None)
        return fence

    # Sync callers, such as a node that invokes a subgraph, come through these.

    def put(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return run_sync(self.aput(*args, **kwargs))

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        # LangGraph passes `task_path`, which orders parallel writes, only if the signature has it.
        run_sync(self.aput_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        run_sync(self.adelete_thread(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        run_sync(self.adelete_for_runs(run_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        run_sync(self.acopy_thread(source_thread_id, target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        run_sync(self.aprune(thread_ids, strategy=strategy))


def _node_name(writes: Writes, task_id: str, task_path: str) -> str:
    if node := node_of_task(task_path):
        return node
    has_finished = all(channel not in (ERROR, INTERRUPT) for channel, _ in writes)
    return finished_node.get() if has_finished and task_id != NULL_TASK_ID else ""
