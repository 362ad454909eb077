import uuid

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError


def test_new_thread_is_idle_and_empty(basics):
    thread = basics.sdk.threads.create(metadata={"topic": "a\0b", "n": 1.0})

    assert basics.sdk.threads.get(thread["thread_id"]) == thread
    assert (thread["status"], thread["metadata"]) == ("idle", {"topic": "a\0b", "n": 1.0})
    assert basics.sdk.threads.get_state(thread["thread_id"])["values"] == {}
    assert basics.sdk.threads.get_history(thread["thread_id"]) == []


def test_chosen_id_is_created_once(basics):
    thread_id = f"order {uuid.uuid4()} é?#%"
    first = basics.sdk.threads.create(thread_id=thread_id, metadata={"first": True})

    with pytest.raises(ConflictError):
        basics.sdk.threads.create(thread_id=thread_id)
    assert basics.sdk.threads.create(thread_id=thread_id, if_exists="do_nothing") == first
    assert basics.sdk.runs.wait(thread_id, "builder", input={"n": 1}) == {"n": 2}


@pytest.mark.parametrize("thread_id", ["a/b", "a\0", "..", "x" * 256])
def test_id_that_no_url_could_name_is_refused(basics, thread_id):
    with pytest.raises(UnprocessableEntityError):
        basics.sdk.threads.create(thread_id=thread_id)


def test_run_stamps_its_graph_and_values_on_the_thread(basics):
    thread_id = basics.new_thread()
    run = basics.sdk.runs.create(thread_id, "arithmetic", input={"n": 1})
    basics.sdk.runs.join(thread_id, run["run_id"])

    thread = basics.sdk.threads.get(thread_id)

    assert thread["metadata"] == {"graph_id": "arithmetic", "assistant_id": run["assistant_id"]}
    assert (thread["status"], thread["values"]) == ("idle", {"n": 4})
    assert basics.sdk.runs.wait(thread_id, run["assistant_id"], input={"n": 2}) == {"n": 6}


def test_history_pages_filters_and_leads_to_each_state(basics):
    threads, thread = basics.sdk.threads, basics.new_thread()
    basics.sdk.runs.wait(thread, "arithmetic", input={"n": 1})

    history = threads.get_history(thread)

    assert [state["values"] for state in history] == [{"n": 4}, {"n": 2}, {"n": 1}, {}]
    assert history[0] == threads.get_state(thread)
    middle = history[1]["checkpoint"]
    assert history[0]["parent_checkpoint"] == middle
    assert threads.get_state(thread, checkpoint=middle) == history[1]
    assert threads.get_state(thread, checkpoint_id=middle["checkpoint_id"]) == history[1]
    assert threads.get_history(thread, before=middle, limit=1) == history[2:3]
    assert threads.get_history(thread, before=middle["checkpoint_id"]) == history[2:]
    assert threads.get_history(thread, metadata={"source": "input"}) == history[3:]
    with pytest.raises(NotFoundError):
        threads.get_state(thread, checkpoint_id=str(uuid.uuid4()))


def test_subgraph_history_is_read_by_its_namespace(basics):
    thread = basics.new_thread()
    basics.sdk.runs.wait(thread, "nested", input={"n": 1})
    tasks = [task for state in basics.sdk.threads.get_history(thread) for task in state["tasks"]]
    (inner,) = [task["checkpoint"] for task in tasks if task["name"] == "inner"]

    history = basics.sdk.threads.get_history(thread, checkpoint=inner)

    assert [state["next"] for state in history] == [[], ["two"], ["one"], ["__start__"]]
