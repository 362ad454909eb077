"""A value comes back exactly, or fails when written with the last good state intact."""

import pytest

AWKWARD = {"k\0ey": ["nul \0", "line\nbreak\r\u2028", "😀", "", 2**63, -0.0, 1e-320, None, {}]}


def test_any_json_comes_back_through_wait_stream_state_and_history(basics):
    sdk, thread = basics.sdk, basics.new_thread()

    waited = sdk.runs.wait(thread, "values", input={"echo": AWKWARD})
    parts = list(sdk.runs.stream(thread, "values", input={"echo": AWKWARD}, stream_mode="updates"))

    state, (newest, *_) = sdk.threads.get_state(thread), sdk.threads.get_history(thread)
    for values in (waited, parts[1].data["produce"], state["values"], newest["values"]):
        assert repr(values["value"]) == repr(AWKWARD)


def test_python_values_reach_the_next_run_with_their_types(basics):
    thread = basics.new_thread()
    basics.sdk.runs.wait(thread, "values", input={"make": "rich"})

    assert basics.sdk.runs.wait(thread, "values", input={"make": "check"})["is_exact"] is True
    assert basics.http.get(f"/threads/{thread}/state").json()["values"]["value"] == {
        "guest": {"name": "a\0b", "prices": [{"amount": "10.50", "tier": "gold"}]},
        "pair": [1, 2],
        "when": "2027-01-02T00:00:00+00:00",
        "huge": 10**30,
        "best": "Infinity",
    }


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("object", "Node 'produce', field 'value': Cannot store a value of type object"),
        ("surrogate", "Node 'produce', field 'value': Cannot store a string with a lone surrogate"),
        ("reducer", "Node 'produce', field 'total'"),
        ("question", "Node 'produce', the question"),
        ("raise", "nul \0 and half \\ud83d"),
        ("exit", "3"),
    ],
)
def test_failure_is_named_and_the_last_good_state_stands(basics, kind, named):
    sdk, thread = basics.sdk, basics.new_thread()
    sdk.runs.wait(thread, "values", input={"echo": "good", "total": 1})

    parts = list(sdk.runs.stream(thread, "values", input={"make": kind}))

    assert [part.event for part in parts[-2:]] == ["error", "end"]
    assert named in parts[-2].data["message"]
    expected = {"echo": "good", "value": "good", "total": 1, "make": kind}
    assert sdk.threads.get_state(thread)["values"] == expected
    assert sdk.threads.get_history(thread)[0]["values"] == expected
    assert sdk.runs.wait(thread, "values", input={"make": None, "echo": 2})["value"] == 2


def test_unstorable_value_from_a_send_names_its_node(basics):
    with pytest.raises(Exception, match="Node 'worker', field 'value'"):
        basics.sdk.runs.wait(basics.new_thread(), "fan_out", input={})


def test_field_that_is_never_stored_may_hold_anything(basics):
    parts = basics.sdk.runs.stream(
        basics.new_thread(),
        "values",
        input={"make": "untracked"},
        stream_mode=["values", "updates"],
    )

    assert [part.data for part in parts][-3:-1] == [
        {"produce": {"value": 1}},
        {"make": "untracked", "value": 1},
    ]


@pytest.mark.parametrize(
    "change", [{"input": {"messages": [7]}}, {"command": {"update": {"messages": [7]}}}]
)
def test_change_that_a_reducer_refuses_does_not_spoil_the_thread(basics, change):
    sdk, thread = basics.sdk, basics.new_thread()
    before = sdk.runs.wait(thread, "chat", input={"messages": ["ab"]})

    assert "__error__" in sdk.runs.wait(thread, "chat", raise_error=False, **change)

    assert sdk.threads.get_state(thread)["values"] == before
    after = sdk.runs.wait(thread, "chat", input={"messages": ["cd"]})
    assert [message["content"] for message in after["messages"]] == ["ab", "ba", "cd", "dc"]
