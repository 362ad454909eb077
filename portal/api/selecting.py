"""Returning only part of a state or a thread: `select` and `extract`."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from consistency.base.errors import Invalid
from consistency.base.values.jsonform import showable, to_plain
from portal.protocol import replies

PATH = re.compile(r"(values|metadata|interrupts)(\.[^.\[\]]+|\[-?[0-9]{1,9}\])*")
PART = re.compile(r"([^.\[\]]+)|\[(-?[0-9]+)\]")


def check_fields(select: Sequence[str], known: Collection[str]) -> None:
    for name in select:
        if name not in known:
            raise Invalid(f"select: {name!r} is not supported. Choose from: {', '.join(known)}.")


def check_state_fields(select: Sequence[str]) -> None:
    whole = [name for name in select if not name.startswith("values.")]
    check_fields(whole, [*replies.State.__annotations__, "values.<key>"])


def of_state(state: Mapping[str, Any], select: Sequence[str]) -> Mapping[str, Any]:
    if not select:
        return state
    chosen = {name: value for name, value in state.items() if name in select}
    if keys := [name.removeprefix("values.") for name in select if name.startswith("values.")]:
        values = state["values"] if isinstance(state["values"], Mapping) else {}
        chosen.setdefault("values", {key: values[key] for key in keys if key in values})
    return chosen


def check_path(path: str) -> str:
    if not PATH.fullmatch(path):
        raise ValueError(
            f"{path!r} is not a path into values, metadata or interrupts, "
            "such as values.messages[-1].content"
        )
    return path


def extracted(thread: Mapping[str, Any], path: str) -> Any:
    """The value at `path`, or None if there is none."""
    (root, _), *parts = PART.findall(path)
    try:
        found = to_plain(thread[root])
    except Exception:
        found = to_plain(showable(thread[root]))
    for name, index in parts:
        if name:
            found = found.get(name) if isinstance(found, dict) else None
        else:
            is_there = isinstance(found, list) and -len(found) <= int(index) < len(found)
            found = found[int(index)] if is_there else None
    return found
