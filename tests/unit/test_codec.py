"""Whatever encodes comes back exactly, and anything else is refused."""

import dataclasses
import enum
import functools
import ipaddress
import json
import os
import re
import subprocess
import sys
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from http import HTTPStatus
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import ormsgpack
import pydantic
import pydantic.v1
import pytest
from dateutil.tz import tzoffset, tzutc
from django.db import models
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core import messages as lc
from langchain_core.documents import Document
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables.utils import AddableDict
from langgraph.errors import GraphInterrupt
from langgraph.store.base import Item, SearchItem
from langgraph.types import Command, Interrupt, Overwrite, Send
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel

from consistency.base.values.codec import MAX_DEPTH, decode, encode
from consistency.base.values.errors import UnreadableValue, UnstorableValue
from consistency.base.values.jsonform import to_json
from consistency.base.values.trust import trust

trust(names=[__name__])

T = TypeVar("T")
NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)


class Colour(enum.Enum):
    RED = 1
    OPAQUE = object()


class Size(enum.StrEnum):
    BIG = "big"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2
    ADMIN = 12


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    items: Any


@dataclasses.dataclass
class Priced(Generic[T]):
    euros: int
    cents: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.euros += 1
        self.cents = self.euros * 100
        self.note = "not a field"

    @functools.cached_property
    def client(self):
        return object()


@dataclasses.dataclass
class Computed:
    side: int
    area: int = dataclasses.field(init=False, default=property(lambda self: self.side**2))

    def __init__(self, side):
        self.side = side


@dataclasses.dataclass
class Queue(deque):
    name: str


@pydantic.dataclasses.dataclass
class Checked:
    count: int = Field(default=1, gt=0)


class Animal(BaseModel):
    name: str = Field(alias="Name")
    legs: int = 4

    @pydantic.field_validator("name")
    @classmethod
    def exclaim(cls, name):
        return name + "!"


class Dog(Animal):
    model_config = ConfigDict(extra="allow")
    _tricks: list = PrivateAttr(default_factory=list)


class Home(BaseModel, frozen=True):
    pet: Animal


class Box(BaseModel, Generic[T]):
    item: T


class Tags(RootModel[list[str]]):
    _seen: int = 0


class Old(pydantic.v1.BaseModel):
    count: int
    unit: str = "kg"


class Note(lc.HumanMessage):
    urgent: bool = False


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code = code


class Text(str):
    pass


class Row(models.Model):
    class Meta:
        abstract = True


class Zone(tzinfo):
    pass


def changed(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def nested(depth, wrap=lambda inner: [inner]):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 1)


