"""What the ledger promises, asked of the Postgres store and of the one in `consistency.testing`."""

import pytest

from tests.effects.threads import ORDER, wish

UNKNOWN = "OutcomeUnknown"


@pytest.mark.parametrize(
    ("graph", "input"),
    [
        ("swallowing", ORDER),
        ("retrying", ORDER),
        ("handling", ORDER),
        ("tool_node", wish("plain")),
        ("retrying_agent", wish("awaited")),
    ],
)
def test_no_handler_or_model_gets_round_an_unknown_outcome(thread_of, graph, input):
    thread = thread_of(graph, "lose")

    assert thread.run(input).startswith(UNKNOWN)
    assert (len(thread.calls()), thread.log(), thread.statuses()) == (1, [], ["unknown"])

    assert thread.settle(True, "found") == "success"
    assert (len(thread.calls()), thread.log()) == (1, ["found"])


@pytest.mark.parametrize(
    ("graph", "script", "keys"),
    [
        ("once", ["decline"], 2),
        ("once", ["error"], 2),
        ("once", ["wrapped timeout"], 1),
        ("once", ["error", "lose"], 2),
        ("looked_up", ["error", "decline"], 2),
        ("looked_up", ["gateway", "decline"], 1),
        ("looked_up", ["lose", "decline", "error", "decline"], 1),
        ("resent", ["error"], 1),
    ],
)
def test_try_gets_a_new_key_only_after_one_that_is_known_to_be_over(thread_of, graph, script, keys):
    thread = thread_of(graph, *script)

    ending = thread.run()
    while ending != "success":
        ending = thread.settle(False) if ending.startswith(UNKNOWN) else thread.run(None)

    assert len({*thread.calls("key")}) == keys


def test_effect_that_did_not_happen_is_run_under_the_same_key(thread_of):
    thread = thread_of("once", "lose")
    thread.run()

    assert thread.settle(False) == "success"
    assert (thread.log(), len(set(thread.calls("key")))) == (["charge-2"], 1)


@pytest.mark.parametrize(
    ("graph", "how", "error"),
    [("once", "decline", "NotPerformed"), ("harmless", "refuse", "PermissionError")],
)
def test_effect_that_certainly_did_nothing_needs_no_operator(thread_of, graph, how, error):
    thread = thread_of(graph, how)

    assert thread.run().startswith(error)
    assert thread.statuses() == ["not_performed"]
    assert (thread.run(None), thread.log()) == ("success", ["charge-2"])


@pytest.mark.parametrize(
    ("graph", "script", "ending", "sends"),
    [
        ("resent", ["lose", "lose"], "success", 3),
        ("resent", ["lose"] * 9, UNKNOWN, 6),
        # A later refusal says nothing about the first try.
        ("resent", ["lose", *["decline"] * 9], UNKNOWN, 6),
        ("forgotten", ["lose"], UNKNOWN, 1),
    ],
)
def test_retry_resends_one_key_a_few_times_while_it_is_remembered(
    thread_of, graph, script, ending, sends
):
    thread = thread_of(graph, *script)

    assert thread.run().startswith(ending)
    assert thread.calls("key") == thread.calls("key")[:1] * sends


@pytest.mark.parametrize(
    ("script", "calls", "log"),
    [
        (["lose"], ["charge", "look up"], ["look up-2"]),
        (["lose", "decline"], ["charge", "look up", "charge"], ["charge-3"]),
        (["lose"] * 9, ["charge", *["look up"] * 5], []),
    ],
)
def test_lookup_decides_whether_the_effect_is_sent_again(thread_of, script, calls, log):
    thread = thread_of("looked_up", *script)

    assert thread.run().startswith("success" if log else UNKNOWN)
    assert (thread.calls(), thread.log(), len(set(thread.calls("key")))) == (calls, log, 1)


def test_lookup_that_returns_none_settles_nothing(thread_of):
    thread = thread_of("looked_up", "lose", is_vague=True)

    assert "on_unknown returned None" in thread.run()
    assert thread.calls() == ["charge", "look up"]


@pytest.mark.parametrize(("graph", "name"), [("racing", "charge"), ("racing_async", "book")])
def test_of_parallel_callers_one_acts_and_all_get_its_result(thread_of, graph, name):
    thread = thread_of(graph)

    assert thread.run() == "success"
    assert (thread.calls(), thread.log()) == ([name], [f"{name}-1"] * 4)


