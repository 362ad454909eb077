"""Search, patch, copy, prune, delete, forks and stateless runs, through the SDK."""

import uuid

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from tests.support.browser import settled
from tests.support.waiting import wait_for

STEPS = [{"updates": [{"values": {"n": 7}, "as_node": "one"}]}]


def once():
    return {"Idempotency-Key": str(uuid.uuid4())}


def ran(cluster, graph="arithmetic", metadata=None, **values):
    thread = cluster.sdk.threads.create(metadata=metadata)["thread_id"]
    cluster.sdk.runs.wait(thread, graph, input=values or {"n": 1})
    return thread


def test_search_and_count(basics):
    threads, mine = basics.sdk.threads, {"test": str(uuid.uuid4())}
    first = ran(basics, "builder", mine | {"tags": ["a", "b"], "odd": "a\0"}, n=1)
    second = ran(basics, "arithmetic", mine, n=5)
    unused = threads.create(metadata=mine, graph_id="builder")["thread_id"]
    assistant = threads.get(second)["metadata"]["assistant_id"]

    def found(metadata=None, **query):
        return [t["thread_id"] for t in threads.search(metadata=mine | (metadata or {}), **query)]

    assert threads.search(metadata=mine) == [threads.get(t) for t in (unused, second, first)]
    assert found({"tags": ["b"]}) == found(values={"n": 2}) == found(ids=[first]) == [first]
    assert found({"graph_id": "builder"}) == [unused, first]
    assert found({"assistant_id": assistant}) == [second]
    assert found(status="busy") == []
    assert found(sort_by="state_updated_at", sort_order="asc", limit=1, offset=1) == [second]
    assert found(sort_by="thread_id", sort_order="asc") == sorted([first, second, unused])
    assert threads.count(metadata=mine, status="idle") == 3
    assert threads.count(metadata=mine, values={"n": 2}) == 1
    paths = {"n": "values.n", "tag": "metadata.tags[-1]", "none": "values.n[3].x"}
    assert threads.search(ids=[first], select=["status"], extract=paths) == [
        {"status": "idle", "extracted": {"n": 2, "tag": "b", "none": None}}
    ]
    headers = basics.http.post("/threads/search", json={"metadata": mine, "limit": 2}).headers
    assert (headers["X-Pagination-Total"], headers["X-Pagination-Next"]) == ("3", "2")
    stranger = {"x-api-key": basics.new_key("another searcher")}
    assert basics.http.post("/threads/count", json={"metadata": mine}, headers=stranger).json() == 0


@pytest.mark.parametrize(
    "query",
    [
        {"values": {"messages": [1]}},
        {"metadata": {"odd": "a\0"}},
        {"select": ["config"]},
        {"extract": {"x": "values..n"}},
        {"ids": ["\0"]},
    ],
)
def test_search_that_cannot_be_honoured_is_refused_by_name(basics, query):
    with pytest.raises(UnprocessableEntityError, match=next(iter(query))):
        basics.sdk.threads.search(**query)


def test_patch_merges_metadata_and_sets_the_ttl(basics):
    threads, mark = basics.sdk.threads, str(uuid.uuid4())
    thread = threads.create(metadata={"a": 1, "b": 1}, ttl=5)["thread_id"]

    assert threads.update(thread, metadata={"b": mark})["metadata"] == {"a": 1, "b": mark}
    assert threads.get(thread, include=["ttl"])["ttl"]["ttl_minutes"] == 5
    ttl = {"ttl": 1.5, "strategy": "keep_latest"}
    assert threads.update(thread, metadata={}, ttl=ttl, return_minimal=True) is None
    assert threads.get(thread, include=["ttl"])["ttl"]["strategy"] == "keep_latest"
    assert threads.count(metadata={"b": mark}) == 1


def test_select_on_state_history_and_runs(basics):
    threads, thread = basics.sdk.threads, ran(basics, "builder")
    head = threads.get_state(thread)["checkpoint"]

    for place in ({}, {"checkpoint": head}, {"checkpoint_id": head["checkpoint_id"]}):
        state = threads.get_state(thread, select=["next", "values.n", "values.x"], **place)
        assert state == {"next": [], "values": {"n": 2}}
    assert threads.get_history(thread, limit=2, select=["next"]) == [
        {"next": []},
        {"next": ["one"]},
    ]
    (run,) = basics.sdk.runs.list(thread, select=["status", "kwargs"])
    assert (list(run), run["kwargs"]["input"]) == (["status", "kwargs"], {"n": 1})
    with pytest.raises(UnprocessableEntityError, match="nxt"):
        threads.get_state(thread, select=["nxt"])


def test_supersteps_make_a_thread_or_none(basics):
    threads, key, refused = basics.sdk.threads, once(), str(uuid.uuid4())
    steps = [
        *STEPS,
        {"updates": [{"values": None, "command": {"update": {"n": 0}}, "as_node": "one"}]},
    ]

    thread = threads.create(graph_id="arithmetic", supersteps=steps, headers=key)

    assert threads.create(graph_id="arithmetic", supersteps=steps, headers=key) == thread
    history = threads.get_history(thread["thread_id"])
    assert [(each["values"]["n"], each["next"]) for each in history] == [(0, ["two"]), (7, ["two"])]
    with pytest.raises(UnprocessableEntityError, match="one"):
        threads.create(thread_id=refused, graph_id="appender", supersteps=STEPS)
    with pytest.raises(NotFoundError):
        threads.get(refused)


