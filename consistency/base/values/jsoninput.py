"""JSON from clients and operators. Whatever is accepted here can be stored."""

import json
import math
import sys
from typing import Any, NoReturn

MAX_DEPTH = 100
# A parsed `[]` or `{}` takes about thirty times its two bytes in memory.
MOST_CONTAINERS = 1_000_000


class _Refused(ValueError):
    """Raised by our own checks, to tell them from the parser's ValueError."""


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


def _check(items: Any, levels: int) -> None:
    if levels < 0:
        raise RecursionError
    for item in items:
        if type(item) is str:
            if not item.isascii():
                item.encode()
        elif type(item) is list:
            _check(item, levels - 1)
        elif type(item) is dict:
            _check([*item, *item.values()], levels - 1)


def _refuse_constant(word: str) -> NoReturn:
    raise _Refused(f"{word} is not a JSON number")


def _finite(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise _Refused("a number is too large for a float")
    return number


_decoder = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite)