def test_parallel_callers_all_wait_for_one_unknown_outcome(thread_of):
    thread = thread_of("racing_async", "lose")
    assert thread.run().startswith(UNKNOWN)

    assert thread.settle(False) == "success"
    assert (thread.calls(), thread.log()) == (["book"] * 2, ["book-2"] * 4)


def test_ttl_ends_the_key_but_not_the_replay_of_a_paused_thread(thread_of):
    thread = thread_of("expiring")
    for _ in range(2):
        assert (thread.run(), thread.resume()) == ("success", "success")

    assert thread.log() == ["remind-1", "yes", "remind-2", "yes"]
    assert len(set(thread.calls("key"))) == 2


def test_replay_keeps_the_types_of_a_result(thread_of):
    thread = thread_of("typed")
    thread.run()
    thread.resume()

    assert (thread.calls(), thread.log()) == (["typed"], [True, True])


def test_settled_result_is_checked_and_gets_the_declared_type(thread_of):
    thread = thread_of("settled_type", "lose")
    thread.run()

    assert "'day' is a required property" in thread.settle(True, {"total": "19.90"})
    assert "Nothing was settled" in thread.settle(True, {"total": "lots", "day": "2030-01-02"})
    assert "is not a 'date'" in thread.settle(True, {"total": "19.90", "day": "soon"})
    assert thread.settle(True, {"total": "19.90", "day": "2030-01-02"}) == "success"
    assert thread.log() == [True]


def test_settled_node_that_routes_itself_must_be_told_where_to(thread_of):
    thread = thread_of("routing", "lose")
    thread.run()

    assert "'goto' is a required property" in thread.settle(True, {"update": {}})
    assert "Nothing was settled" in thread.settle(True, {"goto": "chrage"})
    assert thread.settle(True, {"update": {"log": ["found"]}, "goto": "charge"}) == "success"
    assert thread.log() == ["found", "charge-2"]


@pytest.mark.parametrize(
    ("how", "words"),
    [("ask", ["cannot be used inside an effect"]), ("unstorable", ["'charge'", "log", "object"])],
)
def test_interrupt_or_unstorable_result_is_a_clear_error_and_is_not_resent(thread_of, how, words):
    thread = thread_of("resent", how)

    ending = thread.run()

    assert all(word in ending for word in [UNKNOWN, *words]), ending
    assert (thread.calls(), thread.values()) == (["charge"], ORDER | {"log": []})


def test_misspelt_key_field_sends_nothing(thread_of):
    thread = thread_of("misspelt")

    assert "'ordre' is not in the state. Did you mean 'order'?" in thread.run()
    assert thread.calls() == []


def test_effect_inside_another_is_not_repeated_when_the_outer_one_is_run_again(thread_of):
    thread = thread_of("nested", "", "lose")
    thread.run()

    assert thread.settle(False) == "success"
    assert thread.calls() == ["pay", "outer", "outer"]


def test_record_shows_more_than_the_key_fields_but_no_untracked_field(thread_of):
    thread = thread_of("racing")
    thread.run(ORDER | {"note": "gift", "token": "secret"})

    assert thread.arguments() == [ORDER | {"note": "gift", "log": []}]


@pytest.mark.parametrize("graph", ["agent", "tool_node"])
def test_every_kind_of_tool_is_protected_and_equal_calls_stay_apart(thread_of, graph):
    names = "plain plain awaited awaited decorated injected subclassed async_subclassed"
    thread = thread_of(graph, *[""] * 7, "lose")
    assert thread.run(wish(names)).startswith(UNKNOWN)

    assert thread.settle(True, "found") == "success"

    assert sorted(thread.calls()) == sorted(f"{name} 5" for name in names.split())
    assert len(set(thread.calls("key"))) == len(set(thread.log())) == 8
    assert thread.arguments() == [{"amount": 5}] * 8


def test_replayed_tool_message_answers_the_call_that_is_being_made(thread_of):
    thread = thread_of("agent")

    assert [thread.run(wish("commanding")) for _ in range(2)] == ["success"] * 2
    assert thread.log() == ["commanding 5-1"] * 2


def test_tool_is_recorded_with_the_arguments_as_a_reviewer_edited_them(thread_of):
    thread = thread_of("reviewed_agent")
    thread.run(wish("plain"))

    edit = {"type": "edit", "edited_action": {"name": "plain", "args": {"amount": 3}}}
    assert thread.resume({"decisions": [edit]}) == "success"
    assert (thread.calls(), thread.arguments()) == (["plain 3"], [{"amount": 3}])
