"""JSON from clients and operators. Whatever is accepted here can be stored."""

import json
import math
import sys
from typing import Any, NoReturn

MAX_DEPTH = 100
# Each costs about thirty times its two bytes once parsed.
MOST_CONTAINERS = 1_000_000


class _Refused(ValueError):
    """Tells our causes from the parser's own ValueError."""


def from_json(data: bytes) -> Any:
    """Raises ValueError with a cause that is fit to show to the sender."""
    if data.count(b"[") + data.count(b"{") > MOST_CONTAINERS:
        raise ValueError(f"The JSON has more than {MOST_CONTAINERS:,} opening brackets.")
    try:
        value = _decoder.decode(data.decode("utf-8-sig"))
        _check([value], MAX_DEPTH)
    except _Refused as error:
        cause = str(error)
    except RecursionError:
        cause = f"it is nested more than {MAX_DEPTH} levels deep"
    except UnicodeDecodeError as error:
        cause = f"it is not UTF-8 at byte {error.start}"
    except UnicodeEncodeError:
        cause = "a string holds a lone surrogate (half of a character)"
    except json.JSONDecodeError as error:
        cause = str(error)
    except ValueError:
        cause = f"an integer has more than {sys.get_int_max_str_digits()} digits"
    else:
        return value
    raise ValueError(f"Invalid JSON: {cause}.")


def _check(items: Any, room: int) -> None:
    if room < 0:
        raise RecursionError
    for item in items:
        if type(item) is str:
            if not item.isascii():
                item.encode()
        elif type(item) is list:
            _check(item, room - 1)
        elif type(item) is dict:
            _check([*item, *item.values()], room - 1)


def _refuse_constant(word: str) -> NoReturn:
    raise _Refused(f"{word} is not a JSON number")


def _finite(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise _Refused("a number is too large for a float")
    return number


_decoder = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite)
