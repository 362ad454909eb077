"""What an operator types is read right or refused, and what they leave alone stays as it is."""

from decimal import Decimal

import pytest
from django.forms import ValidationError
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from consistency.approvals.edits import edited_args
from portal.admin.fields.amounts import read_amount
from portal.admin.fields.typed import ABSENT, fields_for, filled_in


@pytest.mark.parametrize(
    ("typed", "amount"),
    [
        (" 1 234,50 ", "1234.50"),
        ("1\N{NARROW NO-BREAK SPACE}234,5", "1234.5"),
        ("1,234.50", "1234.50"),
        ("1.234.567", "1234567"),
        ("1\N{RIGHT SINGLE QUOTATION MARK}234.50", "1234.50"),
        ("\N{MINUS SIGN},5", "-0.5"),
        ("0,125", "0.125"),
        ("1234,567", "1234.567"),
    ],
)
def test_amount_is_read_as_people_write_it(typed, amount):
    assert str(read_amount(typed)) == amount


@pytest.mark.parametrize(
    "typed",
    [
        "1,234",
        "1.234",
        "12 50",
        "1,23,456",
        "1,234,5",
        "1 234.567,8",
        "€5",
        "1e3",
        "NaN",
        "-",
        "5.",
    ],
)
def test_amount_that_could_be_misread_is_refused(typed):
    with pytest.raises(ValidationError):
        read_amount(typed)


@given(
    st.integers(-(10**12), 10**12),
    st.integers(0, 4),
    st.sampled_from(["", " ", ",", ".", "'"]),
    st.sampled_from(",."),
)
def test_no_way_of_writing_an_amount_gives_another(units, places, gap, point):
    amount = Decimal(units).scaleb(-places)
    typed = f"{amount:,f}".translate({ord(","): gap if gap != point else "", ord("."): point})
    try:
        assert read_amount(typed) == amount
    except ValidationError as refusal:
        assert "two ways" in refusal.message


@pytest.mark.parametrize(
    ("value", "typed", "entry"),
    [
        (17800, "17 900", 17900),
        (1.5, "2,25", 2.25),
        (Decimal("1.234"), "1.234", "1.234"),
        ("19.90", "20,50", "20.50"),
        ("007", " 008 ", "008"),
        ("a\nb", "a\r\nc", "a\nc"),
        ("a\0", r'"b\u0000"', "b\0"),
        (True, "false", False),
        (None, "[1]", [1]),
    ],
)
def test_field_keeps_the_type_of_its_value(value, typed, entry):
    (field,) = fields_for({"it": value}, None)
    assert repr(field.clean(typed)) == repr(entry)


@pytest.mark.parametrize(
    ("value", "typed"), [(17800, "178.00"), (5, ""), (1.5, "0.12345678901234567891"), (True, "no")]
)
def test_field_refuses_what_its_type_cannot_hold(value, typed):
    (field,) = fields_for({"it": value}, None)
    with pytest.raises(ValidationError):
        field.clean(typed)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(VALUES)
def test_fields_sent_back_as_a_browser_would_change_nothing(value):
    for field in fields_for(value, None):
        assert field.clean(field.text.replace("\n", "\r\n")) is field.value


@given(VALUES, st.dictionaries(st.sampled_from(["type", "enum", "anyOf", "$ref"]), VALUES))
def test_broken_schema_still_gives_a_form(value, schema):
    (field, *_) = fields_for({"it": [value]}, {"properties": {"it": schema}})
    assert field.path == ("it",)


def test_schema_gives_a_field_for_each_nested_property():
    class Price(BaseModel):
        amount: Decimal

    class Order(BaseModel):
        price: Price
        count: int | None = None

    fields = fields_for(ABSENT, Order.model_json_schema())
    entries = [(f.path, f.clean(text)) for f, text in zip(fields, ["9,90", "2"], strict=True)]

    assert filled_in({}, entries) == {"price": {"amount": "9.90"}, "count": 2}


def test_edit_inside_an_argument_keeps_the_types_around_it():
    shown = {"order": {"total": Decimal("5.00"), "lines": [{"price": Decimal("5.00")}], "n": 1}}
    edit = {"order": {"total": "6.00", "lines": [{"price": "5.00"}, {"price": "1.00"}], "n": 2}}

    assert edited_args(shown, edit) == {
        "order": {"total": Decimal(6), "lines": [{"price": 5}, {"price": 1}], "n": 2}
    }
