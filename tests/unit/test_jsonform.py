"""The JSON form of values, and JSON from clients."""

import dataclasses
import enum
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple
from uuid import UUID

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages
from langgraph.types import Command, Interrupt, Send
from pydantic import BaseModel, Field, RootModel, SecretStr

from consistency.base.values.codec import decode, encode
from consistency.base.values.errors import UnstorableValue
from consistency.base.values.jsonform import to_json, to_plain
from consistency.base.values.jsoninput import from_json

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


class Size(enum.StrEnum):
    BIG = "big"


class Point(NamedTuple):
    x: int


@dataclasses.dataclass
class Order:
    items: list


class Account(BaseModel):
    ratio: float = Field(alias="Ratio")
    token: SecretStr
    internal: int = Field(default=1, exclude=True)


class Mute(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ([float("nan"), float("inf"), float("-inf")], ["NaN", "Infinity", "-Infinity"]),
        ((10**30, "a\0\n"), [10**30, "a\0\n"]),
        ([Decimal("1.50"), Fraction(1, 3), b"\xff\xfe"], ["1.50", "1/3", "//4="]),
        ([{10, 9}, {"b", "a"}, {1, "a"}], [[9, 10], ["a", "b"], ["a", 1]]),
        (datetime(2026, 5, 1, tzinfo=UTC), "2026-05-01T00:00:00+00:00"),
        ([timedelta(minutes=1), UUID(int=0)], [60.0, "00000000-0000-0000-0000-000000000000"]),
        ({1: 0, None: 0, (1, "a"): 0, Size.BIG: 0}, {"1": 0, "null": 0, '[1,"a"]': 0, "big": 0}),
        ({1: "int", "1": "str"}, {"1 (int 0)": "int", "1": "str"}),
        (Order([Point(1), Size.BIG]), {"items": [{"x": 1}, "big"]}),
        (Account(Ratio=float("nan"), token="hush"), {"ratio": "NaN", "token": "**********"}),
        (RootModel[list[int]]([1]), [1]),
        (Interrupt("ok?", "a"), {"id": "a", "value": "ok?"}),
        (
            Interrupt("ok?", "a", response_schema=bool),
            {"id": "a", "value": "ok?", "response_schema": {"type": "boolean"}},
        ),
        (
            Command(goto=Send("a", 1)),
            {"graph": None, "update": None, "resume": None, "goto": {"node": "a", "input": 1}},
        ),
        (ValueError("half \ud83d"), {"error": "ValueError", "message": "half \\ud83d"}),
        (Mute(), {"error": "Mute", "message": "<exception str() failed>"}),
        (np.array([[1, np.nan]]), [[1.0, "NaN"]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_json_form(value, shown):
    assert repr(to_plain(value)) == repr(shown)
    assert json.loads(to_json(value)) == shown
    assert b"\n" not in to_json(value)


def test_messages_look_as_langchain_dumps_them_and_a_client_can_rebuild_them():
    call = {"name": "f", "args": {"a": 1}, "id": "c"}
    chat = [
        HumanMessage("a", mood="calm"),
        AIMessage("", tool_calls=[call]),
        ToolMessage("b", tool_call_id="c"),
    ]
    assert to_plain(chat) == [message.model_dump() for message in chat]
    assert convert_to_messages(json.loads(to_json(chat)))[1].tool_calls == chat[1].tool_calls


def test_plain_data_is_a_copy():
    value = {"empty": [], "full": [1]}
    for items in to_plain(value).values():
        items.append(2)
    assert value == {"empty": [], "full": [1]}


@pytest.mark.parametrize("bad", [object(), "\ud83d", {"\ud83d": 1}], ids=["object", "text", "key"])
def test_a_value_without_a_json_form_is_refused_with_its_place(bad):
    with pytest.raises(UnstorableValue, match=r'at \["order"\]\.items\[1\]'):
        to_json({"order": Order([0, bad])})


def test_a_cycle_is_refused():
    order = Order([])
    order.items.append(order)
    with pytest.raises(UnstorableValue, match="contains itself"):
        to_json(order)


@quick
@given(st.lists(st.sampled_from([1, "1", Decimal("1.0"), "1 (int 0)", None, "null", b"", ""])))
def test_keys_are_never_merged(keys):
    value = {key: number for number, key in enumerate(keys)}
    assert list(to_plain(value).values()) == list(value.values())


documents = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@quick
@given(documents)
def test_what_a_client_sends_comes_back_through_storage(document):
    received = from_json(json.dumps(document).encode())
    assert repr(json.loads(to_json(decode(encode(received))))) == repr(document)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "Expecting value"),
        (b'{"a": 1,}', "line 1 column"),
        (b"[NaN]", "NaN is not a JSON number"),
        (b"-Infinity", "-Infinity is not a JSON number"),
        (b"1e999", "too large for a float"),
        (b"1" * 5000, "more than 4300 digits"),
        (rb'["\ud83d"]', "lone surrogate"),
        (rb'{"\ud83d": 1}', "lone surrogate"),
        (b'"\xed\xa0\xbd"', "not UTF-8"),
        (b"[" * 101 + b"]" * 101, "more than 100 levels"),
        (b"[" * 100_000, "more than 100 levels"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_json_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        from_json(data)


def test_json_may_nest_100_levels():
    data = b'{"a":[' * 50 + b"1" + b"]}" * 50
    assert to_json(from_json(data)) == data


def test_flood_of_tiny_containers_is_refused_before_it_is_parsed():
    with pytest.raises(ValueError, match="more than 1,000,000 opening brackets"):
        from_json(b"[" + b"[]," * 1_000_000 + b"[]]")