def anatomy(value):
    """Everything that must survive, in a shape where == also compares types, NaN and order."""
    if isinstance(value, enum.Enum):
        inside = repr(value)
    elif isinstance(value, BaseModel):
        private, extra = value.__pydantic_private__, value.__pydantic_extra__
        inside = anatomy([vars(value), value.model_fields_set, extra, private])
    elif isinstance(value, BaseException):
        inside = anatomy([str(value), value.args, vars(value)])
    elif dataclasses.is_dataclass(value):
        inside = [anatomy(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        inside = getattr(value, "default_factory", None), [anatomy(i) for i in value.items()]
    elif isinstance(value, list | tuple | deque):
        inside = getattr(value, "maxlen", None), [anatomy(item) for item in value]
    elif isinstance(value, set | frozenset):
        inside = sorted(repr(anatomy(item)) for item in value)
    elif isinstance(value, Fraction):
        inside = anatomy(value.as_integer_ratio())
    elif isinstance(value, np.ndarray):
        inside = value.dtype, value.shape, value.flags.fnc, repr(value.tolist())
    elif isinstance(value, pydantic.SecretStr | pydantic.SecretBytes):
        inside = value.get_secret_value()
    else:
        inside = hex(value) if type(value) is int else repr(value)
    return type(value), inside


def assert_comes_back(value):
    data = encode(value)
    back = decode(data)
    assert anatomy(back) == anatomy(value)
    assert encode(back) == data
    assert data in encode({"parent": (Frozen([value]),)})
    json.loads(to_json(value), parse_constant=pytest.fail, parse_int=str)


# Golden samples are matched by position: add to the end of a group.
STANDARD = [
    *(None, True, "a\0é😀", 2**63, -(2**63), 2**64, -(2**63) - 1, 0.1, -0.0),
    *(float("nan"), float("-inf"), b"\xff", bytearray(b"a"), [], (), (1, [2]), {"\0": {}}),
    {1: "a", "1": "b", None: 0, (1, 2): 1, b"k": 2},
    *({"b", "a", 3}, frozenset({(1,), 2.5}), deque([1], maxlen=3), OrderedDict(b=1, a=2)),
    *(Counter("aab"), defaultdict(list, a=[1]), defaultdict(None), Decimal("1.50")),
    *(Decimal("sNaN"), Fraction(-1, 3), complex(1, -0.0), UUID(int=7), date(2026, 5, 1)),
    *(time(1, 2, 3, 4, UTC, fold=1), NOON, timedelta(-1, 2, 3), timezone(timedelta(hours=1), "A")),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    pydantic.TypeAdapter(datetime).validate_python("2026-05-01T12:00:00-02:30"),
    *(NOON.astimezone(tzutc()), NOON.astimezone(tzoffset("A", 60))),
    *(Path("/a/b"), PurePosixPath("a"), PureWindowsPath("C:/a"), re.compile(b"a+", re.I)),
    *map(ipaddress.ip_address, ["192.0.2.1", "2001:db8::1"]),
    *map(ipaddress.ip_network, ["192.0.2.0/24", "2001:db8::/32"]),
    *map(ipaddress.ip_interface, ["192.0.2.1/24", "2001:db8::1/32"]),
    *(HTTPStatus.OK, re.I | re.M, ValueError("bad", 1), FileNotFoundError(2, "gone", "a.txt")),
    *(np.arange(6, dtype="<i2").reshape(2, 3).T, np.float32(1.5)),
]
FRAMEWORK = [
    lc.HumanMessage("hi", id="1"),
    lc.AIMessage("", id="2", tool_calls=[{"name": "f", "args": {"a": (1,)}, "id": "c"}], mood=1),
    lc.ToolMessage("x", id="3", tool_call_id="c", status="error", artifact=Decimal(1)),
    *(lc.RemoveMessage(id="1"), Document("page", metadata={"n": 1})),
    *(lc.AIMessage("text").text, AddableDict(a=1), Send("node", {"a": 1}, timeout=5)),
    *(Command(goto=[Send("a", 1)], update={"a": 1}), Overwrite([1])),
    Interrupt("ok?", "id", response_schema={"type": "boolean"}),
    Item(value={"a": 1}, key="k", namespace=("n",), created_at=NOON, updated_at=NOON),
    *(pydantic.SecretStr("hush"), pydantic.HttpUrl("https://example.com/a")),
    RootModel[list[int | None]]([1]),
]
OTHERS = [
    *(-(10**5000), Fraction(10**5000, 3), {10**5000: 1}, {float("nan"), float("nan")}),
    *(Colour.RED, Colour.OPAQUE, Size.BIG, {Size.BIG: 1}, Access(0), Access.ADMIN, Access(67)),
    *(~Access.READ, Point(1, (2,)), Frozen({Frozen(1)}), Priced(1), Priced[int](1), Checked()),
    *(Computed(2), Old(count=1), Note("a", urgent=True), changed(Tags(["a"]), _seen=2)),
    Home(pet=changed(Dog(Name="Rex", name="an extra", colour=Colour.RED), _tricks=["sit"])),
    *(Box(item=1), Box[int](item=1), Box[Animal](item=Animal(Name="a")), Box[Any](item=1)),
    *(Box[dict[str, list[UUID]]](item={}), Box[Box[int]](item={"item": 1})),
    *(Box[Literal["a", 1]](item=1), Box[tuple[int, ...]](item=())),
    *(Box[typing.Optional[bytes]](item=None), Box[typing.List[float]](item=[])),  # noqa: UP006, UP045
    *(pydantic.SecretBytes(b"a"), pydantic.PostgresDsn("postgres://a,b/c"), pydantic.ByteSize(3)),
    *(lc.SystemMessage([{"type": "text", "text": "a"}]), lc.ChatMessage("a", role="r")),
    *(lc.FunctionMessage("a", name="f"), lc.HumanMessageChunk("a"), lc.SystemMessageChunk("a")),
    *(lc.ToolMessageChunk("a", tool_call_id="c"), lc.ChatMessageChunk("a", role="r")),
    lc.AIMessageChunk("a", tool_call_chunks=[{"name": "f", "args": "{", "id": "c", "index": 0}]),
    changed(lc.AIMessage("a"), tool_calls=None, name="", additional_kwargs=[]),
    ChatPromptTemplate([("human", "{question}")]),
    SearchItem(("n",), "k", {}, NOON, NOON, score=0.5),
    *(Declined("visa", code=5), KeyError("a"), GraphInterrupt([Interrupt(1, "id")])),
    *(ExceptionGroup("two", [ValueError(1)]), UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad")),
    *(np.array(1), np.zeros((0, 2)), np.arange(6)[::2], np.array(["é"]), np.array([np.nan, 1j])),
    *(np.float64(1), np.bool_(True), np.str_(""), np.datetime64("2026-05-01"), np.longdouble(1)),
]


@pytest.mark.parametrize("value", STANDARD + FRAMEWORK + OTHERS, ids=lambda v: type(v).__name__)
def test_value_comes_back_exactly(value):
    assert_comes_back(value)


GOLDEN = json.loads(Path(__file__).with_name("test_codec_golden.json").read_text())


@pytest.mark.parametrize(("group", "values"), [("standard", STANDARD), ("framework", FRAMEWORK)])
def test_bytes_of_the_first_release_are_still_read(group, values):
    read = [decode(bytes.fromhex(sample)) for sample in GOLDEN[group]]
    assert anatomy(read) == anatomy(values)


def test_standard_types_are_still_written_as_in_the_first_release():
    assert [encode(value).hex() for value in STANDARD] == GOLDEN["standard"]


hashables = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary()),
        *(st.decimals(allow_nan=False), st.fractions(), st.complex_numbers(), st.uuids()),
        *(st.dates(), st.times(), st.timedeltas(), st.ip_addresses(), st.sampled_from(Size)),
        st.integers(0, 255).map(Access),
        st.datetimes(timezones=st.sampled_from([None, UTC, ZoneInfo("Asia/Tokyo")])),
    ),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner) | st.builds(Frozen, inner),
    max_leaves=4,
)
values = st.recursive(
    hashables | st.sets(hashables, max_size=4),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(deque),
        st.dictionaries(st.text(), inner),
        st.dictionaries(hashables, inner),
        st.builds(Point, inner, inner),
        st.builds(Box, item=inner),
        st.builds(lc.ToolMessage, st.text(), tool_call_id=st.text(), artifact=inner),
    ),
    max_leaves=8,
)
quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@quick
@given(values)
def test_any_mix_of_types_comes_back_exactly(value):
    assert_comes_back(value)


