"""The graphs of the configured `langgraph.json`, as the API and the worker use them."""

import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

from django.conf import settings
from django.core.management import CommandError
from langchain_core.runnables import RunnableConfig

from consistency.approvals import addressing
from consistency.checkpoints.shapes import record_shape
from consistency.refusals import NotFound
from consistency.runs.order import Order
from consistency.runs.rows import run_by_key
from consistency.threads.rows import ThreadRow
from consistency.threads.state import Graph
from portal.graphs.catalog import Catalog, DeployedGraph, load_catalog
from portal.graphs.config import ConfigError
from portal.graphs.governance import uses_policy
from portal.graphs.shape import describe


class Deployment:
    def __init__(self, deployed: DeployedGraph) -> None:
        self.deployed = deployed
        self.name = deployed.name
        self.options = deployed.options
        self.assistant_id = deployed.assistant_id
        self.has_policy = uses_policy(getattr(deployed.source, "function", deployed.source))
        self._shape: int | None = None

    @asynccontextmanager
    async def for_run(
        self, config: RunnableConfig, context: Any
    ) -> AsyncIterator[tuple[Graph, int]]:
        async with self.deployed.open(config, context=context, for_run=True) as graph:
            shape = self._shape
            if shape is None or self.deployed.is_factory:
                shape = self._shape = await record_shape(self.name, describe(graph))
            yield graph, shape

    @asynccontextmanager
    async def for_reading(self, thread_id: str, order: Order) -> AsyncIterator[Graph]:
        """A factory gets the run's settings again, since they may decide the graph's shape."""
        ids = {"thread_id": thread_id, "graph_id": self.name, "assistant_id": self.assistant_id}
        config = order.config | {"configurable": order.config.get("configurable", {}) | ids}
        opened = self.deployed.open(
            cast(RunnableConfig, config), context=order.context, for_run=False
        )
        async with opened as graph:
            yield graph

    @asynccontextmanager
    async def for_thread(self, thread: ThreadRow) -> AsyncIterator[Graph]:
        order = Order()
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
