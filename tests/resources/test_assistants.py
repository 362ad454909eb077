import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError


def create(user, graph="echo", model="small", **fields):
    config = {"configurable": {"model": model}}
    return user.assistants.create(graph, config, **fields)["assistant_id"]


def test_run_gets_its_assistants_settings_under_its_own(me):
    assistant, thread = create(me, context={"tone": "dry", "language": "en"}), me.new_thread()

    own = {"config": {"configurable": {"user": "ann"}}, "context": {"language": "fr"}}
    assert me.run(assistant.upper(), thread, **own)["seen"] == {
        "model": "small",
        "user": "ann",
        "assistant_id": assistant,
        "context": {"tone": "dry", "language": "fr"},
    }
    assert me.runs.list(thread)[0]["assistant_id"] == assistant
    assert me.threads.get(thread)["metadata"]["assistant_id"] == assistant

    default = me.assistants.get("echo")["assistant_id"]
    assert me.run(default, thread)["seen"]["model"] is None
    assert me.threads.get(thread)["metadata"]["assistant_id"] == default


def test_factory_is_drawn_with_the_assistants_settings(me):
    nodes = me.assistants.get_graph(create(me, "tailored", "large"))["nodes"]

    assert "large" in [node["id"] for node in nodes]


def test_each_change_is_a_version_that_can_be_brought_back(me):
    assistant = create(me, name="Clerk", metadata={"team": "a\0b"})
    change = {"config": {"configurable": {"model": "large"}}, "metadata": {"tried": True}}

    second = me.assistants.update(assistant, **change)
    assert (second["version"], second["name"]) == (2, "Clerk")
    assert second["metadata"] == {"team": "a\0b", "tried": True}
    assert me.run(assistant)["seen"]["model"] == "large"

    assert me.assistants.set_latest(assistant, 1)["metadata"] == {"team": "a\0b"}
    assert me.run(assistant)["seen"]["model"] == "small"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: me.assistants.update(assistant, name=name), "abcd"))
    versions = me.assistants.get_versions
    assert [each["version"] for each in versions(assistant)] == [6, 5, 4, 3, 2, 1]
    assert [each["version"] for each in versions(assistant, {"tried": True})] == [2]
    with pytest.raises(NotFoundError, match="no version 9"):
        me.assistants.set_latest(assistant, 9)


def test_turn_under_a_policy_keeps_the_version_that_it_began_with(me):
    assistant, thread = create(me, "governed"), me.new_thread()
    me.run(assistant, thread, config={"configurable": {"user": "ann"}})
    me.assistants.update(assistant, config={"configurable": {"model": "large"}})
    answer = {"input": None, "command": {"resume": "yes"}}

    with pytest.raises(ConflictError, match="`assistant_id` cannot change"):
        me.run(create(me, "governed", "large"), thread, **answer)
    seen = me.run(assistant, thread, **answer)["seen"]
    assert (seen["model"], seen["user"]) == ("small", "ann")


def test_search_filters_sorts_and_pages(me):
    for name in ("Clerk 100%", "clerk b", "Judge"):
        create(me, name=name, metadata={"tags": {"mine": [1, 2]}})
    search, mine = me.assistants.search, {"tags": {"mine": [2]}}

    assert me.assistants.count(metadata=mine) == 3
    assert me.assistants.count(graph_id="echo") == 4
    assert me.assistants.count(name="CLERK") == 2
    assert search(name="%", select=["name"]) == [{"name": "Clerk 100%"}]
    options = {"metadata": mine, "limit": 2, "sort_order": "asc", "response_format": "object"}
    first = search(**options)
    last = search(offset=int(first["next"]), **options)
    assert ([each["name"] for each in last["assistants"]], last["next"]) == (["Judge"], None)
    (default,) = search(graph_id="echo", metadata={"created_by": "system"})
    assert default["description"] == "Returns its settings."


def test_creating_twice_is_refused_unless_asked_for(me):
    chosen = create(me, assistant_id=str(uuid.uuid4()))
    with pytest.raises(ConflictError):
        create(me, assistant_id=chosen)
    assert create(me, model="large", assistant_id=chosen, if_exists="do_nothing") == chosen
    assert me.assistants.get(chosen)["config"] == {"configurable": {"model": "small"}}

    once = {"headers": {"Idempotency-Key": "once"}}
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: create(me, **once), range(4)))) == 1
    with pytest.raises(UnprocessableEntityError, match="different request"):
        create(me, model="large", **once)


def test_bad_assistants_are_refused_and_defaults_are_fixed(me):
    with pytest.raises(NotFoundError, match="not deployed"):
        create(me, "ecko")
    with pytest.raises(UnprocessableEntityError, match="__pregel_checkpointer"):
        me.assistants.create("echo", {"configurable": {"__pregel_checkpointer": 1}})
    with pytest.raises(ConflictError, match="default assistant"):
        me.assistants.delete("echo")
    with pytest.raises(ConflictError, match="already exists"):
        create(me, assistant_id=me.assistants.get("echo")["assistant_id"])
    assert me.assistants.count(name="Untitled") == 0


def test_assistant_is_its_clients_alone_until_deleted(me, stranger):
    assistant = create(me)

    assert stranger.assistants.count(name="Untitled") == 0
    theirs = stranger.assistants
    for reach in (theirs.get, theirs.update, theirs.delete, theirs.get_versions, theirs.get_graph):
        with pytest.raises(NotFoundError):
            reach(assistant)
    with pytest.raises(NotFoundError):
        stranger.run(assistant)
    me.assistants.delete(assistant)
    with pytest.raises(NotFoundError):
        me.run(assistant)


def test_threads_are_deleted_with_their_assistant_only_if_asked(me, stranger):
    first, second = create(me), create(me)
    create(stranger, assistant_id=second)
    threads = [user.new_thread() for user in (me, me, stranger)]
    for user, assistant, thread in zip(
        (me, me, stranger), (first, second, second), threads, strict=True
    ):
        user.run(assistant, thread)

    me.assistants.delete(first)
    me.assistants.delete(second, delete_threads=True)

    assert me.threads.get(threads[0]) and stranger.threads.get(threads[2])
    with pytest.raises(NotFoundError):
        me.threads.get(threads[1])
