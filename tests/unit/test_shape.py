from __future__ import annotations

import enum
import functools
import json
import operator
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langgraph.channels import DeltaChannel
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.managed import RemainingSteps
from pydantic import BaseModel

from consistency.versions.describe import describe, state_classes

if TYPE_CHECKING:
    from decimal import Decimal

HERE = __name__


class Tier(enum.Enum):
    GOLD = "gold"


@dataclass
class Part:
    tier: Tier
    price: Decimal
    parts: list[Part] = field(default_factory=list)


class Order(BaseModel):
    note: str | None = None
    tier: Tier


class Merge:
    def __call__(self, old, new):
        return new


class State(TypedDict):
    order: Order
    part: NotRequired[Part]
    log: Annotated[list[str], operator.add]
    delta: Annotated[list[int], DeltaChannel(functools.partial(Merge.__call__, None))]
    merged: Annotated[Literal["b", "a"], Merge()]
    hook: Callable[[int], tuple[str, ...]]
    steps: RemainingSteps


def compiled(schema, **nodes):
    builder = StateGraph(schema)
    for name, node in (nodes or {"only": lambda state: {}}).items():
        builder.add_node(name, node)
        builder.add_edge(START, name)
    return builder.compile()


def test_a_field_has_its_type_presence_channel_and_reducer():
    fields = describe(compiled(State))["fields"]
    assert list(fields) == ["delta", "hook", "log", "merged", "order", "part"]
    assert fields["log"] == {
        "type": {"type": "list", "args": [{"type": "str"}]},
        "required": True,
        "has_default": False,
        "channel": "BinaryOperatorAggregate",
        "reducer": "_operator.add",
    }
    assert fields["part"]["required"] is False
    assert fields["merged"]["type"] == {"type": "literal", "values": ["a", "b"]}
    assert fields["merged"]["reducer"] == f"{HERE}.Merge"
    assert fields["delta"]["channel"] == "DeltaChannel"
    assert fields["delta"]["reducer"] == f"{HERE}.Merge.__call__"


def test_nested_classes_are_described_even_if_recursive_or_partly_unresolved():
    classes = describe(compiled(State))["classes"]
    part = classes[f"{HERE}.Part"]["fields"]
    assert part["parts"]["type"]["args"] == [{"type": f"{HERE}.Part"}]
    assert (part["parts"]["has_default"], part["tier"]["has_default"]) == (True, False)
    assert part["price"]["type"] == {"type": "unresolved", "name": "Decimal"}
    assert classes[f"{HERE}.Tier"] == {"kind": "enum", "members": {"GOLD": "gold"}}
    assert classes[f"{HERE}.Order"]["fields"]["note"] == {
        "type": {"type": "union", "args": [{"type": "None"}, {"type": "str"}]},
        "required": False,
        "has_default": True,
    }


def test_nodes_have_their_triggers_and_subgraphs_their_own_shape():
    builder = StateGraph(State)
    builder.add_node("a", compiled(Order))
    builder.add_node("b", lambda state: {})
    builder.add_node("join", lambda state: {})
    builder.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "join")
    shape = describe(builder.compile())
    assert shape["nodes"]["join"] == {"triggers": ["branch:to:join", "join:a+b:join"]}
    assert list(shape["subgraphs"]) == ["a"]
    assert shape["subgraphs"]["a"]["fields"]["note"]["has_default"] is True


def test_graphs_without_a_state_class_are_described():
    def flow(order):
        return 1

    flow.__annotations__["order"] = Order
    flow = entrypoint()(flow)
    assert list(describe(flow)["nodes"]) == ["flow"]
    assert describe(flow)["fields"]["__start__"]["channel"] == "EphemeralValue"
    assert state_classes(flow) == [Order, Tier]
    root = describe(compiled(Annotated[list, operator.add]))["fields"]["__root__"]
    assert root["reducer"] == "_operator.add"
    assert list(describe(compiled(dict))["fields"]) == ["__root__"]


def test_state_classes_reach_into_subgraphs():
    class Empty(TypedDict):
        pass

    assert set(state_classes(compiled(Empty, inner=compiled(State)))) == {Order, Part, Tier}


def test_the_shape_is_the_same_in_every_process():
    def printed(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, __file__], env=environment, text=True)

    first = printed("1")
    assert first == printed("2")
    assert "add_messages" in first
    assert " at 0x" not in first


if __name__ == "__main__":
    agent = create_agent(GenericFakeChatModel(messages=iter([])))
    print(json.dumps(describe(compiled(State, agent=agent, order=compiled(Order)))))
