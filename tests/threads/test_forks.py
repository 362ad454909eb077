"""Forks and pruning, with the worker's code in this process."""

import asyncio
import uuid
from typing import Annotated

import pytest
from langgraph.channels import DeltaChannel

from consistency import RenameField, versioned
from consistency.base.errors import Conflict, Forbidden
from consistency.engine.attempt import RunAttempt
from consistency.engine.execution import Execution
from consistency.operations.runs.accept import NO_RESUME, accept_run, fork_thread
from consistency.operations.threads.pruning import prune_thread
from consistency.queue import status
from consistency.queue.claims import claim_runs
from consistency.records.principal import Principal, Scope
from consistency.records.runs.models import Attempt
from consistency.records.runs.rows import NewRun, Start
from consistency.records.runs.spec import RunSpec
from tests.effects.threads import ORDER
from tests.effects.threads import Thread as Provider
from tests.graphs import basics, effects, pauses
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")


def caller(thread):
    return Principal(thread.row.client_id, "test", [Scope.ANSWER])


async def history(thread, ns=""):
    """Oldest first."""
    return (await thread.reading.history(ns, None, 100, None, None))[::-1]


async def before(thread, node, ns=""):
    found = next(each for each in await history(thread, ns) if node in each.next)
    return found.config["configurable"]["checkpoint_id"]


async def send_fork(thread, checkpoint_id, *, may_steer=True, resume=NO_RESUME, **order):
    new = NewRun(thread.name, RunSpec(**order), start=Start(checkpoint_id, may_steer))
    return await accept_run(caller(thread), "thread", new, resume=resume)


async def fork(thread, checkpoint_id, **order):
    return await thread.error_of(await send_fork(thread, checkpoint_id, **order))


def extend(items, updates):
    return [*items, *(item for update in updates for item in update)]


@pytest.mark.parametrize(
    ("node", "expected"), [("__start__", "ab"), ("a", "ab"), ("b", "ab"), ("b", "axb")]
)
async def test_fork_has_nothing_of_the_branch_it_leaves(node, expected):
    schema = state(n=int, done=Annotated[list, DeltaChannel(extend)])
    thread = Thread(graph_of(schema, dict([pauses.does("a"), pauses.does("b")])))
    await thread.run({"n": 1})
    old = await history(thread)

    update = {"update": {"done": ["x"]}} if "x" in expected else {}
    assert await fork(thread, await before(thread, node), **update) is None

    assert (await thread.values())["done"] == list(expected)
    assert (await history(thread))[: len(old)] == old


@pytest.mark.parametrize("dies_in", ["_new_turn", "_stream"])
async def test_fork_with_input_survives_a_crash_once(monkeypatch, dies_in):
    thread = Thread(pauses.chain(pauses.does("a")))
    await thread.run({"done": [1]})
    first_end = (await history(thread))[-1].config["configurable"]["checkpoint_id"]
    await thread.run({"done": [2]})
    run = await send_fork(thread, first_end, input={"done": [3]})
    real, reached = getattr(Execution, dies_in), asyncio.Event()

    async def then_hang(*args, **options):
        await real(*args, **options)
        reached.set()
        await asyncio.Future()

    with monkeypatch.context() as patch:
        patch.setattr(Execution, dies_in, then_hang)
        (claim,) = [c async for c in claim_runs(uuid.uuid4(), {thread.name: thread.deployment}, 1)]
        attempt = asyncio.create_task(RunAttempt(claim, thread.deployment).run())
        await reached.wait()
        attempt.cancel()
        await asyncio.wait([attempt])
    await status.requeue(claim.fence, claim.id, Attempt.Cause.CRASH)

    assert await thread.error_of(run) is None
    assert await thread.values() == {"done": [1, "a", 3, "a"]}
    assert [each.metadata["source"] for each in await history(thread)].count("fork") == 1


@pytest.mark.parametrize("edit", [None, {"values": {"given": 2}, "as_node": None}])
@pytest.mark.parametrize("graph", ["gate_before", "gate_after", "inner_before", "inner_after"])
async def test_fork_at_a_passed_gate_finds_it_shut(graph, edit):
    thread = Thread(getattr(pauses, graph))
    await thread.run({"given": 1})
    (gate,) = await thread.questions()
    await thread.run()

    assert await fork(thread, gate.gate["checkpoint_id"], edit=edit) is None
    if not await thread.questions():
        await thread.run()

    assert [each.nodes for each in await thread.questions()] == [["send"]]
    await thread.run()
    assert await thread.values() == {"given": 2 if edit else 1, "done": ["draft", "send"]}


