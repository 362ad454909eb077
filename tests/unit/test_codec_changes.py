"""Reading values after the code has changed, and which classes are allowed at all."""

import importlib
import sys
import uuid

import ormsgpack
import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage

from consistency.base.values.codec import decode, encode
from consistency.base.values.errors import UnreadableValue, UnstorableValue
from consistency.base.values.trust import trust

IMPORTS = """
from dataclasses import dataclass, field
from enum import Enum, Flag
from typing import NamedTuple
from pydantic import BaseModel
"""
DATACLASS, MODEL = "@dataclass\nclass Order:\n", "class Order(BaseModel):\n"
RECORDS = pytest.mark.parametrize("head", [DATACLASS, MODEL, "class Order(NamedTuple):\n"])


@pytest.fixture
def name():
    name = f"shop_{uuid.uuid4().hex}"
    yield name
    for module in [module for module in sys.modules if module.startswith(name)]:
        del sys.modules[module]


@pytest.fixture
def deploy(tmp_path, monkeypatch, name):
    """Writes a new version of a module and imports it."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def deploy(source, folder=tmp_path, trusted=True):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(IMPORTS + source)
        monkeypatch.syspath_prepend(folder)
        if trusted:
            trust(folders=[tmp_path])
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    return deploy


def stored(code, *parts):
    return ormsgpack.packb(ormsgpack.Ext(code, ormsgpack.packb(parts)))


@RECORDS
def test_a_field_added_with_a_default_loads_with_it(deploy, head):
    data = encode(deploy(head + " id: int").Order(id=1))
    new = deploy(head + " id: int\n note: str = 'none'")
    assert decode(data) == new.Order(id=1)
    assert decode(data).note == "none"


@RECORDS
@pytest.mark.parametrize(
    ("body", "cause"),
    [(" id: int", "has no field 'note'"), (" id: int\n note: str\n n: int", "lacks the field 'n'")],
)
def test_fields_that_no_longer_fit_are_unreadable(deploy, name, head, body, cause):
    data = encode({"orders": (deploy(head + " id: int\n note: str").Order(id=1, note=""),)})
    deploy(head + body)
    with pytest.raises(UnreadableValue, match=f"{name}.Order.*{cause}"):
        decode(data)


def test_a_private_attribute_added_with_a_default_loads_with_it(deploy):
    data = encode(deploy(MODEL + " id: int").Order(id=1))
    deploy(MODEL + " id: int\n _tries: int = 3")
    assert decode(data)._tries == 3


def test_extras_that_the_class_no_longer_allows_are_unreadable(deploy):
    data = encode(deploy("class Order(BaseModel, extra='allow'): pass").Order(note="a"))
    deploy(MODEL + " pass")
    with pytest.raises(UnreadableValue, match="has no field 'note'"):
        decode(data)


@pytest.mark.parametrize("kind", ["Enum", "Flag"])
def test_members_are_found_by_name(deploy, kind):
    data = encode(deploy(f"class Status({kind}):\n PAID = 1").Status.PAID)
    renumbered = deploy(f"class Status({kind}):\n NEW = 1\n PAID = 2")
    assert decode(data) is renumbered.Status.PAID
    deploy(f"class Status({kind}):\n NEW = 1")
    with pytest.raises(UnreadableValue, match=r"Status.*no member 'PAID'"):
        decode(data)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "has moved"),
        ("def Order(*args, **kwargs): raise SystemExit", "has moved"),
        ("class Order(dict): pass", "was stored as"),
    ],
)
@RECORDS
def test_a_class_that_is_gone_is_unreadable(deploy, head, source, cause):
    data = encode(deploy(head + " id: int").Order(id=1))
    deploy(source)
    with pytest.raises(UnreadableValue, match=f"Order.*{cause}"):
        decode(data)


def test_a_renamed_class_is_read_through_an_alias(deploy):
    data = encode(deploy(DATACLASS + " id: int").Order(1))
    new = deploy("@dataclass\nclass Purchase:\n id: int\nOrder = Purchase")
    assert decode(data) == new.Purchase(1)


@pytest.mark.parametrize("suffix", ["", ".Order"])
def test_a_class_is_refused_both_ways_until_it_is_named(deploy, name, suffix):
    order = deploy(DATACLASS + " id: int", trusted=False).Order(1)
    data = stored(65, f"{name}:Order", {"id": 1}, {})
    trust(names=[name[:-1], f"{name}.Ord"])
    advice = f'"{name}.Order" to interlock.allowed_types'
    with pytest.raises(UnstorableValue, match=advice):
        encode(order)
    with pytest.raises(UnreadableValue, match=advice):
        decode(data)
    trust(names=[name + suffix])
    assert encode(order) == data
    assert decode(data) == order


def test_packages_installed_under_a_trusted_folder_are_not_trusted(deploy, tmp_path):
    module = deploy(DATACLASS + " id: int", folder=tmp_path / ".venv/lib/site-packages")
    with pytest.raises(UnstorableValue, match="not an allowed type"):
        encode(module.Order(1))


def test_a_module_is_imported_only_once_it_is_trusted(tmp_path, monkeypatch, name):
    (tmp_path / name / "inner").mkdir(parents=True)
    (tmp_path / name / "__init__.py").touch()
    (tmp_path / name / "inner/orders.py").write_text(IMPORTS + DATACLASS + " id: int")
    monkeypatch.syspath_prepend(tmp_path)
    data = stored(65, f"{name}.inner.orders:Order", {"id": 1}, {})
    with pytest.raises(UnreadableValue, match="not allowed"):
        decode(data)
    assert name not in sys.modules
    trust(folders=[tmp_path])
    assert decode(data).id == 1


@pytest.mark.parametrize("code", range(64, 70))
@pytest.mark.parametrize("target", ["builtins:print", "builtins:dict", "io:StringIO"])
def test_what_is_not_a_data_type_is_never_called(code, target, capsys):
    parts = {64: [{}, []], 65: [{}, {}], 67: [[], 0], 69: [["a"], {}]}.get(code, [""])
    with pytest.raises(UnreadableValue):
        decode(stored(code, target, *parts))
    assert capsys.readouterr().out == ""


MESSAGE, DOCUMENT = "langchain_core.messages.ai:AIMessage", "langchain_core.documents.base:Document"


def test_a_message_survives_langchain_dropping_fields():
    fields = {"content": "a", "id": "1", "example": False, "effort": "high"}
    message = decode(stored(64, MESSAGE, fields, ["content", "effort", "example", "id"]))
    assert message == AIMessage("a", id="1", effort="high")


def test_an_extra_becomes_the_field_that_langchain_added():
    data = stored(64, MESSAGE, {"content": "a"}, ["content", "name"], {"name": "Ada"}, {}, {})
    assert (decode(data).name, decode(data).model_extra) == ("Ada", {})


def test_a_dropped_langchain_field_is_unreadable_only_if_data_would_be_lost():
    empty = stored(64, DOCUMENT, {"page_content": "a", "lookup": ""}, ["page_content"])
    assert decode(empty) == Document("a")
    with pytest.raises(UnreadableValue, match="no field 'lookup'"):
        decode(stored(64, DOCUMENT, {"page_content": "a", "lookup": "b"}, ["page_content"]))
