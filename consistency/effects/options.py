"""The options that an effect is declared with."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict


class Options(TypedDict, total=False):
    scope: Literal["thread", "global"]
    ttl: timedelta | float | None
    on_unknown: Literal["ask", "retry"] | Callable[..., Any]
    harmless: Sequence[type[Exception]]
    provider_memory: timedelta | float
    name: str
    approval: str | None


DEFAULTS: Options = {
    "scope": "thread",
    "ttl": None,
    "on_unknown": "ask",
    "harmless": (),
    # An hour short of the 24 for which providers commonly keep a key.
    "provider_memory": timedelta(hours=23),
    "name": "",
    "approval": None,
}


def checked(key_fields: Any, given: Options) -> dict[str, Any]:
    """Validate the options and fill in defaults, giving the fields of a `Declaration`."""
    if unknown := given.keys() - DEFAULTS.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}. There are: {', '.join(DEFAULTS)}.")
    options: dict[str, Any] = {**DEFAULTS, **given}
    if key_fields is not None:
        key_fields = None if isinstance(key_fields, str) else tuple(key_fields)
        if not key_fields or not all(isinstance(field, str) for field in key_fields):
            raise TypeError('key_fields must be a list of one or more names, such as ["order_id"].')
    if options["scope"] not in ("thread", "global"):
        raise ValueError('scope must be "thread" or "global".')
    if key_fields is None and options["scope"] == "global":
        raise ValueError('scope="global" needs key_fields, to identify the effect across threads.')
    if options["on_unknown"] not in ("ask", "retry") and not callable(options["on_unknown"]):
        raise ValueError('on_unknown must be "ask", "retry" or a function.')
    if options["approval"] is not None and not (
        isinstance(options["approval"], str) and options["approval"]
    ):
        raise TypeError("approval must be the name of an action.")
    for name in ("ttl", "provider_memory"):
        span = options[name]
        if span is None and name == "ttl":
            continue
        options[name] = span.total_seconds() if isinstance(span, timedelta) else float(span)
        if not 0.001 <= options[name] <= timedelta(days=36_500).total_seconds():
            raise ValueError(f"{name} must be a timedelta or seconds, up to 100 years and above 0.")
    harmless = options["harmless"]
    options["harmless"] = (harmless,) if isinstance(harmless, type) else tuple(harmless)
    if not all(
        isinstance(each, type) and issubclass(each, Exception) for each in options["harmless"]
    ):
        raise TypeError("harmless must be a list of exception classes.")
    return {**options, "key_fields": key_fields}
