"""`ObjectStoreSaver`: a LangGraph checkpointer on any S3-compatible store."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
)

from consistency.base.connections.loops import run_sync
from consistency.base.errors import Conflict
from consistency.base.graph import Graph
from consistency.base.langgraph_internals.names import Transcript, TranscriptRef
from consistency.base.locks.fence import Fence
from consistency.base.values.trust import trust
from consistency.object_saver import changes
from consistency.object_saver.migrating import check_migratable, migrated
from consistency.records.graph_schemas import GraphSchema
from consistency.schemas.errors import StateTooNew
from consistency.state.migrating_reader import MigratingReader
from consistency.storage.checkpoints import deleting
from consistency.storage.checkpoints.reader import CheckpointReader, address, locate
from consistency.storage.encoding.steps import NO_LIMIT
from consistency.storage.objects.bucket import Bucket
from consistency.storage.objects.format import Segment
from consistency.storage.objects.history import History
from consistency.storage.objects.log import LogAppend, ThreadLog, thread_ids
from consistency.versions.chain import OWNER
from consistency.versions.describe import describe, state_classes
from consistency.versions.inferred_schema import schema_at


@dataclass
class _VersionedGraph:
    graph: Graph
    schema: GraphSchema
    first_schema: GraphSchema


@dataclass
class _Thread:
    name: str
    log: ThreadLog
    lock: threading.Lock = field(default_factory=threading.Lock)
    # The `versioned` graph that last used the thread. A subgraph's config does not name that graph.
    code: _VersionedGraph | None = None
    # The last migration's cache key and result. The result is stored only along with a write.
    _last_migration: tuple[object, History] | None = None

    def read(self) -> History:
        return self.with_migrations(self.log.read())

    def with_migrations(self, history: History) -> History:
        history.unrecorded = self.code.first_schema if self.code else None
        if self.code is None:
            return history
        basis = self.log.head, self.code.schema.id
        if self._last_migration is None or self._last_migration[0] != basis:
            result = run_sync(migrated(history, self.code.graph, self.code.schema))
            self._last_migration = basis, result
        return self._last_migration[1]

    def reader(self, history: History) -> CheckpointReader:
        if self.code and self.code.schema.generation > 1:
            reader = MigratingReader(self.name, 0, self.code.graph, self.code.schema, NO_LIMIT)
            reader.source = history
            return reader
        return CheckpointReader({self.name: Fence(0)}, source=history)


def _in_thread(method: Callable[..., Any]) -> Any:
    # LangGraph passes `task_path`, which orders parallel writes, only if the signature names it.
    @functools.wraps(method)
    async def awaited(self: "ObjectStoreSaver", *args: Any, **kwargs: Any) -> Any:
        return await asyncio.to_thread(getattr(self, method.__name__), *args, **kwargs)

    return awaited


class ObjectStoreSaver(BaseCheckpointSaver[int]):
    """Keeps threads under `url`, such as "s3://bucket/prefix". Many processes may share it.

    Give a boto3 `client`, or the `options` of `boto3.client`, such as `endpoint_url`. State may
    hold the classes of the modules in `allow`. The last `cached_threads` are kept in memory.
    """

    def __init__(
        self,
        url: str,
        *,
        client: Any = None,
        allow: Sequence[str] = (),
        cached_threads: int = 128,
        **options: Any,
    ) -> None:
        super().__init__()
        trust(names=[allow] if isinstance(allow, str) else allow)
        self.bucket = Bucket(url, client, **options)
        self._thread = functools.lru_cache(cached_threads)(
            lambda name: _Thread(name, ThreadLog(self.bucket, name))
        )
        self._code = functools.lru_cache(32)(_versioned_graph)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self._using(config) as (thread, config):
            history = thread.read()
            ns, wanted = locate(config)[1], get_checkpoint_id(config)
            is_past = wanted and wanted != history.head_id(ns)
            if is_past and thread.code and (step := history.step(ns, wanted or "")):
                run_sync(check_migratable(step, thread.code.graph, thread.code.schema))
            found = thread.reader(history).get_tuple(config)
        if found and is_past:
            found.config["configurable"][changes.FORKS_FROM] = wanted
        return found

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        with self._using(config) as (thread, config):
            return thread.reader(thread.read()).get_transcript(config=config, ref=ref)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        with self._using(config) as (thread, config):
            reader = thread.reader(thread.read())
            return reader.get_delta_channel_history(config=config, channels=channels)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        self._add(
            config,
            lambda history, schema: changes.checkpoint_added(
                history, config, checkpoint, metadata, new_versions, schema
            ),
        )
        return address(*locate(config), checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._add(
            config,
            lambda history, _: changes.writes_added(history, config, writes, task_id, task_path),
        )

    def delete_thread(self, thread_id: str) -> None:
        thread = self._thread(str(thread_id))
        with thread.lock:
            thread.log.delete()

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Reads every thread, since nothing else says which of them a run wrote to."""
        runs = set(map(str, run_ids))
        for thread_id in thread_ids(self.bucket) if runs else ():
            self._keep(thread_id, lambda h: changes.without(h, lambda row: row["run_id"] in runs))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        deleting.check_strategy(strategy)
        for thread_id in thread_ids:
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                self._keep(thread_id, changes.latest_only)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        rows = ThreadLog(self.bucket, str(source_thread_id)).read().whole()

        def copied(target: History) -> Segment:
            if target.checkpoints and target.whole() != rows:
                raise Conflict("A thread can be copied only into one that has no state yet.")
            return rows

        self._keep(target_thread_id, copied)

    def with_allowlist(self, extra_allowlist: object) -> Self:
        """Ignored: `allow` and the codec decide which classes may be stored."""
        return self

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for each in [config] if config else map(_config_of, thread_ids(self.bucket)):
            with self._using(each) as (thread, wanted):
                reader = thread.reader(thread.read())
                found = [*reader.list(wanted, filter=filter, before=before, limit=limit)]
            yield from found
            if limit is not None and (limit := limit - len(found)) <= 0:
                return

    async def alist(
        self, config: RunnableConfig | None, **kwargs: Any
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, **kwargs)
        while each := await asyncio.to_thread(next, found, None):
            yield each

    aget_tuple = _in_thread(get_tuple)
    aget_transcript = _in_thread(get_transcript)
    aget_delta_channel_history = _in_thread(get_delta_channel_history)
    aput = _in_thread(put)
    aput_writes = _in_thread(put_writes)
    adelete_thread = _in_thread(delete_thread)
    adelete_for_runs = _in_thread(delete_for_runs)
    aprune = _in_thread(prune)
    acopy_thread = _in_thread(copy_thread)

    @contextlib.contextmanager
    def _using(self, config: RunnableConfig) -> Iterator[tuple[_Thread, RunnableConfig]]:
        """The thread, locked, and the config with its id as text."""
        configurable = config["configurable"]
        thread = self._thread(str(configurable["thread_id"]))
        owner = configurable.get(OWNER)
        is_root = not configurable.get("checkpoint_ns")
        with thread.lock:
            # Only the outermost graph has the checkpointer.
            if owner and (is_root or isinstance(owner().checkpointer, BaseCheckpointSaver)):
                thread.code = self._code(owner)
            elif is_root and "metadata" in config:
                thread.code = None
            yield thread, {"configurable": configurable | {"thread_id": thread.name}}

    def _add(
        self, config: RunnableConfig, make: Callable[[History, GraphSchema | None], Segment]
    ) -> None:
        with self._using(config) as (thread, _):

            def plan(stored: History) -> LogAppend | None:
                history = thread.with_migrations(stored)
                if not thread.code and (was := history.head_schema()) and was.generation > 1:
                    raise StateTooNew(
                        f"The state is at version {was.version}, and this graph is not `versioned`."
                    )
                segment = make(history, thread.code.schema if thread.code else None)
                if segment and history is not stored:
                    return LogAppend(Segment.joined([history.whole(), segment]), is_whole=True)
                return LogAppend(segment) if segment else None

            thread.log.change(plan)

    def _keep(self, thread_id: str, choose: Callable[[History], Segment]) -> None:
        def plan(history: History) -> LogAppend | None:
            kept = choose(history)
            return None if kept == history.whole() else LogAppend(kept, is_whole=True)

        thread = self._thread(str(thread_id))
        with thread.lock:
            thread.log.change(plan)


def _config_of(thread_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id}}


def _versioned_graph(owner: Callable[[], Graph]) -> _VersionedGraph:
    graph = owner()
    trust(names=[f"{each.__module__}.{each.__qualname__}" for each in state_classes(graph)])
    schema = GraphSchema.of("", describe(graph))
    return _VersionedGraph(graph, schema, schema_at(1, graph, schema))
