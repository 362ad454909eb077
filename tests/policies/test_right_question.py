"""An answer reaches the question that it was given to, as it was shown, and no other."""

import itertools

import pytest

from consistency.base.errors import Conflict
from tests.policies import office

PAY = {"messages": [{"role": "user", "content": "pay"}]}


@pytest.fixture
def price(tmp_path):
    (path := tmp_path / "price").write_text("5")
    return path


def results(thread):
    messages = thread.values()["messages"]
    return {each["tool_call_id"]: each["content"] for each in messages if each["type"] == "tool"}


def test_node_that_asks_again_with_other_arguments_needs_a_new_approval(start, price):
    thread = start("governed", path=str(price))
    price.write_text("900")

    thread.approve("ann")

    assert (thread.done(), thread.asked()["args"]) == ([], {"amount": 900})
    thread.approve("bob")
    assert thread.done() == [[True, 900, "bob"], "after"]


def test_rejection_holds_although_the_arguments_have_changed(start, price):
    thread = start("governed", path=str(price))
    price.write_text("900")

    thread.reject()

    assert thread.done()[0][0] is False


def test_approval_that_no_longer_fits_does_not_answer_the_nodes_next_question(start, price):
    thread = start("two_questions", path=str(price))
    for amount, who in (("900", "ann"), ("5", "bob")):
        price.write_text(amount)
        thread.approve(who)
        assert thread.done() == []

    assert thread.asked() == "Anything else?"
    assert thread.resume("no").json()["done"] == [[True, 5, "ann"], "no"]


def test_clients_yes_to_a_small_amount_does_not_cover_one_that_a_rule_governs(start, rule, price):
    rule("ruled_price", action="pay", field="amount", value="500")
    thread = start("ruled_price", path=str(price))
    price.write_text("900")

    assert thread.resume(True).json()["done"] == []
    assert thread.resume(True).status_code == 403


def test_stock_question_that_no_rule_concerns_may_be_worded_anew(start, price):
    thread = start("price", path=str(price))
    price.write_text("900")

    assert thread.resume(True).json()["done"] == [[True, 900]]


def test_second_question_outlasts_a_continuation_and_a_stale_tab(cluster, start):
    thread = start("two_questions")
    first = thread.action()
    thread.approve()
    thread.values()
    second = thread.action()

    assert thread.run().json()["done"] == []
    with pytest.raises(Conflict, match="ann has already approved"):
        cluster.office(office.decide, "reject", first.id, "bob", (), {})

    assert thread.waiting() == [second]


@pytest.mark.parametrize("verdicts", list(itertools.permutations(["yes", "no", "edit"])))
def test_three_tools_in_one_node_each_get_their_own_answer(start, verdicts):
    thread, expected = start("three_tools", **PAY), {}

    for verdict in verdicts:
        name = thread.waiting()[-1].name
        to = name.removeprefix("send_")
        if verdict == "no":
            thread.reject(name=name)
        else:
            thread.approve(name=name, edits={0: {"to": "z"}} if verdict == "edit" else None)
        expected[to] = {"yes": f"sent to {to}", "no": "not sent", "edit": "sent to z"}[verdict]
        thread.values()

    assert results(thread) == expected
    assert thread.waiting() == []


def test_two_branches_of_a_subgraph_are_resumed_only_by_their_ids(start):
    thread = start("two_branches", done=[])
    waiting = thread.waiting()

    assert thread.run(command={"resume": True}).status_code == 422
    assert thread.run(command={"resume": {"0" * 32: True}}).status_code == 409

    assert len(waiting) == 2
    assert thread.waiting() == waiting


@pytest.mark.parametrize("names_head", [False, True])
def test_child_that_acted_before_it_asked_does_not_act_again(cluster, start, tmp_path, names_head):
    thread = start("child_acts", path=str(tmp_path / "acts"))
    head = cluster.sdk.threads.get_state(thread.id)["checkpoint_id"]

    reply = thread.resume("yes", checkpoint_id=head if names_head else None)

    assert reply.json()["done"] == [["ask", "yes"]]
    assert (tmp_path / "acts").read_text() == "acted\n"


def test_three_turns_each_ask_once_and_get_their_own_approval(thread_of):
    thread = thread_of("governed")

    for amount, who in enumerate(["ann", "bob", "cat"]):
        thread.run(input={"amount": amount})
        thread.approve(who)
        assert thread.done()[2 * amount :] == [[True, amount, who], "after"]


def test_model_that_proposes_the_original_again_needs_a_new_approval(start):
    thread = start("insistent", **PAY)

    thread.approve(edits={0: {"amount": 2}})

    (result,) = results(thread).values()
    assert "paid 2" in result
    assert thread.asked()["action_requests"][0]["args"] == {"amount": 5}
    ((_, _, edit),) = thread.audit()
    assert (edit["saw"][0]["args"], edit["after"][0]["args"]) == ({"amount": 5}, {"amount": 2})


def test_batch_is_edited_and_refused_call_by_call(start):
    thread = start("ruled_batched", **PAY)

    thread.approve(edits={0: {"amount": 2}}, refused=[1], comment="No tips.")

    pay, tip = (text for _, text in sorted(results(thread).items()))
    assert ("paid 2" in pay, "No tips." in tip, "tipped" in tip) == (True, True, False)


def test_single_tool_call_and_agent_inbox_request_get_their_edits(start):
    call, request = start("ruled_per_call", **PAY), start("ruled_inbox")

    call.approve(name="pay", edits={0: {"amount": 2}})
    call.values()
    call.approve(name="tip")
    request.approve(edits={0: {"to": "b@example.com"}})

    assert "paid 2" in results(call)["pay-1"]
    edited = {"action": "send_email", "args": {"to": "b@example.com"}}
    assert request.done() == [{"type": "edit", "args": edited}]


def test_half_approved_action_outlasts_an_empty_redis_and_a_restart(cluster, start):
    thread = start("governed", policy={"approvals": 2})
    thread.approve("ann")
    web, worker = cluster.webs.pop(), cluster.workers.pop()
    cluster.kill(web)
    cluster.kill(worker)
    cluster.redis().flushdb()

    thread.approve("bob")
    cluster.start_worker(wait=False)
    cluster.start_web(port=web.port)

    assert thread.done() == [[True, 5, "ann, bob"], "after"]
