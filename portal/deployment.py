"""The graphs of the configured `langgraph.json`, as the API and the worker use them."""

import contextlib
import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

from django.conf import settings
from django.core.management import CommandError
from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from consistency.approvals import addressing
from consistency.checkpoints.shapes import Shape, record_shape
from consistency.checkpoints.steps import NO_LIMIT
from consistency.connections.postgres import DatabaseDown
from consistency.graph import Graph
from consistency.locks.fence import Hold
from consistency.refusals import NotFound, Refused
from consistency.runs.claims import Claim
from consistency.runs.order import Order
from consistency.runs.outcome import origin_of
from consistency.runs.rows import run_by_key
from consistency.shapes.description import describe
from consistency.threads.rows import ThreadRow
from consistency.threads.state import ThreadState
from consistency.versions.reading import ShapedState
from consistency.versions.strict import ignored_keys
from portal.graphs.catalog import Catalog, DeployedGraph, load_catalog
from portal.graphs.config import ConfigError
from portal.graphs.governance import declared_effects, uses_policy
from portal.store.client_store import ClientStore


class Deployment:
    def __init__(self, deployed: DeployedGraph) -> None:
        self.deployed = deployed
        self.name = deployed.name
        self.options = deployed.options
        self.assistant_id = deployed.assistant_id
        code = getattr(deployed.source, "function", deployed.source)
        self.has_policy, self.effects = uses_policy(code), declared_effects(code)
        self.timeout, self.concurrency = self.options.timeout, self.options.concurrency
        # For a factory, that of the graph that it made last.
        self.shape: Shape | None = None
        if isinstance(deployed.source, Pregel):
            self.shape = Shape.of(self.name, describe(deployed.source))
        self.fixed_shape = self.shape.id if self.shape else None

    def shape_of(self, graph: Graph) -> Shape:
        shape = self.shape  # A backfill calls the factory from another thread.
        if shape is None or self.deployed.is_factory:
            shape = self.shape = Shape.of(self.name, describe(graph))
        return shape

    async def stamp(self, thread_id: str, order: Order) -> None:
        """Note in the order which shape it was made for, in case a deploy overtakes it."""
        if self.shape is None:
            # If the factory fails, so will the run, where the error is reported properly.
            with contextlib.suppress(Exception):
                async with self.for_reading(thread_id, order) as graph:
                    self.shape_of(graph)
        if shape := self.shape:
            await record_shape(shape)
            order.shape = shape.id

    def store_of(self, client: int, hold: Hold | None = None) -> ClientStore:
        return ClientStore(client, self.deployed.store_ttl, hold)

    def state_of(
        self, graph: Graph, thread: int, thread_id: str, as_of: int = NO_LIMIT
    ) -> ThreadState:
        return ShapedState(graph, self.shape_of(graph), thread, thread_id, as_of)

    @asynccontextmanager
    async def for_run(
        self, config: RunnableConfig, context: Any, claim: Claim
    ) -> AsyncIterator[tuple[Graph, Shape]]:
        store = self.store_of(claim.client_id, claim.hold)
        async with self.deployed.open(config, context=context, for_run=True, store=store) as graph:
            shape = self.shape_of(graph)
            await record_shape(shape)
            ignored_keys.set(self.options.ignore_keys)
            yield graph, shape

    @asynccontextmanager
    async def for_reading(self, thread_id: str, order: Order) -> AsyncIterator[Graph]:
        """A factory gets the run's settings again, since they may decide the graph's shape."""
        assistant_id = order.assistant_id or self.assistant_id
        ids = {"thread_id": thread_id, "graph_id": self.name, "assistant_id": assistant_id}
        config = order.config | {"configurable": order.config.get("configurable", {}) | ids}
        opened = self.deployed.open(
            cast(RunnableConfig, config),
            context=order.context,
            for_run=False,
            store=self.store_of(order.client) if order.client else None,
        )
        async with contextlib.AsyncExitStack() as stack:
            try:
                graph = await stack.enter_async_context(opened)
            except Exception as error:
                if isinstance(error, Refused | DatabaseDown) or not (order.config or order.context):
                    raise
                # Callers log it, and its message may quote a secret from those settings.
                cause = f"The factory of {self.name} raised {origin_of(error)}."
                raise RuntimeError(cause) from None
            yield graph

    @asynccontextmanager
    async def for_thread(self, thread: ThreadRow) -> AsyncIterator[Graph]:
        order = Order(client=thread.client_id)
        if self.deployed.is_factory and thread.last_run:
            order = Order.load((await run_by_key(thread.last_run)).work_order)
        async with self.for_reading(thread.thread_id, order) as graph:
            yield graph

    def retry_delay(self, error: BaseException, failures: int) -> float | None:
        retry = self.options.retry
        if retry and retry.covers(error) and failures < retry.attempts:
            return retry.delay(failures)
        return None


@functools.cache
def catalog() -> Catalog:
    addressing.install()
    try:
        return load_catalog(settings.INTERLOCK_CONFIG)
    except ConfigError as error:
        raise CommandError(str(error)) from error


@functools.cache
def deployments() -> dict[str, Deployment]:
    return {name: Deployment(graph) for name, graph in catalog().graphs.items()}


def find_deployment(assistant: str) -> Deployment:
    """By graph name or assistant id."""
    known = deployments()
    found = known.get(assistant) or next(
        (each for each in known.values() if each.assistant_id == assistant), None
    )
    if found is None:
        raise NotFound(f"Graph {assistant!r} is not deployed. There are: {', '.join(known)}.")
    return found
