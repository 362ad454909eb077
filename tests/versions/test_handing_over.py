"""A run that neither old nor new code can take must fail, not pass back and forth."""

import json
import uuid

import pytest

from consistency import ConvertField, versioned
from consistency.engine.attempt import RunAttempt
from consistency.queue.claims import claim_runs
from consistency.records.runs.rows import run_by_key
from tests.support.holds import sql
from tests.versions.test_migrating import one_node, paused

pytestmark = pytest.mark.usefixtures("database")

WORKER = """
INSERT INTO consistency_worker (id, host, pid, graphs, shapes, is_spare, is_consuming, heartbeat_at)
VALUES (%s, '', 0, %s, %s, false, true, now() + interval '1 h')
"""
FAILING = versioned(one_node("amount"), {1: ConvertField("amount", lambda amount: amount / 0)})


@pytest.mark.parametrize("is_old_first", [False, True])
@pytest.mark.parametrize(
    ("graph", "sent", "error"),
    [(FAILING, {"amount": 1}, "MigrationFailed"), (one_node("cents"), {"cents": 1}, "SchemaDrift")],
)
async def test_run_that_no_worker_can_take_fails(graph, sent, error, is_old_first):
    thread = await paused(one_node("amount"))
    await thread.run(resume="yes")
    workers = [(uuid.uuid4(), thread.deployment)]
    thread.deploy(graph)
    workers.insert(is_old_first, (uuid.uuid4(), thread.deployment))
    for worker, code in workers:
        sql(WORKER, worker, [code.name], json.dumps({code.name: code.fixed_schema_id}))

    run = await thread.send(sent)
    for worker, code in workers * 2:
        for claim in [each async for each in claim_runs(worker, {code.name: code}, 1)]:
            await RunAttempt(claim, code).run()
    assert (await run_by_key(run.id)).status == "error"
    assert error in await thread.error_of(run)
