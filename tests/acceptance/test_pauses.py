"""What Approve and Reject do to each kind of pause, and what an answer may never reach."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.browser import Operator, all_at_once, settled, text_of
from tests.support.waiting import wait_for

BLOCKED = """SELECT pid FROM pg_stat_activity
WHERE datname = current_database() AND wait_event_type = 'Lock'"""
PAY = {"messages": [{"role": "user", "content": "pay"}]}


@pytest.fixture
def start(pauses):
    def start(graph, given=None, **fields):
        thread = pauses.new_thread()
        pauses.sdk.runs.wait(thread, graph, input=given or {"done": [], **fields})
        return thread

    return start


def names(operator, thread):
    return sorted(action.name for action in operator.waiting(thread))


def resume(cluster, thread, graph, answer):
    body = {"assistant_id": graph, "command": {"resume": answer}}
    return cluster.http.post(f"/threads/{thread}/runs/wait", json=body)


def interrupt_ids(cluster, thread):
    return [each["id"] for each in cluster.sdk.threads.get_state(thread)["interrupts"]]


def tool_results(values):
    return {each["name"]: each["content"] for each in values["messages"] if each["type"] == "tool"}


# Each kind of pause


@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_request_approval_gets_the_verdict_and_its_typed_arguments(start, operator, verdict):
    values = operator.decide(start("refund"), verdict, "refund", comment="Checked.")

    assert values["done"] == [[verdict == "approve", "Decimal('19.90')", "admin", "Checked."]]


def test_clients_edit_keeps_the_arguments_type(pauses, start):
    thread = start("refund")

    refused = resume(pauses, thread, "refund", {"approved": True, "args": {"amount": "lots"}})
    result = resume(pauses, thread, "refund", {"approved": True, "args": {"amount": "5.10"}})

    assert refused.status_code == 422
    assert result.json()["done"][0][:2] == [True, "Decimal('5.10')"]


@pytest.mark.parametrize("graph", ["plain", "nested"])
def test_plain_question_is_approved_with_true(start, operator, graph):
    assert operator.decide(start(graph), "approve")["done"] == [True, "after"]


@pytest.mark.parametrize("graph", ["plain", "nested", "typed", "repeated"])
def test_rejecting_a_plain_question_ends_the_turn_and_the_next_turn_asks_anew(
    pauses, start, operator, graph
):
    thread = start(graph)

    assert operator.decide(thread, "reject")["done"] == []
    assert pauses.sdk.threads.get(thread)["status"] == "idle"
    assert pauses.sdk.runs.wait(thread, graph, input=None)["done"] == []
    assert pauses.sdk.runs.wait(thread, graph, input={"done": []})["done"] == []
    assert len(operator.waiting(thread)) == 1


@pytest.mark.parametrize(
    ("answer_format", "typed", "answer"),
    [
        ("text", " 42\r\nrooms ", " 42\nrooms "),
        ("json", "42", 42),
        ("json", "false", False),
        ("json", "null", None),
        ("json", "{}", {}),
        ("json", r'["\u0000"]', ["\0"]),
    ],
)
def test_typed_answer_arrives_exactly(start, operator, answer_format, typed, answer):
    values = operator.decide(start("plain"), "approve", answer=typed, answer_format=answer_format)

    assert values["done"] == [answer, "after"]


@pytest.mark.parametrize(
    ("graph", "answer_format", "typed", "cause"),
    [
        ("typed", "json", '{"seats": "many"}', "at $.seats: 'many' is not of type 'integer'"),
        ("typed", "json", "", "'seats' is a required property"),
        ("typed", "json", "{seats", "Invalid JSON"),
        ("plain", "text", "False", "Choose JSON"),
        ("plain", "", "12", "Choose whether the answer is text or JSON"),
    ],
)
def test_bad_answer_is_refused_with_the_typed_text_kept(
    start, operator, graph, answer_format, typed, cause
):
    thread = start(graph)
    (action,) = operator.waiting(thread)

    reply = operator.post(action.path, verdict="approve", answer=typed, answer_format=answer_format)

    assert reply.status_code == 422
    assert cause in text_of(reply)
    assert f"{typed} Send it as" in text_of(reply)
    assert operator.waiting(thread) == [action]


def test_answer_that_fits_the_schema_reaches_the_node_as_its_model(start, operator):
    values = operator.decide(start("typed"), "approve", answer='{"seats": 2}', answer_format="json")

    assert values["done"] == ["Seats(seats=2)"]


def test_answer_that_only_the_models_validator_refuses_is_asked_for_again(pauses, start, operator):
    thread = start("typed")

    operator.decide(thread, "approve", answer='{"seats": 3}', answer_format="json")

    (action,) = operator.waiting(thread)
    assert "Seats come in pairs." in operator.read(action.path)
    assert pauses.sdk.runs.list(thread)[0]["status"] == "error"
    values = operator.decide(thread, "approve", answer='{"seats": 4}', answer_format="json")
    assert values["done"] == ["Seats(seats=4)"]


def test_approving_a_batch_runs_each_tool_call(start, operator):
    values = operator.decide(start("batched", PAY), "approve", "pay, tip")

    assert tool_results(values) == {"pay": "paid 5", "tip": "tipped 5"}


def test_rejecting_a_batch_tells_the_model_why(start, operator):
    results = tool_results(operator.decide(start("batched", PAY), "reject", comment="Too much."))

    assert ["Too much." in result for result in results.values()] == [True, True]


def test_tool_calls_asked_one_by_one_are_decided_one_by_one(start, operator):
    thread = start("per_call", PAY)
    before = operator.waiting(thread)

    operator.decide(thread, "approve", "pay")
    assert operator.waiting(thread) == [action for action in before if action.name == "tip"]
    results = tool_results(operator.decide(thread, "reject", "tip", comment="No tips."))

    assert results["pay"] == "paid 5"
    assert "No tips." in results["tip"]


@pytest.mark.parametrize("graph", ["batched_yes_only", "per_call_yes_only", "gated_agent"])
def test_next_turn_works_after_a_rejection_that_left_tool_calls_open(
    pauses, start, operator, graph
):
    thread = start(graph, PAY)
    action = operator.waiting(thread)[0]
    assert "Ends this turn" in operator.read(action.path)
    assert tool_results(operator.decide(thread, "reject", action.name)) == {}

    values = pauses.sdk.runs.wait(thread, graph, input={"messages": [("user", "hello")]})

    assert [each["content"] for each in values["messages"][-2:]] == ["hello", "ok"]
    assert ["no result" in each for each in tool_results(values).values()] == [True, True]


def test_tool_call_that_was_approved_keeps_its_result_when_its_sibling_ends_the_turn(
    pauses, start, operator
):
    thread = start("per_call_yes_only", PAY)
    operator.decide(thread, "approve", "pay")

    assert tool_results(operator.decide(thread, "reject", "tip")) == {"pay": "paid 5"}


@pytest.mark.parametrize(
    ("verdict", "may_ignore", "responses"),
    [("approve", True, ["accept"]), ("reject", True, ["ignore"]), ("reject", False, [])],
)
def test_agent_inbox_request_gets_its_own_response(start, operator, verdict, may_ignore, responses):
    values = operator.decide(start("inbox", given={"given": may_ignore}), verdict, "send_email")

    assert [response["type"] for response in values["done"]] == responses


def test_agent_inbox_request_takes_a_reply_in_words(start, operator):
    thread = start("inbox")
    path = operator.waiting(thread)[0].path
    assert "Reply Gives the agent your words" in operator.read(path)
    assert "Type the reply first" in text_of(operator.post(path, verdict="respond", comment=" "))

    values = operator.decide(thread, "respond", comment="Shorter,\r\nplease.")

    assert values["done"] == [{"type": "response", "args": "Shorter,\nplease."}]
    assert "Answered by admin" in operator.read(path)


@pytest.mark.parametrize("graph", ["gate_before", "gate_after", "inner_before", "inner_after"])
def test_gated_node_runs_once_if_approved_and_never_if_rejected(pauses, start, operator, graph):
    approved, rejected = start(graph), start(graph)

    assert operator.decide(approved, "approve", "send")["done"] == ["draft", "send"]
    assert "send" not in operator.decide(rejected, "reject", "send")["done"]
    assert "send" not in pauses.sdk.runs.wait(rejected, graph, input=None)["done"]
    assert operator.waiting(approved) == operator.waiting(rejected) == []


@pytest.mark.parametrize("graph", ["action_before", "action_after", "inner_action"])
def test_gate_shows_the_pending_action_and_sets_or_clears_the_flag(start, operator, graph):
    approved, rejected = start(graph), start(graph)
    assert "tool wire amount 250" in operator.read(operator.waiting(approved)[0].path)

    assert operator.decide(approved, "approve")["done"] == [["wire", True]]
    cleared = {"done": [], "pending_action": None, "human_approved": False}
    assert operator.decide(rejected, "reject") == cleared


def test_passing_one_gate_does_not_pass_the_next(start, operator):
    thread = start("two_gates")

    assert operator.decide(thread, "approve", "draft")["done"] == ["draft"]
    assert operator.decide(thread, "approve", "send")["done"] == ["draft", "send"]


@pytest.mark.parametrize("graph", ["sibling_before", "sibling_after"])
@pytest.mark.parametrize("order", [("other", "send"), ("send", "other")])
def test_gate_and_its_siblings_question_are_decided_apart(start, operator, graph, order):
    thread = start(graph)
    (second,) = [action for action in operator.waiting(thread) if action.name == order[1]]

    halfway = operator.decide(thread, "approve", order[0])["done"]
    assert operator.waiting(thread) == [second]
    done = operator.decide(thread, "approve", order[1])["done"]

    assert ("send" in halfway) == (order[0] == "send")
    assert sorted(done, key=str) == [["other", True], "draft", "send"]


def test_parallel_questions_each_get_their_own_answer(start, operator):
    thread = start("parallel")

    operator.decide(thread, "approve", "right", answer="R", answer_format="text")
    values = operator.decide(thread, "approve", "left", answer="L", answer_format="text")

    assert sorted(values["done"]) == [["left", "L"], ["right", "R"]]


def test_parallel_questions_can_be_approved_at_the_same_moment(pauses, start, operator):
    thread = start("parallel")

    all_at_once(lambda each: operator.post(each.path, verdict="approve"), operator.waiting(thread))

    assert sorted(settled(pauses, thread)["done"]) == [["left", True], ["right", True]]
    assert operator.waiting(thread) == []


def test_ending_the_turn_closes_the_threads_other_questions(start, operator):
    thread = start("parallel")
    (right,) = [action for action in operator.waiting(thread) if action.name == "right"]

    assert operator.decide(thread, "reject", "left")["done"] == []
    assert "Superseded" in operator.read(right.path)


def test_node_that_asks_twice_needs_two_decisions(start, operator):
    thread = start("repeated")

    assert operator.decide(thread, "approve", answer="1", answer_format="json")["done"] == []
    assert "Second?" in operator.read(operator.waiting(thread)[0].path)
    assert operator.decide(thread, "approve", answer="2", answer_format="json")["done"] == [1, 2]


def test_functional_graph_is_approved_task_by_task(start, operator):
    thread = start("functional")

    operator.decide(thread, "approve", "first")

    assert operator.decide(thread, "approve", "second") == {
        "done": [["first", True], ["second", True]]
    }


def test_functional_graph_stops_at_a_rejection(pauses, start, operator):
    thread = start("functional")

    assert not operator.decide(thread, "reject", "first")
    assert pauses.sdk.threads.get(thread)["status"] == "idle"
    pauses.sdk.runs.wait(thread, "functional", input={"again": True})
    assert names(operator, thread) == ["first"]


# An answer is used once, for its own question


def test_of_twenty_racing_decisions_one_wins_and_takes_effect_once(pauses, start, operator):
    thread = start("refund")
    (action,) = operator.waiting(thread)
    verdicts = ["approve", "reject"] * 10

    # The thread's row is held until several decisions are under way, so that they truly race.
    with ThreadPoolExecutor(20) as pool, psycopg.connect(pauses.database_url) as holder:
        holder.execute("SELECT FROM consistency_thread WHERE thread_id = %s FOR SHARE", [thread])
        posts = [pool.submit(operator.post, action.path, verdict=each) for each in verdicts]
        wait_for(lambda: len(pauses.sql(BLOCKED)) > 1)
    replies = [post.result() for post in posts]

    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 19
    won = next(v for v, reply in zip(verdicts, replies, strict=True) if reply.is_success)
    told = f"admin has already {won.removesuffix('e')}ed this action"
    assert sum(told in text_of(reply) for reply in replies) == 19
    assert [entry[0] for entry in settled(pauses, thread)["done"]] == [won == "approve"]
    assert len(pauses.sdk.runs.list(thread)) == 2


def test_resume_by_id_sent_twice_does_not_answer_the_next_question(pauses, start, operator):
    thread = start("two_in_a_row")
    answer = dict.fromkeys(interrupt_ids(pauses, thread), "yes")

    statuses = [resume(pauses, thread, "two_in_a_row", answer).status_code for _ in range(2)]

    assert statuses == [200, 409]
    assert names(operator, thread) == ["second"]


def test_resume_by_id_sent_twice_does_not_answer_the_same_nodes_next_question(
    pauses, start, operator
):
    thread = start("repeated")
    answer = dict.fromkeys(interrupt_ids(pauses, thread), "yes")

    statuses = [resume(pauses, thread, "repeated", answer).status_code for _ in range(2)]

    assert statuses == [200, 409]
    answer = dict.fromkeys(interrupt_ids(pauses, thread), "no")
    assert resume(pauses, thread, "repeated", answer).json()["done"] == ["yes", "no"]


def test_retry_after_an_answer_does_not_answer_the_next_question(pauses, start, operator, tmp_path):
    thread = start("fragile_asker", {"given": str(tmp_path / "file")})
    assert "__error__" in resume(pauses, thread, "fragile_asker", "yes").json()
    (tmp_path / "file").touch()

    failed = pauses.sdk.runs.list(thread)[0]["run_id"]
    pauses.http.post(f"/threads/{thread}/runs/{failed}/retry").raise_for_status()

    assert settled(pauses, thread)["done"] == []
    assert operator.decide(thread, "approve")["done"] == ["yes", True]


@pytest.mark.parametrize(("answer", "status"), [(True, 422), ({"0" * 32: True}, 409)])
def test_resume_that_names_no_open_question_answers_none(pauses, start, operator, answer, status):
    thread = start("parallel")

    assert resume(pauses, thread, "parallel", answer).status_code == status
    assert names(operator, thread) == ["left", "right"]


def test_new_input_supersedes_the_question_for_good(pauses, start, operator):
    thread = start("refund")
    (old,) = operator.waiting(thread)
    pauses.sdk.runs.wait(thread, "refund", input={"given": "900"})

    late = operator.post(old.path, verdict="approve")

    assert late.status_code == 409
    assert "Superseded" in text_of(late)
    assert 'name="verdict"' not in late.text
    assert [entry[1] for entry in operator.decide(thread, "approve")["done"]] == ["Decimal('900')"]


def test_queued_run_waits_for_the_answer_which_goes_ahead_of_it(pauses, operator):
    thread, runs = pauses.new_thread(), pauses.sdk.runs
    operator.post("/admin/graphs/", pause="plain")
    first = runs.create(thread, "plain", input={"done": ["one"]})
    second = runs.create(thread, "plain", input={"done": ["two"]})
    operator.post("/admin/graphs/", resume="plain")
    runs.join(thread, first["run_id"])

    assert pauses.sdk.threads.get(thread)["status"] == "interrupted"
    assert runs.get(thread, second["run_id"])["status"] == "pending"
    assert operator.decide(thread, "approve")["done"] == ["one", True, "after", "two"]


def test_state_edit_replaces_the_action_and_the_new_amount_is_asked(pauses, start, operator):
    thread = start("refund")
    (old,) = operator.waiting(thread)

    pauses.sdk.threads.update_state(thread, {"given": "7.50"})

    assert operator.post(old.path, verdict="approve").status_code == 409
    assert "edited after this was asked" in operator.read(operator.waiting(thread)[0].path)
    assert operator.decide(thread, "approve")["done"] == []
    assert "amount 7.50" in operator.read(operator.waiting(thread)[0].path)
    assert operator.decide(thread, "approve")["done"][0][1] == "Decimal('7.50')"


def test_state_edit_at_a_gate_replaces_the_action_and_keeps_the_gate_shut(pauses, start, operator):
    thread = start("action_before")
    (old,) = operator.waiting(thread)

    pauses.sdk.threads.update_state(thread, {"pending_action": {"amount": 9}})

    assert operator.post(old.path, verdict="approve").status_code == 409
    assert "amount 9" in operator.read(operator.waiting(thread)[0].path)
    assert operator.decide(thread, "approve")["done"] == [["wire", True]]


def test_operator_who_may_only_view_cannot_decide(pauses, start, operator):
    thread = start("refund")
    (action,) = operator.waiting(thread)
    viewer = Operator.with_permissions(pauses, "inbox-viewer", "view_pendingaction")

    assert "You may view this action, but not decide it." in viewer.read(action.path)
    assert viewer.post(action.path, verdict="approve").status_code == 403
    assert operator.http.post(action.path, data={"verdict": "approve"}).status_code == 403  # CSRF
    assert operator.waiting(thread) == [action]
