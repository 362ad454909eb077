"""A factory makes other graphs for other runs, so none may be judged by the one made before."""

import pytest

from consistency import ConvertField, RenameField, idempotent_node, request_approval, versioned
from consistency.base import payloads
from consistency.base.connections import postgres
from consistency.base.errors import Invalid
from consistency.versions.survey import survey
from portal.notices.models import Destination
from tests.support.holds import sql
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_backfill import Fleet, command  # noqa: F401
from tests.versions.test_old_decisions import approves, rejects

pytestmark = pytest.mark.usefixtures("database")

TIMES_100 = ConvertField("amount", lambda amount: amount * 100)


def graph_with(field):
    return graph_of(state(**{field: int}), {"work": lambda _: None})


CONVERTED = {1: graph_with("amount"), 2: versioned(graph_with("amount"), {1: TIMES_100})}
RENAMED = {
    1: graph_with("amount"),
    2: versioned(graph_with("cents"), {1: [TIMES_100, RenameField("amount", "cents")]}),
}


def by_config(graphs, more=0):
    return lambda config: graphs[config["configurable"].get("version", 1) + more]


def by_context(graphs, default):
    def factory(runtime):
        context = runtime.execution_runtime and runtime.execution_runtime.context
        return graphs[(context or {}).get("version", default)]

    return factory


def at(version):
    return {"config": {"configurable": {"version": version}}}


def beside(thread):
    """Another thread in the same process."""
    other = Thread(thread.graph.function, thread.name)
    other.deployment = thread.deployment
    return other


async def stored(thread, graph):
    return (await thread.deployment.state_of(graph, thread.key, "thread").current()).values


@pytest.mark.parametrize("versions", [(1, 2), (2, 1)])
async def test_run_is_stamped_with_the_graph_of_its_own_config(versions):
    thread = Thread(by_config(CONVERTED))
    for version in versions:
        thread = beside(thread)
        assert await thread.run({"amount": 500}, **at(version)) is None
        assert await stored(thread, CONVERTED[version]) == {"amount": 500}
    # Workers report it, and others would take it for all that they can do.
    assert thread.deployment.schema is None


async def test_input_is_checked_against_the_graph_of_its_own_config():
    thread = Thread(by_config(RENAMED))
    assert await thread.run({"amount": 5}, **at(1)) is None
    with pytest.raises(Invalid, match="Use 'cents'"):
        await beside(thread).send({"amount": 5}, **at(2))


async def test_queued_input_is_migrated_when_a_deploy_changes_the_factory():
    for old, new in [
        (by_config(CONVERTED), by_config(CONVERTED, more=1)),
        (by_context(CONVERTED, 1), by_context(CONVERTED, 2)),
    ]:
        thread = Thread(old)
        run = await thread.send({"amount": 5})
        thread.deploy(new)
        assert await thread.error_of(run) is None
        assert await stored(thread, CONVERTED[2]) == {"amount": 500}


@pytest.mark.parametrize(("graphs", "field"), [(CONVERTED, "amount"), (RENAMED, "cents")])
async def test_graph_that_the_context_chooses_gets_its_input_as_sent(graphs, field):
    thread = Thread(by_context(graphs, 1))
    assert await thread.run({"amount": 1}) is None
    runs = [await thread.send({field: n}, context={"version": 2}) for n in (400, 500)]
    assert [await thread.error_of(run) for run in runs] == [None, None]
    assert await stored(thread, graphs[2]) == {field: 500}

    older = Thread(by_context(graphs, 2))
    assert await older.run({"amount": 5}, context={"version": 1}) is None
    assert await stored(older, graphs[1]) == {"amount": 5}


async def test_input_that_could_be_for_either_version_is_refused_after_a_deploy():
    thread = Thread(by_context(CONVERTED, 1))
    run = await thread.send({"amount": 500}, context={"version": 2})
    thread.deploy(by_context(CONVERTED, 2))
    assert "Send it again" in await thread.error_of(run)

    thread = Thread(by_context(RENAMED, 1))
    run = await thread.send({"amount": 5}, context={"user": "ann"})
    thread.deploy(by_context(RENAMED, 2))
    assert await thread.error_of(run) is None
    assert await stored(thread, RENAMED[2]) == {"cents": 500}


async def test_worker_checks_the_input_of_a_factory_that_needs_its_context():
    thread = Thread(lambda runtime: RENAMED[runtime.execution_runtime.context["version"]])

    assert "Use 'cents'" in await thread.run({"amount": 5}, context={"version": 2})
    assert thread.count("checkpoint") == 0
    assert await thread.run({"cents": 5}, context={"version": 2}) is None


async def test_oldest_threads_version_is_not_taken_for_the_deployed_one(command):  # noqa: F811
    graphs = CONVERTED | {3: versioned(graph_with("amount"), {1: TIMES_100, 2: TIMES_100})}
    fleet = Fleet()
    fleet.first = Thread(by_config(graphs))
    fleet.name, fleet.threads = fleet.first.name, [fleet.first, beside(fleet.first)]
    for version, thread in enumerate(fleet.threads, 1):
        await thread.run({"amount": 5}, **at(version))
    fleet.deploy(by_config(graphs | {2: graphs[3]}))

    assert (await survey(fleet.code)).behind == 1
    assert await fleet.backfill() == ("finished", 1, 0, 0)
    assert (await command(fleet, "check", "--json"))[1]["version"] == 3


def declares_inside():
    assert not postgres.is_in_transaction()  # Postgres would end it while a slow factory works.

    @idempotent_node
    def pay(state):
        return {}

    nodes = {"ask": lambda state: request_approval("pay", state) and None, "pay": pay}
    return graph_of(state(amount=int), nodes)


async def test_effect_declared_inside_a_factory_makes_its_input_strict():
    with pytest.raises(Invalid, match="amuont"):
        await Thread(declares_inside).send({"amuont": 5})


async def test_effect_declared_inside_a_factory_is_due_after_an_approval(monkeypatch):
    thread = Thread(declares_inside)
    await thread.run({"amount": 5})
    thread.deploy(declares_inside)  # As a process that has not made the graph yet.
    monkeypatch.setattr("portal.approved.deployments", lambda: {thread.name: thread.deployment})

    await approves(thread)

    due = sql("SELECT is_declared FROM consistency_dueeffect WHERE thread_id = %s", thread.key)
    assert [each.is_declared for each in due] == [True]


async def test_notice_of_a_decision_neither_waits_for_a_factory_nor_shows_a_secret(monkeypatch):
    made = []

    def renamed():
        made.append(postgres.is_in_transaction())
        changes = [RenameField("amount", "cents"), ConvertField("cents", lambda _: 1 / 0)]
        return versioned(graph_with("cents"), {1: changes})

    thread = Thread(declares_inside)
    await thread.run({"amount": 987654321})
    thread.deploy(renamed)
    assert "MigrationFailed" in await thread.run(resume=True)
    thread.deploy(renamed, secret_fields=["cents"])  # As a process that has not made the graph yet.
    monkeypatch.setattr("portal.masking.deployments", lambda: {thread.name: thread.deployment})
    hook = await Destination.objects.acreate(
        name=thread.name,
        channel="webhook",
        graph_id=thread.name,
        events=["action.decided"],
        has_arguments=True,
    )

    await rejects(thread)

    (notice,) = sql("DELETE FROM portal_notice WHERE destination_id = %s RETURNING body", hook.id)
    assert not any(made)
    assert b"987654321" not in payloads.load(notice.body)
