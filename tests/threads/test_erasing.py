"""Erasing a thread, with the worker's code in this process."""

import uuid

import pytest
from asgiref.sync import sync_to_async
from django.db import connections

from consistency import AddField, idempotent_node, versioned
from consistency.base.errors import Conflict
from consistency.operations.threads.erasing import erase_thread
from consistency.records.audit import chain
from consistency.records.threads.rows import create_thread
from tests.graphs import pauses
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

COLUMNS = """
SELECT table_name, column_name, data_type FROM information_schema.columns
WHERE table_schema = 'public' AND data_type IN ('bytea', 'text', 'jsonb')
"""
DESTINATION = """
INSERT INTO portal_destination (name, channel, is_active, secret, events, graph_id, has_arguments)
VALUES ('hook', 'webhook', true, '', '{action.opened}', %s, true)
"""


def tables_with(text):
    found = set()
    for table, column, kind in sql(COLUMNS):
        shown = f'"{column}"' if kind == "bytea" else f"convert_to(\"{column}\"::text, 'UTF8')"
        if sql(f"SELECT 1 FROM {table} WHERE position(%s IN {shown}) > 0", text.encode()):
            found.add(table.partition("_")[2])
    return found


def verified():
    try:
        return chain.verify()
    finally:
        connections.close_all()


async def test_content_goes_everywhere_while_chain_and_global_key_hold():
    secret, order, paid = uuid.uuid4().hex, uuid.uuid4().hex, []

    def pay(state):
        paid.append(state["order"])
        return {"done": [state["given"]]}

    def build(**more):
        nodes = {"pay": idempotent_node(["order"], scope="global")(pay), "ask": pauses.ask}
        return graph_of(state(order=str, given=str, done=list, **more), nodes)

    thread = Thread(build())
    sql(DESTINATION, thread.name)
    await thread.run({"order": order, "given": secret})
    thread.deploy(versioned(build(tip=int), {1: [AddField("tip", 0)]}))
    assert await thread.run(resume=secret) is None
    client = thread.row.client_id
    assert tables_with(secret) >= {"statemigration", "auditdetail", "effect", "notice", "run"}

    assert await erase_thread(thread.key, "test")

    assert tables_with(secret) == set()
    assert (await sync_to_async(verified)())[1] > 0
    assert not await erase_thread(thread.key, "test")
    thread.key = (await create_thread(client, "thread", {})).id
    error = await thread.run({"order": order, "given": "again"})
    assert ("erased with the result" in error, paid) == (True, [order])


async def test_unsettled_effect_refuses_it():
    def pay(state):
        raise TimeoutError

    thread = Thread(graph_of(state(n=int), {"pay": idempotent_node(pay)}))
    assert (await thread.run({"n": 1})).startswith("OutcomeUnknown")

    with pytest.raises(Conflict, match="no outcome"):
        await erase_thread(thread.key, "test")
    assert thread.count("checkpoint")


async def test_action_under_a_policy_refuses_it():
    thread = Thread(pauses.refund)
    await thread.run({"given": "5"})
    sql(
        """INSERT INTO consistency_rule (name, is_active, graph_id, action, field, comparison,
        value, "group", approvals, escalate_to)
        VALUES ('', true, %s, '', '', '>', '', '', 1, '')""",
        thread.name,
    )

    with pytest.raises(Conflict, match="policy"):
        await erase_thread(thread.key, "test")
    assert len(await thread.questions()) == 1