def test_run_and_edit_fork_from_an_old_checkpoint(basics):
    threads, runs, thread = basics.sdk.threads, basics.sdk.runs, ran(basics)
    end, middle, *_ = threads.get_history(thread)

    assert runs.wait(thread, "arithmetic", checkpoint=middle["checkpoint"]) == end["values"]
    edited = threads.update_state(thread, {"n": 0}, checkpoint_id=middle["checkpoint_id"])
    assert threads.get_state(thread)["checkpoint"] == edited["checkpoint"]
    assert runs.wait(thread, "arithmetic", **edited) != end["values"]
    assert threads.get_state(thread, end["checkpoint"]) == end
    with pytest.raises(NotFoundError):
        runs.create(thread, "arithmetic", checkpoint_id=str(uuid.uuid4()))


def test_copy_then_prune_and_delete(basics):
    threads, thread, key = basics.sdk.threads, ran(basics, metadata={"a": 1}), once()
    original = threads.get(thread)

    copy = threads.copy(thread, headers=key)
    assert threads.copy(thread, headers=key) == copy
    assert (copy["values"], copy["metadata"]) == (original["values"], original["metadata"])
    assert threads.prune([thread, "unknown"], strategy="keep_latest") == {"pruned_count": 1}
    assert [each["values"] for each in threads.get_history(thread)] == [original["values"]]
    assert threads.prune([thread]) == {"pruned_count": 1}

    assert len(threads.get_history(copy["thread_id"])) == 4
    assert basics.sdk.runs.wait(copy["thread_id"], "builder", input={"n": 8}) == {"n": 9}
    threads.delete(copy["thread_id"])
    assert threads.search(ids=[thread, copy["thread_id"]]) == []


def test_copy_of_a_paused_thread_asks_for_itself_and_carries_no_answer(pauses):
    threads, thread = pauses.sdk.threads, ran(pauses, "two_in_a_row", given=1)

    copy = threads.copy(thread)["thread_id"]
    wait_for(lambda: threads.get(copy)["status"] == "interrupted", what="the copy asks")
    pauses.sdk.runs.wait(copy, "two_in_a_row", command={"resume": "yes"})

    assert threads.get_state(thread)["next"] == ["first"]
    assert threads.get_state(copy)["next"] == ["second"]
    with pytest.raises(ConflictError, match="could repeat"):
        threads.copy(copy)


def test_deleting_a_busy_thread_ends_its_run_and_frees_its_id(pauses, tmp_path):
    sdk, thread, key = pauses.sdk, pauses.new_thread(), once()
    (given := tmp_path / "file").touch()
    request = {"input": {"given": str(given)}, "headers": key}
    run = sdk.runs.create(thread, "fragile", **request)["run_id"]
    wait_for(lambda: sdk.threads.get_state(thread)["next"] == ["needs_file"], what="it waits")
    for refused in (sdk.threads.copy, lambda thread: sdk.runs.delete(thread, run)):
        with pytest.raises(ConflictError):
            refused(thread)

    path = f"/threads/{thread}/runs/{run}"
    with (
        pauses.http.stream("GET", f"{path}/join") as join,
        pauses.http.stream("GET", f"{path}/stream") as stream,
    ):
        sdk.threads.delete(thread)
        assert b"has been deleted" in join.read()
        assert b"event: end" in stream.read()
    sdk.threads.create(thread_id=thread)
    given.write_text("go")

    with pytest.raises(ConflictError, match="Idempotency-Key"):
        sdk.runs.create(thread, "fragile", **request)
    assert sdk.runs.wait(thread, "gate_before", input={"given": 1})["done"] == ["draft"]


def test_deleted_run_leaves_its_question_answerable(pauses):
    runs, thread = pauses.sdk.runs, ran(pauses, "plain", given="Go?")

    runs.delete(thread, runs.list(thread)[0]["run_id"])

    assert runs.list(thread) == []
    runs.create(thread, "plain", command={"resume": "yes"})
    assert settled(pauses, thread)["done"] == ["yes", "after"]


def test_stateless_runs_and_batches(basics):
    runs, key = basics.sdk.runs, once()
    batch = [{"assistant_id": "builder", "input": {"n": n}} for n in (1, 2)]

    assert runs.wait(None, "builder", input={"n": 1}) == {"n": 2}
    assert {"n": 2} in [part.data for part in runs.stream(None, "builder", input={"n": 1})]
    started = [(run["thread_id"], run["run_id"]) for run in runs.create_batch(batch, headers=key)]
    again = runs.create_batch(batch, headers=key)

    assert [(run["thread_id"], run["run_id"]) for run in again] == started
    assert [runs.join(*each) for each in started] == [{"n": 2}, {"n": 3}]
    count = "SELECT count(*) FROM consistency_thread"
    before = basics.sql(count)
    with pytest.raises(ConflictError):
        runs.create_batch([batch[0], {"assistant_id": "builder", "command": {"resume": 1}}])
    assert basics.sql(count) == before


def test_stateless_thread_goes_unless_it_is_kept_or_has_a_question(pauses, tmp_path):
    (given := tmp_path / "file").write_text("go")
    sdk, request = pauses.sdk, {"input": {"given": str(given)}}
    runs = [
        sdk.runs.create(None, "fragile", **request),
        sdk.runs.create(None, "fragile", on_completion="keep", **request),
        sdk.runs.create(None, "plain", **request),
    ]
    for run in runs:
        sdk.runs.join(run["thread_id"], run["run_id"])
    gone, *_ = ids = [run["thread_id"] for run in runs]

    aged = "UPDATE consistency_thread SET updated_at = now() - interval '1 h'"
    pauses.sql(f"{aged} WHERE thread_id = ANY(%s)", ids)

    wait_for(lambda: len(sdk.threads.search(ids=ids)) == 2, what="the asker's thread is kept")
    with pytest.raises(NotFoundError):
        sdk.threads.get(gone)
