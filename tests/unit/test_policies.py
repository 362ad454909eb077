"""Declaring a policy, a rule's condition, and approvals in `consistency.testing`."""

import json
from decimal import Decimal

import pytest

from consistency import Policy
from consistency.approvals.conditions import holds
from consistency.approvals.needs import Needs
from consistency.effects.errors import EffectError
from consistency.testing import LocalThread, check_crashes
from portal.notices.wording import in_words
from tests.graphs import policies


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"approvals": 0}, "from 1 to 100"),
        ({"approvals": True}, "whole number"),
        ({"group": ""}, "name of a group"),
        ({"expires_in": 0}, "more than nothing"),
        ({"expires_in": float("nan")}, "more than nothing"),
        ({"escalate_to": "leads"}, "needs escalate_after"),
        ({"expires_in": 5, "escalate_after": 5}, "shorter than"),
    ],
)
def test_policy_that_makes_no_sense_is_refused_where_it_is_declared(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Policy(**fields)


@pytest.mark.parametrize(
    ("condition", "args", "applies"),
    [
        ("a > 500", {"a": 500}, False),
        ("a > 500", {"a": Decimal("500.01")}, True),
        ("a > 500", {"a": "499"}, False),
        ("a > 500", {"a": float("nan")}, True),
        ("a > 500", {}, True),
        ("a > 500", None, True),
        ("a.0.b >= 2", {"a": [{"b": 1}]}, False),
        ("a.1.b >= 2", {"a": [{"b": 1}]}, True),
        ("a = EUR", {"a": " eur"}, True),
        ("a = EUR", {"a": "USD"}, False),
        ("a != EUR", {"a": "eur"}, True),
        ("a != EUR", {"a": "EUR"}, False),
        ("a = true", {"a": False}, False),
    ],
)
def test_condition_applies_unless_it_clearly_does_not(condition, args, applies):
    assert holds(*condition.split(), args) is applies


def test_local_thread_checks_approvals_as_a_worker_does():
    approved, rejected = LocalThread(policies.careless), LocalThread(policies.careless)
    for thread in (approved, rejected):
        thread.run({"amount": 5})

    assert approved.resume(True)["done"][-1] == ["paid", 5]
    with pytest.raises(EffectError, match="this turn has none"):
        rejected.resume(False)


def test_local_thread_passes_a_gate_as_an_operator():
    thread = LocalThread(policies.ruled_gate)
    thread.run({"amount": 5})

    assert thread.pass_gate()["done"] == [["wire", 5, True]]


def test_no_crash_uses_up_an_approval():
    check_crashes(policies.careless, {"amount": 5}, answers=[True]).assert_clean()


@pytest.mark.parametrize(
    ("policies", "words"),
    [
        ([Policy(), Policy("finance", 2)], "For: finance\nApprovals needed: 2"),
        ([Policy("legal"), Policy("finance", 2)], "needed: 2 from finance, and 1 from legal"),
        ([Policy(approvals=3), Policy("legal")], "needed: 3 from any operators, and 1 from legal"),
    ],
)
def test_notice_names_each_requirement_that_no_other_implies(policies, words):
    unmet = [{"groups": each.groups, "approvals": each.missing} for each in Needs(policies).unmet]
    data = dict.fromkeys(["url", "expires_at", "graph_id", "client", "thread_id", "name"])
    notice = {"type": "action.opened", "data": data | {"action_id": 1, "still_needs": unmet}}

    assert words in in_words(json.dumps(notice).encode())[1]
