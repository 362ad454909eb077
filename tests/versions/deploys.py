"""A thread whose graph can be swapped between runs, with the worker's code in this process."""

import inspect
import uuid
from pathlib import Path

from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

from consistency.approvals.actions import open_actions
from consistency.approvals.bare_answers import note_sent, waiting_on
from consistency.base import payloads
from consistency.base.values.trust import trust
from consistency.engine.attempt import RunAttempt
from consistency.engine.patches import patch_langgraph
from consistency.operations.runs.accept import NO_RESUME, accept_run
from consistency.operations.runs.retry import retry_run
from consistency.queue.claims import claim_runs
from consistency.records.principal import Principal, Scope
from consistency.records.runs.rows import NewRun, run_by_key
from consistency.records.runs.spec import RunSpec
from portal.deployment import Deployment
from portal.graphs.catalog import DeployedGraph
from portal.graphs.factories import Factory, compile_graph
from portal.graphs.options import GraphOptions
from tests.support.holds import StoredThread, sql

trust(folders=[Path(__file__).parent])


def state(**fields):
    return TypedDict("State", fields)


def graph_of(schema, nodes, edges=None, **options):
    """With no `edges`, the nodes run one after the other."""
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node, input_schema=schema)
    for source, target in edges or zip([START, *nodes], nodes, strict=False):
        if callable(target):
            builder.add_conditional_edges(source, target)
        else:
            builder.add_edge(source, target)
    return builder.compile(**options)


class Thread:
    def __init__(self, graph, name=None, **options):
        self.name, self.stored = name or f"graph-{uuid.uuid4()}", StoredThread()
        self.key = self.stored.key
        self.deploy(graph, **options)

    @property
    def row(self):
        return sql("SELECT * FROM consistency_thread WHERE id = %s", self.key)[0]

    def deploy(self, graph, **options):
        self.graph = Factory(graph) if inspect.isfunction(graph) else compile_graph(graph)
        options = GraphOptions(**options)
        deployed = DeployedGraph(
            name=self.name, description=None, options=options, source=self.graph
        )
        patch_langgraph()
        self.deployment = Deployment(deployed)

    async def send(self, input=None, *, resume=NO_RESUME, strategy="enqueue", **order):
        if input is None:
            await note_sent(await waiting_on(self.key))  # As a client that has read the state.
        order = RunSpec(input=input, **order)
        await self.deployment.stamp("thread", order)
        caller = Principal(self.row.client_id, "test", [Scope.ANSWER])
        new = NewRun(self.name, order, strategy=strategy)
        return await accept_run(caller, "thread", new, resume=resume)

    async def work(self, attempts=None):
        """Run whatever is ready. `attempts` gains each one as it starts."""
        attempts = [] if attempts is None else attempts
        graphs = {self.name: self.deployment}
        while claims := [each async for each in claim_runs(uuid.uuid4(), graphs, 1)]:
            attempts.append(RunAttempt(claims[0], self.deployment))
            await attempts[-1].run()

    async def run(self, input=None, **order):
        """Return the run's error as text, or None."""
        self.last = await self.send(input, **order)
        return await self.error_of(self.last)

    async def retry(self):
        self.last = await retry_run(self.last.id, by="test")
        return await self.error_of(self.last)

    async def error_of(self, run):
        await self.work()
        run = await run_by_key(run.id)
        assert run.finished_at
        failure = run.outcome and payloads.load(run.outcome)["failure"]
        if failure:
            print(failure["traceback"])
        return f"{failure['error']}: {failure['message']}" if failure else None

    @property
    def reading(self):
        return self.deployment.state_of(self.graph, self.key, "thread")

    async def values(self):
        return (await self.reading.current()).values

    async def questions(self):
        return [action.question for action in await open_actions(self.key)]

    def count(self, table):
        return len(self.stored.rows(f"consistency_{table}"))
