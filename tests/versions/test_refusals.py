"""A node may no longer ask once its state has changed, so a no must not let it run."""

import pytest
from langgraph.types import interrupt

from consistency import ConvertField, Policy, request_approval, versioned
from consistency.base.errors import Conflict
from tests.versions.deploys import Thread, graph_of, state
from tests.versions.test_correcting import quarantined, replace_all
from tests.versions.test_migrating import LIST
from tests.versions.test_old_decisions import answers, expires, rejects, tool_call, waiting

pytestmark = pytest.mark.usefixtures("database")


def approval(policy=None):
    return lambda args: request_approval("pay", args, policy=policy)


def pays_if_small_or(ask):
    def pay(state):
        may_pay = state["amount"] <= 100 or ask({"amount": state["amount"]})
        return {"paid": [state["amount"]] if may_pay else []}

    return graph_of(state(amount=int, paid=LIST), {"pay": pay})


async def edited(ask):
    thread = Thread(pays_if_small_or(ask))
    await thread.run({"amount": 500})
    assert await thread.run(edit={"values": {"amount": 5}, "as_node": None}) is None
    return thread


async def says_no_by_id(thread):
    await thread.send(resume={(await waiting(thread)).question.interrupt_id: False})


async def check_unpaid(thread):
    await thread.work()
    assert ((await thread.values())["paid"], thread.row.status) == ([], "idle")


@pytest.mark.parametrize(
    ("ask", "refuse"),
    [
        (approval(), rejects),
        (approval(), answers(False)),
        (approval(), says_no_by_id),
        (tool_call, rejects),
        (interrupt, answers(False)),
        (interrupt, answers("No")),
    ],
)
async def test_no_to_a_question_from_before_an_edit_pays_nothing(ask, refuse):
    thread = await edited(ask)

    await refuse(thread)

    await check_unpaid(thread)


async def test_no_that_ends_the_turn_takes_no_command_with_it():
    thread = await edited(approval())

    with pytest.raises(Conflict, match="ends the turn"):
        await thread.send(resume=False, update={"amount": 6})


@pytest.mark.parametrize(("policy", "refuse"), [(None, rejects), (Policy(expires_in=60), expires)])
async def test_no_to_a_question_from_before_a_correction_pays_nothing(policy, refuse):
    old, new = (pays_if_small_or(approval(policy)) for _ in range(2))
    refuses_500 = ConvertField("amount", lambda amount: {5: 5}[amount])
    thread = (await quarantined(old, versioned(new, {1: refuses_500}), 500)).first
    await replace_all(thread, [(500, 5)])

    await refuse(thread)

    await check_unpaid(thread)
