"""No key, whatever its scopes, gets past a policy."""

import contextlib

import pytest
from langgraph_sdk.errors import APIStatusError

from tests.support.waiting import wait_for

PAY = {"messages": [{"role": "user", "content": "pay"}]}
NEW = {"amount": 1}
WAYS = {
    "resume": ({"command": {"resume": True}}, 403),
    "resume with a no": ({"command": {"resume": False}}, 403),
    "goto": ({"command": {"goto": "after"}}, 403),
    "send": ({"command": {"goto": {"node": "after", "input": {}}}}, 403),
    "update": ({"command": {"update": NEW}}, 403),
    "no input": ({}, 409),
    "new input": ({"input": NEW}, 409),
    "delayed input": ({"input": NEW, "after_seconds": 1}, 409),
    "interrupting input": ({"input": NEW, "multitask_strategy": "interrupt"}, 409),
    "rolling back input": ({"input": NEW, "multitask_strategy": "rollback"}, 409),
    "another graph's input": ({"input": NEW, "assistant_id": "free"}, 409),
    "another graph's resume": ({"command": {"resume": True}, "assistant_id": "free"}, 409),
    "another graph's goto": ({"command": {"goto": "after"}, "assistant_id": "free"}, 409),
}


@contextlib.contextmanager
def paused(cluster, graph):
    change = """INSERT INTO consistency_graph (graph_id, is_paused) VALUES (%s, %s)
    ON CONFLICT (graph_id) DO UPDATE SET is_paused = excluded.is_paused"""
    cluster.sql(change, graph, True)
    try:
        yield
    finally:
        cluster.sql(change, graph, False)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").touch()
    return path


@pytest.mark.parametrize(("body", "status"), WAYS.values(), ids=WAYS)
def test_run_on_a_governed_action_is_refused_and_the_action_stands(start, body, status):
    thread = start("governed")
    action = thread.action()

    assert thread.run(**body).status_code == status

    assert thread.waiting() == [action]
    thread.approve()
    assert thread.done() == [[True, 5, "ann"], "after"]


def test_state_edit_fork_rollback_and_retry_are_refused(cluster, start):
    thread = start("governed")
    action, run = thread.action(), cluster.sdk.runs.list(thread.id)[0]["run_id"]
    earlier = cluster.sdk.threads.get_history(thread.id)[1]["checkpoint_id"]

    assert thread.post("/state", values=NEW).status_code == 403
    assert thread.post("/state", values={}, as_node="review").status_code == 403
    assert thread.run(checkpoint_id=earlier).status_code == 409
    assert thread.run(checkpoint_id=earlier, input=NEW).status_code == 409
    assert thread.post(f"/runs/{run}/cancel?action=rollback").status_code == 409
    assert thread.post(f"/runs/{run}/retry").status_code == 409
    assert thread.waiting() == [action]


@pytest.mark.parametrize("graph", ["slow_to_ask", "careless"])
def test_graph_whose_code_has_a_policy_cannot_be_steered_before_it_asks(cluster, thread_of, graph):
    """Once a graph has asked, its code is no longer what tells."""
    cluster.sql("UPDATE consistency_graph SET has_policy = false WHERE graph_id = %s", graph)
    named = cluster.sdk.threads.create(graph_id=graph)["thread_id"]

    assert thread_of(graph).run(command={"update": NEW}).status_code == 403
    with pytest.raises(APIStatusError, match="no key may steer"):
        cluster.sdk.threads.update_state(named, NEW)


def test_policy_that_the_code_does_not_show_counts_from_its_first_question(start, thread_of):
    assert thread_of("hidden").run(command={"update": NEW}).status_code == 200

    assert start("hidden").resume(True).status_code == 403
    assert thread_of("hidden").run(command={"update": NEW}).status_code == 403


@pytest.mark.parametrize(
    ("graph", "given", "action", "answer"),
    [
        ("ruled_request", NEW, "pay", True),
        ("ruled_batched", PAY, "tip", {"decisions": [{"type": "approve"}] * 2}),
        ("ruled_per_call", PAY, "pay", {"type": "approve"}),
        ("ruled_inbox", {"done": []}, "send_email", [{"type": "accept"}]),
        ("ruled_gate", NEW, "wire", None),
    ],
)
def test_rule_keeps_each_kind_of_pause_for_operators(start, rule, graph, given, action, answer):
    rule(graph, action=action)
    thread = start(graph, **given)
    first = thread.waiting()[0]

    reply = thread.resume(answer, first.name) if answer else thread.run()

    assert reply.status_code == 403
    thread.approve(name=first.name)
    thread.values()
    assert first.name not in [each.name for each in thread.waiting()]


def test_gate_under_a_rule_cannot_be_lifted_or_outrun(start, thread_of, rule):
    rule("ruled_gate")
    fresh, stopped = thread_of("ruled_gate"), thread_of("ruled_gate")

    assert fresh.run(input=NEW, interrupt_before=["propose"]).status_code == 403
    assert start("ruled_gate").run(interrupt_before=["propose"]).status_code == 403
    assert start("ruled_gate", human_approved=True).done() == []
    # It fails just short of the gate, where stock LangGraph would take a continuation as a pass.
    assert "__error__" in stopped.run(input=NEW, config={"recursion_limit": 1}).json()
    assert stopped.run().json()["done"] == []
    assert stopped.action().name == "wire"


