"""Values that `==` cannot compare, edits that a deploy overtakes, and a change of key."""

import contextlib
import math
import secrets
from types import SimpleNamespace
from typing import Any

import numpy
import pytest
from asgiref.sync import sync_to_async
from django.db import connections
from langgraph.types import interrupt

from consistency import ConvertField, RenameNode, versioned
from consistency.approvals.actions import open_actions
from consistency.base.encryption_keys import SETTING, keyring
from consistency.base.values.codec import encode
from consistency.operations.reencrypt import rewrite_all
from consistency.records.graph_schemas import record_schema
from consistency.records.question import Question
from consistency.versions import rewrite
from consistency.versions.stored import load_threads
from consistency.versions.sweep import try_thread
from consistency.versions.undo import Selection, undo
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_backfill import RENAME, V2
from tests.versions.test_migrating import TO_CENTS, nested, one_node, paused, to_cents

pytestmark = pytest.mark.usefixtures("database")

ARRAY = numpy.array([1.5, math.nan])
awkward = pytest.mark.parametrize(
    "value", [math.nan, ARRAY, {"weights": ARRAY}], ids=["nan", "array", "dict"]
)


async def planned(thread):
    (stored,) = await load_threads([thread.key])
    trial = await try_thread(thread.deployment, stored)
    assert isinstance(trial.result, rewrite.Rewrite), trial.result
    await record_schema(trial.schema)
    return trial.result


async def backfilled(thread):
    assert await rewrite.apply([await planned(thread)])


@awkward
@pytest.mark.parametrize("is_gate", [False, True])
async def test_question_about_an_awkward_value_is_migrated_unrevised(value, is_gate):
    def build(field, node):
        def review(state):
            return {"answer": is_gate or interrupt(state["pending_action"])}

        fields = state(**{field: int}, pending_action=Any, answer=bool)
        return graph_of(fields, {node: review}, interrupt_before=[node] * is_gate)

    thread = Thread(build("amount", "review"))
    assert await thread.run({"amount": 5, "pending_action": value}) is None
    thread.deploy(versioned(build("cents", "confirm"), {1: [to_cents, RENAME]}))
    await backfilled(thread)

    (action,) = await open_actions(thread.key)
    assert (action.question.nodes, action.revision) == (["confirm"], 0)
    assert await (thread.run() if is_gate else thread.run(resume=True)) is None
    values = await thread.values()
    assert (values["cents"], values["answer"]) == (500, True)
    assert encode(values["pending_action"]) == encode(value)


async def test_gate_shows_a_converted_value_anew_even_if_it_was_zero():
    def build():
        return graph_of(state(pending_action=int), {"pay": lambda _: None}, interrupt_before="*")

    thread = Thread(build())
    await thread.run({"pending_action": 0})
    thread.deploy(versioned(build(), {1: ConvertField("pending_action", lambda n: n + 30)}))
    await backfilled(thread)

    (action,) = await open_actions(thread.key)
    assert (action.question.value, action.revision) == (30, 1)


async def test_queued_input_is_converted_to_an_array():
    def build():
        return graph_of(state(weights=Any), {"train": lambda _: None})

    thread = Thread(build())
    await thread.run({"weights": [1, 2]})
    queued = await thread.send({"weights": [3, 4]})
    thread.deploy(versioned(build(), {1: ConvertField("weights", numpy.array)}))
    await backfilled(thread)

    assert await thread.error_of(queued) is None
    assert encode((await thread.values())["weights"]) == encode(numpy.array([3, 4]))


async def test_supersteps_that_a_deploy_overtakes_are_applied_in_the_new_shape():
    thread = Thread(one_node("amount"))
    steps = [[({"amount": 5}, "review")]]
    run = await thread.send(edit={"values": None, "as_node": None, "supersteps": steps})
    thread.deploy(V2)

    assert await thread.error_of(run) is None
    assert await thread.values() == {"cents": 500, "paid": []}


async def test_edit_of_a_subgraph_that_a_deploy_overtakes_stays_in_that_subgraph():
    thread = await paused(nested("amount", "review"))
    (question,) = await thread.questions()
    edit = {"values": {"amount": 7}, "as_node": "first", "ns": question.place["ns"]}
    run = await thread.send(edit=edit)
    renames = [RENAME, RenameNode("review_outer", "confirm_outer")]
    thread.deploy(versioned(nested("cents", "confirm"), {1: TO_CENTS + renames}))

    assert await thread.error_of(run) is None
    assert (await thread.values())["cents"] == 500
    assert await thread.run(resume="yes") is None
    assert (await thread.values())["paid"] == [("yes", 700)]


@pytest.fixture
async def keys(monkeypatch):
    """Encrypts until it is rotated, which is to no key: the database is shared."""
    key = secrets.token_hex(32)

    def use(setting):
        monkeypatch.setenv(SETTING, setting)
        keyring.cache_clear()

    def rotate():
        use(f"none,{key}")

    @sync_to_async
    def reencrypt():
        rotate()
        with contextlib.closing(connections["default"]):
            list(rewrite_all())
        use("")

    use(key)
    yield SimpleNamespace(rotate=rotate, reencrypt=reencrypt)
    await reencrypt()


@pytest.mark.parametrize("is_reencrypted", [False, True])
async def test_migration_is_undone_after_a_change_of_key(keys, is_reencrypted):
    thread = await paused(one_node("amount"))
    thread.deploy(V2)
    await backfilled(thread)
    keys.rotate()
    thread.deploy(one_node("amount"))
    # Its question is asked again, now under the new key.
    assert "StateTooNew" in await thread.run(resume="yes")
    if is_reencrypted:
        await keys.reencrypt()

    assert (await undo(Selection(thread.name, above_version=1), "test")).restored == 1
    assert [each.nodes for each in await thread.questions()] == [["review"]]
    assert await thread.run(resume="yes") is None
    assert (await thread.values())["paid"] == [("yes", 5)]


@pytest.mark.parametrize("is_answered", [False, True])
async def test_question_that_is_reencrypted_during_its_migration_is_migrated(keys, is_answered):
    thread = await paused(one_node("amount"))
    (question,) = await thread.questions()
    if is_answered:
        await thread.send(resume="yes")
    thread.deploy(V2)
    keys.rotate()
    plan = await planned(thread)
    reseal = "UPDATE consistency_pendingaction SET question = %s WHERE thread_id = %s"
    sql(reseal, question.dump(), thread.key)

    assert await rewrite.apply([plan])
    (row,) = thread.stored.rows("consistency_pendingaction")
    assert Question.load(row.question).nodes == ["confirm"]
