"""One tour of the Python SDK, through every route that it can call."""

import uuid

from django.urls import resolve

from tests.resources.users import User

ONE, YEARLY = {"input": {"n": 1}}, "0 0 1 1 *"


def tour_assistants(sdk):
    assistant = sdk.assistants.create("nested", name="first")["assistant_id"]
    assert sdk.assistants.update(assistant, name="second")["version"] == 2
    assert len(sdk.assistants.get_versions(assistant)) == 2
    sdk.assistants.set_latest(assistant, 1)
    assert sdk.assistants.get(assistant)["name"] == "first"
    assert len(sdk.assistants.search(name="first")) == sdk.assistants.count(name="first") == 1
    assert "inner" in [node["id"] for node in sdk.assistants.get_graph(assistant)["nodes"]]
    assert "n" in sdk.assistants.get_schemas(assistant)["state_schema"]["properties"]
    assert "inner" in sdk.assistants.get_subgraphs(assistant)
    assert [*sdk.assistants.get_subgraphs(assistant, namespace="inner")] == ["inner"]
    sdk.assistants.delete(assistant)


def tour_threads(sdk):
    thread = sdk.threads.create()["thread_id"]
    sdk.threads.update(thread, metadata={"tour": 1})
    sdk.runs.wait(thread, "doubler", **ONE)
    assert next(sdk.threads.join_stream(thread, last_event_id="-")).event == "metadata"
    place = sdk.threads.update_state(thread, {"n": 5})["checkpoint"]
    for where in ({}, {"checkpoint": place}, {"checkpoint_id": place["checkpoint_id"]}):
        assert sdk.threads.get_state(thread, **where)["values"] == {"n": 5}
    assert [each["values"]["n"] for each in sdk.threads.get_history(thread, limit=2)] == [5, 2]
    assert len(sdk.threads.search(metadata={"tour": 1})) == sdk.threads.count() == 1
    copy = sdk.threads.copy(thread)["thread_id"]
    assert sdk.threads.get(copy)["values"] == {"n": 5}
    sdk.threads.prune([copy])
    sdk.threads.delete(thread)
    assert sdk.threads.count() == 0


def tour_runs(sdk):
    for thread in (None, sdk.new_thread()):
        assert sdk.runs.wait(thread, "doubler", **ONE) == {"n": 2}
        assert list(sdk.runs.stream(thread, "doubler", **ONE))[-2].data == {"n": 2}
        run = sdk.runs.create(thread, "doubler", **ONE)["run_id"]
    assert sdk.runs.join(thread, run) == {"n": 2}
    assert list(sdk.runs.join_stream(thread, run))[-1].event == "end"
    assert len(sdk.runs.create_batch([{"assistant_id": "doubler", **ONE}] * 2)) == 2
    one, other = (sdk.runs.create(thread, "doubler", after_seconds=600, **ONE) for _ in range(2))
    sdk.runs.cancel(thread, one["run_id"])
    sdk.runs.cancel_many(thread_id=thread, run_ids=[other["run_id"]])
    assert sdk.runs.get(thread, other["run_id"])["status"] == "interrupted"
    sdk.runs.delete(thread, one["run_id"])
    assert len(sdk.runs.list(thread)) == 4


def tour_crons(sdk):
    cron = sdk.crons.create("doubler", schedule=YEARLY, **ONE)["cron_id"]
    other = sdk.crons.create_for_thread(sdk.new_thread(), "doubler", schedule=YEARLY, **ONE)
    sdk.crons.update(other["cron_id"], enabled=False)
    assert [each["cron_id"] for each in sdk.crons.search(enabled=True)] == [cron]
    sdk.crons.delete(cron)
    assert sdk.crons.count() == 1


def tour_store(sdk):
    sdk.store.put_item(["a", "b"], "key", {"n": 1})
    assert sdk.store.get_item(["a", "b"], "key")["value"] == {"n": 1}
    assert sdk.store.list_namespaces()["namespaces"] == [["a", "b"]]
    sdk.store.delete_item(["a", "b"], "key")
    assert sdk.store.search_items(["a"])["items"] == []


def test_all_51_routes_of_the_sdk_are_served(cluster):
    sdk, called = User(cluster, str(uuid.uuid4())), set()
    sdk.raw.event_hooks["request"] = [
        lambda request: called.add((request.method, resolve(request.url.path).route))
    ]

    for tour in (tour_assistants, tour_threads, tour_runs, tour_crons, tour_store):
        tour(sdk)

    assert len(called) == 51