def test_clients_edit_cannot_cross_a_rules_limit_in_either_direction(start, rule):
    rule("ruled_request", field="amount", value="500")
    small, large = start("ruled_request", amount=500), start("ruled_request", amount=501)

    assert small.resume({"approved": True, "args": {"amount": 501}}).status_code == 403
    assert large.resume({"approved": True, "args": {"amount": 1}}).status_code == 403
    assert small.resume(True).json()["done"] == [[True, 500]]


@pytest.mark.parametrize("amount", [None, "1 000", [1], True])
def test_rule_that_cannot_be_evaluated_applies(start, rule, amount):
    rule("ruled_request", field="amount", value="500")

    assert start("ruled_request", amount=amount).resume(True).status_code == 403


def test_answering_a_sibling_leaves_the_governed_action_and_its_settings(thread_of):
    thread, mine = thread_of("beside"), {"configurable": {"account": "mine"}}
    thread.run(input={"done": []}, config=mine)
    action = thread.action("pay")

    for change in (
        {"config": {"configurable": {"account": "theirs"}}},
        {"context": {"account": "theirs"}},
        {"interrupt_after": ["other"]},
    ):
        assert thread.resume("yes", "other", **change).status_code == 409
    assert thread.resume("yes", "other", config=mine).status_code == 200

    assert thread.waiting() == [action]
    thread.approve()
    assert sorted(thread.done()) == [["other", "yes"], ["paid", "mine"]]


def test_answering_a_sibling_does_not_open_a_governed_gate(start, rule):
    rule("ruled_sibling", action="send")
    thread = start("ruled_sibling", done=[])

    assert thread.resume("yes", "other").status_code == 200

    assert "send" not in thread.done()
    assert thread.action().name == "send"


def test_cancelled_turn_is_carried_on_only_with_the_settings_that_were_approved(thread_of, path):
    thread, theirs = thread_of("slow_to_pay"), {"configurable": {"account": "theirs"}}
    thread.run(input={"path": str(path)}, config={"configurable": {"account": "mine"}})
    thread.approve()
    thread.reaches("pay_when_let")
    assert thread.queue().status_code == 409
    thread.cancel()
    path.write_text("go")

    assert thread.run(config=theirs).status_code == 409
    assert thread.queue(after_seconds=60).status_code == 409
    assert thread.run().json()["done"][-1] == ["paid", "mine"]


def test_run_that_was_rolled_back_leaves_no_settings_behind(thread_of, path):
    thread = thread_of("slow_to_ask")
    thread.queue(input={"path": str(path)}, config={"configurable": {"account": "mine"}})
    thread.reaches("hold")
    thread.cancel()
    thread.queue(input={"amount": 77}, config={"configurable": {"account": "theirs"}})
    wait_for(lambda: thread.cluster.sdk.threads.get_state(thread.id)["values"].get("amount"))
    thread.cancel("rollback")
    path.write_text("go")

    thread.run()
    thread.approve()

    assert thread.done() == [["paid", "mine"]]


def test_input_queued_before_the_question_waits_for_the_decision(thread_of, path):
    thread = thread_of("slow_to_ask")
    thread.queue(input={"path": str(path)})
    thread.queue(input={"done": ["second"]}).raise_for_status()
    path.write_text("go")

    assert thread.done() == []
    thread.approve()
    assert thread.done() == [["paid", None], "second"]


def test_another_graph_cannot_prepare_the_state(cluster, start, thread_of):
    assert start("free").run(assistant_id="governed", input=NEW).status_code == 409

    cluster.sql("UPDATE consistency_graph SET has_policy = false WHERE graph_id = 'governed'")
    delayed = thread_of("governed")
    delayed.queue(input=NEW, after_seconds=600).raise_for_status()
    assert delayed.run(assistant_id="free", command={"update": NEW}).status_code == 409


@pytest.mark.parametrize("action", ["interrupt", "rollback", "in bulk"])
def test_cancelling_a_rejection_on_its_way_only_puts_the_question_again(
    cluster, start, rule, action
):
    rule("ruled_gate")
    thread = start("ruled_gate")
    with paused(cluster, "ruled_gate"):
        thread.reject()
        if action == "in bulk":
            cluster.sdk.runs.cancel_many(thread_id=thread.id, status="pending")
        else:
            thread.cancel(action)

    assert cluster.sdk.threads.get(thread.id)["status"] == "interrupted"
    assert thread.run().status_code == 403
    assert thread.done() == []


# An effect declared with `approval=`


def refusal_of(thread):
    return thread.ending()["__error__"]["message"]


def test_effect_runs_on_an_operators_approval(start):
    thread = start("careless")
    thread.approve()

    assert thread.done() == [[True, 5], ["paid", 5]]


def test_effect_takes_neither_a_clients_yes_nor_a_rejection(start):
    answered, rejected = start("careless"), start("careless")
    answered.resume(True)
    rejected.reject()

    assert "this turn has none" in refusal_of(answered)
    assert "this turn has none" in refusal_of(rejected)


def test_effect_refuses_arguments_other_than_those_approved(start):
    thread = start("careless")
    thread.approve(edits={0: {"amount": 4}})

    assert "differs in amount" in refusal_of(thread)


def test_effect_uses_an_approval_once(start):
    thread = start("greedy")
    thread.approve()

    assert "already been used" in refusal_of(thread)
