"""Numbers as people type them. A number that could be read in two ways is refused."""

import re
from decimal import Decimal

from django.forms import ValidationError

LONGEST = 60
SPACES = re.compile(r"\s+")
APOSTROPHES = re.compile("['\N{RIGHT SINGLE QUOTATION MARK}]")
NUMBER = re.compile(
    r"""(?P<sign>[-+]?)
    (?P<whole> [0-9]* | [1-9][0-9]{0,2} (?P<gap>[ ',.]) [0-9]{3} (?: (?P=gap) [0-9]{3} )* )
    (?: (?P<point>[.,]) (?P<fraction>[0-9]+) )?""",
    re.VERBOSE,
)
# "1,250" means 1250 in some countries and 1.25 in others.
AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def looks_like_amount(typed: str) -> bool:
    return NUMBER.fullmatch(_tidy(typed)) is not None and any(map(str.isdigit, typed))


def read_amount(typed: str) -> Decimal:
    text = _tidy(typed)
    if len(text) > LONGEST:
        raise ValidationError(f"A number can have at most {LONGEST} characters.")
    if AMBIGUOUS.fullmatch(text):
        whole, fraction = re.split("[.,]", text)
        raise ValidationError(
            f"{text} can be read in two ways. Type {whole}{fraction} or {whole}.{fraction}0."
        )
    found = NUMBER.fullmatch(text)
    if not found or not looks_like_amount(text) or (found["gap"] or "none") == found["point"]:
        raise ValidationError("Enter a number such as 1234.50 or 1 234,50, with no currency sign.")
    whole = re.sub("[^0-9]", "", found["whole"]) or "0"
    return Decimal(f"{found['sign']}{whole}.{found['fraction'] or ''}")


def read_whole_number(typed: str) -> int:
    """Even 178.00 is refused: if the field holds cents, the operator probably meant 17800."""
    amount = read_amount(typed)
    if amount.as_tuple().exponent != 0:
        raise ValidationError("Enter a whole number, with no decimals.")
    return int(amount)


def read_float(typed: str) -> float:
    amount = read_amount(typed)
    if Decimal(repr(float(amount))) != amount:
        raise ValidationError("This number has more digits than the field can hold.")
    return float(amount)


def _tidy(typed: str) -> str:
    return APOSTROPHES.sub("'", SPACES.sub(" ", typed)).replace("\N{MINUS SIGN}", "-").strip()
