"""Values that Postgres or JSON cannot hold, around effects and approvals."""

import json
import math

import pytest
from django.contrib.auth.models import Group
from django.utils.translation import gettext_lazy

from consistency import idempotent_node, request_approval
from consistency.base.values.jsonform import to_json
from tests.versions.deploys import Thread, graph_of, state

pytestmark = pytest.mark.usefixtures("database")

AWKWARD = {"k\0ey": ["a\0b", math.nan, math.inf, -math.inf]}
AS_JSON = {"k\0ey": ["a\0b", "NaN", "Infinity", "-Infinity"]}


def paying(result, calls):
    def pay(state):
        calls.append(state["n"])
        return {"value": result}

    return idempotent_node(pay)


async def test_nul_and_nan_pass_through_an_effect_and_an_approval():
    def review(state):
        request_approval("refund", {"value": state["value"]}, description="a\0b")

    calls = []
    nodes = {"pay": paying(AWKWARD, calls), "review": review}
    thread = Thread(graph_of(state(n=int, value=object), nodes))

    assert await thread.run({"n": 1}) is None

    (question,) = await thread.questions()
    assert to_json(AS_JSON) in to_json(question.value)
    assert json.loads(to_json(await thread.values())) == {"n": 1, "value": AS_JSON}
    assert calls == [1]


@pytest.mark.parametrize("kind", ["object", "model", "lazy", "half an emoji"])
async def test_unstorable_result_is_named_and_its_effect_is_not_repeated(kind):
    bad = {"object": object(), "model": Group(name="a"), "lazy": gettext_lazy("a")}
    calls = []
    nodes = {"pay": paying(bad.get(kind, "half \ud83d"), calls)}
    thread = Thread(graph_of(state(n=int, value=object), nodes))

    error = await thread.run({"n": 1})

    assert "'pay'" in error
    assert "value" in error.partition("'pay'")[2]
    assert await thread.values() == {"n": 1}
    with pytest.raises(Exception, match="settles it"):
        await thread.retry()
    assert calls == [1]