@quick
@given(st.lists(values, max_size=3))
def test_a_list_is_its_header_and_its_items(items):
    assert encode(items) == bytes([0x90 + len(items)]) + b"".join(map(encode, items))


@quick
@given(st.sampled_from(STANDARD + FRAMEWORK), st.data())
def test_bytes_that_are_cut_short_or_run_on_are_unreadable(value, data):
    whole = encode(value)
    for damaged in (whole[: data.draw(st.integers(0, len(whole) - 1))], whole + b"\x01"):
        with pytest.raises(UnreadableValue):
            decode(damaged)


def test_an_unknown_extension_is_unreadable():
    with pytest.raises(UnreadableValue, match="later release"):
        decode(ormsgpack.packb([ormsgpack.Ext(120, b"\x90")]))


def test_a_set_has_the_same_bytes_in_another_process():
    code = "from consistency.base.values.codec import encode; print(encode(set('abcdefgh')).hex())"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert output.strip() == encode(set("abcdefgh")).hex()


def test_post_init_results_are_kept_and_caches_are_not():
    priced = Priced(1)
    assert priced.client
    assert vars(decode(encode(priced))) == {"euros": 2, "cents": 200, "note": "not a field"}


def test_read_values_share_nothing_and_can_be_changed():
    first, second, array = decode(encode([lc.AIMessage("a"), lc.AIMessage("b"), np.zeros(1)]))
    first.tool_calls.append("call")
    array[0] = 1
    assert second.tool_calls == []


