"""Keys, and the declarations that are refused."""

import os
import subprocess
import sys
from collections import deque
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from consistency import EffectError, idempotent_call, idempotent_node, idempotent_tools, llm_node
from consistency.base.values.errors import UnreadableValue
from consistency.effects.keys import digest_of
from consistency.testing import LocalThread

# No booleans: Python says that True == 1, and keys rightly do not.
atoms = st.none() | st.integers() | st.text("ab,\0", max_size=2) | st.binary(max_size=1)
values = st.recursive(
    atoms | st.frozensets(atoms, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(atoms, inner, max_size=3)
    ),
    max_leaves=6,
)


def key(value):
    return digest_of({"value": value}, "pay")


def reordered(value):
    if isinstance(value, dict):
        return {name: reordered(item) for name, item in reversed(value.items())}
    return type(value)(map(reordered, value)) if isinstance(value, list | tuple) else value


@settings(max_examples=40)
@given(st.lists(values, max_size=8))
def test_values_share_a_key_exactly_when_they_are_equal(batch):
    keyed = [(value, key(value)) for value in [*batch, *map(reordered, batch)]]

    assert all((a == b) == (a_key == b_key) for a, a_key in keyed for b, b_key in keyed)


def test_lookalikes_differ_and_equal_amounts_do_not():
    different = [1, "1", True, b"1", [1], (1,), {1}, {"1": None}, None, "None", ["a,b"], ["a", "b"]]

    assert len(set(map(key, different))) == len(different)
    assert key(19.9) == key(Decimal("19.90")) != key(19.91)
    assert key(deque([{"a": 1, "b": 2}])) == key(deque([{"b": 2, "a": 1}]))


def test_key_is_the_same_in_another_process():
    value = {"tags": set("abcdefgh"), "amount": 19.9}
    code = f"from consistency.effects.keys import *; print(digest_of({value}, ''))"
    env = os.environ | {"PYTHONHASHSEED": "7"}

    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)

    assert printed.strip() == digest_of(value, "")


@pytest.mark.parametrize("value", [object(), [print], float("nan"), iter([])])
def test_value_with_no_stable_form_is_refused(value):
    with pytest.raises(EffectError, match="'value' cannot identify an effect"):
        key(value)


class Order(BaseModel):
    order: str | None = None


def thread_of(node):
    return LocalThread(StateGraph(Order).add_node("node", node).add_edge(START, "node"))


def test_unset_key_field_of_a_model_is_refused():
    with pytest.raises(EffectError, match="every key field is None"):
        thread_of(idempotent_node(["order"])(lambda state: pytest.fail("It was sent."))).run({})


def test_misspelt_argument_and_second_decorator_are_refused_when_declared():
    with pytest.raises(TypeError, match="Did you mean 'amount'"):
        idempotent_call(["amuont"])(lambda amount: None)
    with pytest.raises(TypeError, match="already declared"):
        idempotent_node(llm_node(lambda state: None))


def test_tool_that_the_models_provider_runs_is_left_alone():
    assert idempotent_tools([{"type": "web_search"}]) == [{"type": "web_search"}]


def test_unreadable_result_cannot_be_taken_for_a_failed_call(monkeypatch):
    sent = []
    pay = idempotent_call(lambda way: sent.append(way))

    def checkout(state):
        try:
            pay("card")
        except Exception:
            pay("invoice")
        interrupt("?")

    def unreadable(payload):
        raise UnreadableValue("Its class has gone.")

    thread = thread_of(checkout)
    thread.run({})
    monkeypatch.setattr("consistency.base.payloads.load", unreadable)

    with pytest.raises(EffectError, match="has happened, but"):
        thread.resume(True)
    assert sent == ["card"]
