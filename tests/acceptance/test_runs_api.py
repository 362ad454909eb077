import uuid

import pytest
from langgraph_sdk.errors import NotFoundError

from tests.support.waiting import wait_for


def events(parts):
    return [(part.event, part.data) for part in parts]


def test_run_goes_from_pending_through_running_to_success(basics, tmp_path):
    runs, thread, release = basics.sdk.runs, basics.new_thread(), tmp_path / "go"

    run = runs.create(thread, "held", input={"release": str(release)}, metadata={"order": 7})

    assert (run["status"], run["metadata"]) == ("pending", {"order": 7})
    wait_for(lambda: runs.get(thread, run["run_id"])["status"] == "running")
    assert basics.sdk.threads.get(thread)["status"] == "busy"
    release.touch()
    assert runs.join(thread, run["run_id"])["done"] == [str(release)]
    assert runs.get(thread, run["run_id"])["status"] == "success"


def test_join_returns_that_runs_result_after_the_thread_has_moved_on(basics):
    runs, thread = basics.sdk.runs, basics.new_thread()
    first = runs.create(thread, "builder", input={"n": 1})
    runs.wait(thread, "builder", input={"n": 10})

    assert runs.join(thread, first["run_id"]) == {"n": 2}


def test_runs_are_listed_newest_first_by_page_and_status(basics):
    runs, thread = basics.sdk.runs, basics.new_thread()
    ids = [runs.create(thread, "builder", input={"n": n})["run_id"] for n in (1, "x", 3)]
    runs.join(thread, ids[-1])

    assert [run["run_id"] for run in runs.list(thread)] == ids[::-1]
    assert [run["run_id"] for run in runs.list(thread, limit=1, offset=2)] == ids[:1]
    assert [run["run_id"] for run in runs.list(thread, status="error")] == ids[1:2]


def test_failure_is_named_without_a_traceback_and_the_thread_stays_usable(basics):
    runs, thread = basics.sdk.runs, basics.new_thread()

    result = runs.wait(thread, "builder", input={"n": "x"}, raise_error=False)
    streamed = events(runs.stream(thread, "builder", input={"n": "x"}, stream_mode="updates"))

    error = {"error": "TypeError", "message": 'can only concatenate str (not "int") to str'}
    assert result == {"__error__": error}
    assert streamed[1] == ("error", error)
    assert basics.sdk.threads.get(thread)["status"] == "error"
    assert runs.wait(thread, "builder", input={"n": 1}) == {"n": 2}
    assert basics.sdk.threads.get(thread)["status"] == "idle"


def test_stream_has_each_mode_in_order(basics):
    created = []
    parts = basics.sdk.runs.stream(
        basics.new_thread(),
        "arithmetic",
        input={"n": 1},
        stream_mode=["values", "updates", "custom"],
        on_run_created=created.append,
    )

    assert events(parts) == [
        ("metadata", {"run_id": created[0]["run_id"], "attempt": 1}),
        ("values", {"n": 1}),
        ("updates", {"one": {"n": 2}}),
        ("values", {"n": 2}),
        ("custom", {"saw": 2}),
        ("updates", {"two": {"n": 4}}),
        ("values", {"n": 4}),
        ("end", {"run_id": created[0]["run_id"], "status": "success"}),
    ]


def test_subgraph_events_carry_their_namespace(basics):
    parts = basics.sdk.runs.stream(
        basics.new_thread(), "nested", input={"n": 1}, stream_mode="updates", stream_subgraphs=True
    )

    inner = [part.data for part in parts if part.event.startswith("updates|inner:")]
    assert inner == [{"one": {"n": 2}}, {"two": {"n": 4}}]


def test_tokens_stream_as_chunks_and_as_the_message_so_far(basics):
    message = {"role": "user", "content": "c b a"}
    parts = events(
        basics.sdk.runs.stream(
            basics.new_thread(),
            "chat",
            input={"messages": [message]},
            stream_mode=["messages-tuple", "messages"],
        )
    )

    assert [data[0]["content"] for name, data in parts if name == "messages"] == list("a b c")
    assert [data[0]["content"] for name, data in parts if name == "messages/partial"][-1] == "a b c"


async def test_stream_is_rejoined_through_another_web_process_where_it_left_off(basics):
    thread = basics.new_thread()
    whole = list(basics.sdk.runs.stream(thread, "arithmetic", input={"n": 1}))

    rest = basics.async_sdk(web=1).runs.join_stream(
        thread, whole[0].data["run_id"], last_event_id=whole[1].id
    )

    assert [part async for part in rest] == whole[2:]


def test_stream_whose_events_are_gone_says_so_and_still_gives_the_result(basics):
    thread = basics.new_thread()
    run_id = next(iter(events(basics.sdk.runs.stream(thread, "builder", input={"n": 1}))))[1][
        "run_id"
    ]
    assert basics.redis().delete(f"interlock:events:{run_id}")

    assert events(basics.sdk.runs.join_stream(thread, run_id)) == [
        ("gap", {"reason": "expired"}),
        ("values", {"n": 2}),
        ("end", {"run_id": run_id, "status": "success"}),
    ]


def test_missing_thread_graph_or_run_is_404_before_any_stream_byte(basics):
    runs, missing = basics.sdk.runs, str(uuid.uuid4())

    with pytest.raises(NotFoundError, match="Thread"):
        list(runs.stream(missing, "builder", input={"n": 1}))
    with pytest.raises(NotFoundError, match="'nope' is not deployed"):
        list(runs.stream(basics.new_thread(), "nope", input={"n": 1}))
    with pytest.raises(NotFoundError, match="Run"):
        list(runs.join_stream(basics.new_thread(), missing))
    assert runs.wait(missing, "builder", input={"n": 1}, if_not_exists="create") == {"n": 2}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"colour": "red"}, "'colour' is not supported"),
        ({"multitask_strategy": "later"}, "multitask_strategy"),
        ({"stream_mode": "everything"}, "'everything' is not supported"),
        ({"input": {}, "command": {"resume": 1}}, "either input or a command"),
        ({"config": {"configurable": {"__pregel_checkpointer": 1}}}, "set by the server"),
        ({"interrupt_before": ["won"]}, "no node 'won'"),
        ({"command": {"goto": "won"}}, "no node 'won'"),
    ],
)
def test_bad_parameter_is_refused_by_name_and_creates_nothing(basics, fields, named):
    thread = basics.new_thread()

    response = basics.http.post(
        f"/threads/{thread}/runs", json={"assistant_id": "builder", **fields}
    )

    assert response.status_code == 422
    assert named in response.json()["detail"]
    assert basics.sdk.runs.list(thread) == []


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b'{"assistant_id": ', 422, "Invalid JSON"),
        (b'{"assistant_id": "builder", "input": "\\ud83d"}', 422, "lone surrogate"),
        (b"[" * 100_000, 422, "nested"),
        (b"[]", 422, "JSON object"),
        (b" " * (26 * 2**20), 413, "25 MB"),
    ],
    ids=["cut short", "surrogate", "deep", "list", "large"],
)
def test_bad_body_is_refused_with_its_cause(basics, body, status, named):
    response = basics.http.post(f"/threads/{basics.new_thread()}/runs", content=body)

    assert response.status_code == status
    assert named in response.json()["detail"]