@pytest.mark.parametrize("graph", ["plain", "nested"])
async def test_fork_asks_again_and_takes_no_old_answer(graph):
    thread = Thread(getattr(pauses, graph))
    await thread.run({"given": "Go?"})
    (question,) = await thread.questions()
    await thread.run(resume="first")
    asked_at = question.place["checkpoint_id"]

    with pytest.raises(Conflict, match="asks again"):
        await fork(thread, asked_at, resume="second")
    with pytest.raises(Forbidden, match="steer"):
        await fork(thread, asked_at, may_steer=False)
    for _ in range(2):  # The second leaves the first one's question behind.
        assert await fork(thread, asked_at) is None
    assert len(await thread.questions()) == 1
    await thread.run(resume="second")

    assert (await thread.values())["done"] == ["second", "after"]


async def test_edit_of_a_waiting_subgraph_keeps_its_question_open():
    thread = Thread(pauses.nested)
    await thread.run({"given": "Old?"})
    (question,) = await thread.questions()

    edit = {"values": {"given": "New?"}, "as_node": None}
    assert await fork(thread, question.place["checkpoint_id"], edit=edit) is None

    assert [each.value for each in await thread.questions()] == ["Old?"]
    await thread.run()
    assert [each.value for each in await thread.questions()] == ["New?"]
    await thread.run(resume="yes")
    assert (await thread.values())["done"] == ["yes", "after"]


async def test_entrypoint_forks():
    thread = Thread(basics.functional)
    await thread.run(1)
    first = await thread.values()
    await thread.run(5)

    assert await fork(thread, await before(thread, "functional")) is None
    assert await thread.values() == first


@pytest.mark.parametrize("is_migrated", [True, False])
async def test_fork_from_an_older_shape_is_migrated_or_refused(is_migrated):
    nodes = {"a": lambda state: {}, "b": lambda state: {"seen": dict(state)}}
    thread = Thread(graph_of(state(cost=int, seen=dict), nodes))
    await thread.run({"cost": 5})
    old, rows = await before(thread, "b"), thread.stored.rows("consistency_checkpoint")
    graph = graph_of(state(price=int, seen=dict), nodes)
    thread.deploy(versioned(graph, {1: [RenameField("cost", "price")]}) if is_migrated else graph)

    error = await fork(thread, old)

    if is_migrated:
        assert (await thread.values())["seen"] == {"price": 5}
    else:
        assert error.startswith("SchemaDrift")
        assert thread.count("checkpoint") == len(rows)
    kept = next(row for row in rows if row.checkpoint_id == old)
    assert kept in thread.stored.rows("consistency_checkpoint")


@pytest.mark.parametrize("node", ["charge", "pays_ships_and_asks"])
async def test_operators_fork_sends_nothing_again(tmp_path, node):
    thread, provider = Thread(effects.forkable), Provider(tmp_path, [], {})
    await thread.run(ORDER, config=provider.config)
    start, calls = await before(thread, node), provider.calls()

    run = await fork_thread(caller(thread), thread.row, start, has_policy=False)

    assert await thread.error_of(run) is None
    assert provider.calls() == calls == ["charge", "pay", "ship"]


async def test_graph_under_a_policy_is_not_forked():
    thread = Thread(pauses.chain(pauses.does("pay")))
    await thread.run({"given": 1})
    sql("INSERT INTO consistency_graph (graph_id, has_policy) VALUES (%s, true)", thread.name)

    with pytest.raises(Conflict, match="approval policies"):
        await fork(thread, await before(thread, "pay"))


async def test_pruning_leaves_a_gate_shut():
    thread = Thread(pauses.sibling_after)
    await thread.run({"given": 1})
    asked = next(each for each in await thread.questions() if not each.is_gate)

    await prune_thread(thread.key, "test")
    assert len(await history(thread)) == 1
    await thread.run(resume={asked.interrupt_id: "yes"})

    assert [each.nodes for each in await thread.questions()] == [["send"]]
    await thread.run()
    assert "send" in (await thread.values())["done"]
    await prune_thread(thread.key, "test")
    assert thread.count("checkpoint") == 1
