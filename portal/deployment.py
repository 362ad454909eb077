"""The graphs of the configured `langgraph.json`, as the API and the worker use them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, cast

from django.conf import settings
from django.core.management import CommandError
from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from consistency.base import payloads
from consistency.base.connections.postgres import DatabaseDown
from consistency.base.errors import Invalid, NotFound, Refused
from consistency.base.graph import Graph
from consistency.base.langgraph_internals.strict_nodes import ignored_keys
from consistency.base.locks.fence import Fence
from consistency.effects.declaration import Declaration
from consistency.engine.patches import patch_langgraph
from consistency.queue.claims import Claim
from consistency.records.graph_schemas import GraphSchema, load_schema, record_schema
from consistency.records.principal import Principal
from consistency.records.runs.outcome import origin_of
from consistency.records.runs.rows import run_by_key
from consistency.records.runs.spec import RunSpec
from consistency.records.threads.rows import ThreadRow, thread_by_key
from consistency.state.migrating_reader import MigratedState
from consistency.state.thread_state import ThreadState
from consistency.storage.encoding.steps import NO_LIMIT
from consistency.versions.chain import renamed_fields
from consistency.versions.describe import describe
from consistency.versions.input_check import InputCheck
from consistency.versions.stamps import Acceptance, acceptance, as_guess, is_guess
from consistency.versions.stored import StampedThread
from portal.graphs.catalog import Catalog, DeployedGraph, load_catalog
from portal.graphs.config import ConfigError
from portal.graphs.factories import Factory
from portal.graphs.governance import declared_effects, uses_policy
from portal.store.client_store import ClientStore

# How long an approval waits for the factory.
FACTORY_SECONDS = 10


class Deployment:
    def __init__(self, deployed: DeployedGraph) -> None:
        self.deployed = deployed
        self.name = deployed.name
        self.options = deployed.options
        self.assistant_id = deployed.assistant_id
        code = getattr(deployed.source, "function", deployed.source)
        self.has_policy, self.effects = uses_policy(code), declared_effects(code)
        self.timeout, self.concurrency = self.options.timeout, self.options.concurrency
        self.input_check = InputCheck(
            self.options.ignore_keys, acts=self.has_policy or bool(self.effects)
        )
        # The effects of each graph that a factory has made so far, by the id of the graph's schema.
        self.effects_by_schema: dict[int, list[Declaration]] = {}
        # The options' secret fields, and their names before and after each migration seen so far.
        self.secret_fields = frozenset(self.options.secret_fields)
        self.seen_schemas: set[int] = set()
        # None for a factory, which may make another graph for each run.
        self.schema: GraphSchema | None = None
        if isinstance(deployed.source, Pregel):
            self.schema = self.schema_of(deployed.source)
        self.fixed_schema_id = self.schema.id if self.schema else None

    def schema_of(self, graph: Graph) -> GraphSchema:
        schema = self.schema or GraphSchema.of(self.name, describe(graph))
        if self.deployed.is_factory and schema.id not in self.effects_by_schema:
            # Effects and policies that a factory declares as it runs show only in its graph.
            effects = self.effects_by_schema[schema.id] = declared_effects(graph)
            self.has_policy |= uses_policy(graph)
            self.input_check.acts |= self.has_policy or bool(effects)
        if self.secret_fields and schema.id not in self.seen_schemas:
            renames = renamed_fields(graph)
            # Each pass follows one more rename, forwards or back.
            for pair in renames * len(renames):
                if not self.secret_fields.isdisjoint(pair):
                    self.secret_fields |= {*pair}
            self.seen_schemas.add(schema.id)
        return schema

    async def effects_of(self, thread: int) -> list[Declaration]:
        """The effects of the thread's graph, or those in the factory's code if that fails."""
        if not self.deployed.is_factory:
            return self.effects
        row = await thread_by_key(thread)
        try:
            async with asyncio.timeout(FACTORY_SECONDS), self.for_thread(row) as graph:
                return self.effects_by_schema[self.schema_of(graph).id] or self.effects
        except DatabaseDown:
            raise
        except Exception:
            return self.effects

    async def stamp(
        self,
        thread_id: str,
        spec: RunSpec,
        metadata: Mapping[str, Any] = {},
        *,
        written_for: int | None = None,
    ) -> None:
        """Refuse input that the graph would drop, and record the graph's schema in `spec.shape`.

        `written_for` is the id of the schema for which stored input, such as a cron's, was written.
        """
        has_names = spec.steers or spec.edit or spec.interrupt_before or spec.interrupt_after
        if self.deployed.is_factory and spec.input is None and not has_names:
            return
        graph, stamp = await self._graph_and_stamp(thread_id, spec, metadata)
        earlier = await load_schema(written_for) if written_for else None
        is_own = earlier and earlier.graph_id == self.name
        if earlier and is_own and (stamp is None or stamp.generation != earlier.generation):
            spec.shape = earlier.id  # The worker migrates the input, and then checks it.
            return
        if graph is None or stamp is None:
            return
        # A run's context may make the factory choose another graph. Then the worker does the check.
        can_tell = spec.context is None or not is_guess(stamp)
        if can_tell and (mistake := await self.input_check.mistake_in(spec, graph, stamp)):
            raise Invalid(mistake)
        await record_schema(stamp)
        spec.shape = stamp.id

    async def _graph_and_stamp(
        self, thread_id: str, spec: RunSpec, metadata: Mapping[str, Any]
    ) -> tuple[Graph, GraphSchema] | tuple[None, None]:
        source = self.deployed.source
        if not isinstance(source, Factory):
            return source, self.schema_of(source)
        try:
            async with self.for_reading(thread_id, spec, metadata) as graph:
                schema = self.schema_of(graph)
        except DatabaseDown:
            raise
        except Exception:
            # The factory may need what only a run has. If the run fails too, it reports the error.
            return None, None
        return graph, as_guess(schema) if "runtime" in source.parameters else schema

    def store_of(self, principal: Principal, fence: Fence | None = None) -> ClientStore:
        return ClientStore(principal, self.deployed.store_ttl, fence)

    def state_of(
        self, graph: Graph, thread: int, thread_id: str, as_of: int = NO_LIMIT
    ) -> ThreadState:
        return MigratedState(graph, self.schema_of(graph), thread, thread_id, as_of)

    @asynccontextmanager
    async def for_run(
        self, config: RunnableConfig, context: Any, claim: Claim
    ) -> AsyncIterator[tuple[Graph, GraphSchema]]:
        async def stamp_for(spec: RunSpec) -> GraphSchema | None:
            metadata = payloads.load(claim.metadata)
            return (await self._graph_and_stamp(claim.thread_id, spec, metadata))[1]

        store = self.store_of(claim.principal, claim.fence)
        async with self.deployed.open(config, context=context, for_run=True, store=store) as graph:
            schema = self.schema_of(graph)
            await record_schema(schema, claim.fence.receipts.era)
            ignored_keys.set(self.options.ignore_keys)
            acceptance.set(Acceptance(self.input_check, self.deployed.is_factory, stamp_for))
            yield graph, schema

    @asynccontextmanager
    async def for_reading(
        self, thread_id: str, spec: RunSpec, metadata: Mapping[str, Any] = {}
    ) -> AsyncIterator[Graph]:
        """Open the graph outside a run. A factory gets the run's settings, as it did in the run."""
        assistant_id = spec.assistant_id or self.assistant_id
        ids = {"thread_id": thread_id, "graph_id": self.name, "assistant_id": assistant_id}
        config = spec.config | {
            "configurable": spec.config.get("configurable", {}) | ids,
            "metadata": {**spec.config.get("metadata", {}), **metadata, **ids},
        }
        opened = self.deployed.open(
            cast(RunnableConfig, config),
            context=spec.context,
            for_run=False,
            store=self.store_of(Principal(spec.client)) if spec.client else None,
        )
        async with contextlib.AsyncExitStack() as stack:
            try:
                graph = await stack.enter_async_context(opened)
            except Exception as error:
                has_settings = spec.config or spec.context or metadata
                if isinstance(error, Refused | DatabaseDown) or not has_settings:
                    raise
                # Callers log the error, and its message may quote a secret from the settings.
                cause = f"The factory of {self.name} raised {origin_of(error)}."
                raise RuntimeError(cause) from None
            yield graph

    @asynccontextmanager
    async def for_thread(self, thread: ThreadRow | StampedThread) -> AsyncIterator[Graph]:
        spec, metadata = RunSpec(client=thread.client_id), {}
        if self.deployed.is_factory and thread.last_run:
            run = await run_by_key(thread.last_run)
            spec, metadata = RunSpec.load(run.work_order), payloads.load(run.metadata)
        async with self.for_reading(thread.thread_id, spec, metadata) as graph:
            yield graph

    def retry_delay(self, error: BaseException, failures: int) -> float | None:
        retry = self.options.retry
        if retry and retry.covers(error) and failures < retry.attempts:
            return retry.delay(failures)
        return None


@functools.cache
def catalog() -> Catalog:
    patch_langgraph()
    try:
        return load_catalog(settings.INTERLOCK_CONFIG)
    except ConfigError as error:
        raise CommandError(str(error)) from error


@functools.cache
def deployments() -> dict[str, Deployment]:
    return {name: Deployment(graph) for name, graph in catalog().graphs.items()}


def default_graphs() -> dict[str, str]:
    """Each graph's name, by the id of its default assistant."""
    return {each.assistant_id: name for name, each in deployments().items()}


def find_deployment(assistant: str) -> Deployment:
    """By graph name or assistant id."""
    known = deployments()
    found = known.get(assistant) or known.get(default_graphs().get(assistant, ""))
    if found is None:
        raise NotFound(f"Graph {assistant!r} is not deployed. There are: {', '.join(known)}.")
    return found