def test_a_message_costs_little_more_than_its_text():
    assert len(encode(lc.AIMessage("x" * 1024, id=str(UUID(int=1))))) < 1024 + 130


def local_instance():
    @dataclasses.dataclass
    class Local:
        pass

    return Local()


def cycle():
    items = []
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, "type object.*dataclass"),
        (lambda: len, "builtin_function"),
        (lambda: Animal, "ModelMetaclass"),
        (lambda: memoryview(b""), "memoryview"),
        (lambda: ormsgpack.Ext(1, b""), "Ext"),
        (lambda: "é\ud83d", "lone surrogate"),
        (lambda: {"\ud83d": 1}, "lone surrogate"),
        (lambda: lc.AIMessage("\ud83d"), r"lone surrogate.* at \.content"),
        (lambda: Path("\udcff"), "lone surrogate"),
        (lambda: np.array(["\ud83d"]), "lone surrogate"),
        (lambda: Text("a"), "Text.*plain str"),
        (lambda: mark_safe("a"), "SafeString.*plain str"),
        (lambda: Queue("a"), "Queue"),
        (lambda: gettext_lazy("a"), r"lazy string: call str\(\)"),
        (lambda: object.__new__(Row), "Row.*primary key"),
        (local_instance, "Local.*top level"),
        (lambda: Box[typing.Annotated[int, "a"]](item=1), "subclass it"),
        (cycle, "contains itself"),
        (lambda: defaultdict(lambda: 1), "factory"),
        (lambda: datetime(2026, 1, 1, tzinfo=Zone()), "astimezone"),
        (Animal.model_construct, "'name' was never set"),
        (lambda: np.array([object()]), "dtype object"),
        (lambda: np.str_("a\0"), "numpy.str_"),
        (lambda: subprocess.TimeoutExpired("a", 1), "interlock.allowed_types"),
        (lambda: changed(OSError(2, "gone"), errno=3), "would not come back"),
    ],
)
def test_what_would_not_come_back_is_refused(make, message):
    with pytest.raises(UnstorableValue, match=message):
        encode(make())


def test_a_refusal_says_where_but_not_what():
    with pytest.raises(UnstorableValue) as refusal:
        encode({"order": Frozen((0, 1, {7: Text("hunter2")}))})
    assert 'at ["order"].items[2][7].' in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: [inner],
        lambda inner: (inner,),
        lambda inner: {1: inner},
        lambda inner: frozenset([inner]),
        lambda inner: Box(item=inner),
        lambda inner: Send("node", inner),
    ],
)
def test_nesting_works_up_to_the_limit_also_on_a_worker_thread(wrap):
    def store_and_show():
        value = nested(MAX_DEPTH, wrap)
        data = encode(value)
        assert encode(decode(data)) == data
        assert to_json(decode(data)) == to_json(value)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(store_and_show).result()
    with pytest.raises(UnstorableValue, match="more than 128 levels"):
        encode(nested(MAX_DEPTH + 1, wrap))
