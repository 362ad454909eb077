"""The ledger under a graph that runs in this process, where statements can be seen."""

import re
import uuid
from collections import Counter
from types import SimpleNamespace

import pytest

from consistency.base.connections import postgres
from consistency.engine.execution import Execution
from consistency.engine.ledger_hook import LedgerHook
from consistency.operations.runs.accept import accept_run
from consistency.queue import status
from consistency.queue.claims import claim_runs
from consistency.records.graph_schemas import GraphSchema, record_schema
from consistency.records.principal import Principal, Scope
from consistency.records.runs.models import RunStatus
from consistency.records.runs.outcome import Outcome
from consistency.records.runs.rows import NewRun
from consistency.records.runs.spec import RunSpec
from consistency.versions.describe import describe
from tests.effects.threads import ORDER, Thread
from tests.graphs import effects as graphs
from tests.support.holds import StoredThread, sql

pytestmark = pytest.mark.usefixtures("database")


class InProcess(Thread):
    def __init__(self, folder, graph):
        super().__init__(folder, [], {})
        self.graph, self.stored = graph, StoredThread()
        (self.row,) = sql("SELECT * FROM consistency_thread WHERE id = %s", self.stored.key)

    async def run(self, work, **place):
        caller = Principal(self.row.client_id, "test", [Scope.ANSWER])
        await accept_run(caller, self.row.thread_id, NewRun(self.id, RunSpec()))
        limits = {self.id: SimpleNamespace(timeout=60, concurrency=None, fixed_schema_id=None)}
        (claim,) = [each async for each in claim_runs(uuid.uuid4(), limits, 1)]
        await record_schema(shape := GraphSchema.of(self.id, describe(self.graph)))
        config = {"configurable": {"thread_id": claim.thread_id, "checkpoint_ns": "", **place}}
        config["configurable"] |= self.config["configurable"]
        await work(Execution(claim, RunSpec(), self.graph, shape, config, None, None).config)
        await status.finish(claim.fence, claim.id, Outcome(status=RunStatus.SUCCESS))

    async def invoke(self, input, **place):
        await self.run(lambda config: self.graph.ainvoke(input, config, durability="sync"), **place)


async def test_effect_adds_two_writes_and_a_model_call_one(tmp_path, monkeypatch):
    statements, fetch = Counter(), postgres.fetch

    async def counting(statement, **params):
        if re.search(r"(INSERT INTO|UPDATE) consistency_effect", statement):
            statements[params.get("name") or "result"] += 1
        return await fetch(statement, **params)

    monkeypatch.setattr(postgres, "fetch", counting)

    await InProcess(tmp_path, graphs.thinking).invoke(ORDER)

    assert statements == {"think": 1, "charge": 1, "result": 1}


async def test_recorded_model_call_is_not_paid_for_again(tmp_path, monkeypatch):
    thread, put_writes = InProcess(tmp_path, graphs.thinking), LedgerHook.before_writes

    def losing_the_nodes_writes(self, config, writes, task_id, task_path):
        if task_path.endswith("think"):
            self.ledger.fail(ConnectionError())
        return put_writes(self, config, writes, task_id, task_path)

    async def fails(config):
        with pytest.raises(ConnectionError):
            await graphs.thinking.ainvoke(ORDER, config, durability="sync")

    with monkeypatch.context() as patch:
        patch.setattr(LedgerHook, "before_writes", losing_the_nodes_writes)
        await thread.run(fails)
    await thread.invoke(None)

    assert thread.calls() == ["think", "charge"]
