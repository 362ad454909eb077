"""Decides whether a question replaces an earlier action, or is a further question."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from consistency.approvals.models import Cause
from consistency.base.values.errors import UnreadableValue
from consistency.records.question import Question


class Replaced(NamedTuple):
    action: int
    cause: Cause


class EarlierRow(NamedTuple):
    id: int
    interrupt_id: str
    question: bytes
    replaces_id: int | None
    is_open: bool
    is_on_its_way: bool
    is_migrated: bool


class Earlier:
    """An action of the thread that no other has replaced yet."""

    def __init__(self, row: EarlierRow) -> None:
        self.row = row

    @functools.cached_property
    def place(self) -> Mapping[str, Any]:
        with contextlib.suppress(UnreadableValue):
            return Question.load(self.row.question).place or {}
        return {}

    @property
    def as_changed(self) -> Replaced:
        is_migrated = self.row.is_migrated or "crossed" in self.place
        return Replaced(self.row.id, Cause.MIGRATED if is_migrated else Cause.CHANGED)


def replaced_by(question: Question, earlier: list[Earlier]) -> Replaced | None:
    """The action that `question` replaces. `earlier` has the candidates, newest first."""
    for each in earlier:
        # An interrupt id encodes the task and its number of answers. The same id again means that
        # the task kept no answer to the earlier action.
        if each.row.interrupt_id == question.interrupt_id:
            has_changed = each.row.is_open or each.place.get("is_withdrawn")
            return each.as_changed if has_changed else Replaced(each.row.id, Cause.UNDELIVERED)
    if (place := question.place) is None:
        return None
    here = [each for each in earlier if each.place.get("checkpoint_id") == place["checkpoint_id"]]
    # After a migration, actions that were closed long before it still have the old task ids.
    own = [each for each in here if each.place["task_id"] == place["task_id"]]
    of_task = own + [each for each in here if each.row.is_migrated and each not in own]
    unused = [each for each in own if each.place.get("is_withdrawn")]
    unused += [each for each in of_task if _was_passed_over(each, place)]
    # A node that asks twice stops at its first question, before it reaches the second answer.
    first = min(
        unused,
        key=lambda each: (
            each not in own,
            _address(each.place, "asker") != _address(place, "asker"),
            each.row.replaces_id is None,
            each.place["answered"],
        ),
        default=None,
    )
    return first.as_changed if first else None


def has_unused_answers(question: Question) -> bool:
    return bool(_address(question.place or {}, "unused"))


def _was_passed_over(earlier: Earlier, place: Mapping[str, Any]) -> bool:
    """Whether the asker skipped this answer. Another tool call's answer may still be used."""
    is_unused = earlier.place["answered"] in (_address(place, "unused") or ())
    same = (_address(earlier.place, key) == _address(place, key) for key in ("asker", "tool_call"))
    return is_unused and not earlier.row.is_open and any(same)


def _address(place: Mapping[str, Any], key: str) -> Any:
    return place.get("address", {}).get(key)
