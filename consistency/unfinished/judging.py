"""Whether approved actions have been carried out, judged from the calls made since."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from consistency.base.values.jsonform import to_plain
from consistency.effects.intents import matches_recorded
from consistency.effects.records import EffectKind, Status


class Turn(Enum):
    GOING_ON = auto()
    STOPPED = auto()  # The turn failed, or was cancelled or edited. It may still be resumed.
    COMPLETED = auto()  # The graph has run to its end.
    OVER = auto()  # Another turn has begun.


class Standing(NamedTuple):
    effect: int | None
    is_listed: bool
    is_closed: bool


class Call(NamedTuple):
    effect: int
    name: str
    kind: str
    status: str
    arguments: Any
    run: int
    is_in_later_turn: bool

    @property
    def is_done(self) -> bool:
        return self.status == Status.DONE


@dataclass(frozen=True, kw_only=True)
class Due:
    """See `DueEffect`."""

    id: int
    # The action, and the number of its proposal.
    proposal: tuple[int, int]
    action_name: str
    name: str
    is_declared: bool
    arguments: Any
    # The run that delivers the approval.
    run: int
    is_replaced: bool
    # The thread's state has been edited since.
    is_edited: bool
    turn: Turn
    standing: Standing


def judge(of_turn: list[Due], calls: list[Call], done_later: list[Due]) -> dict[int, Standing]:
    """Map each of a turn's due effects to its new status. `done_later` are from later turns."""
    paired = _pair([due for due in of_turn if due.name and not due.is_replaced], calls)
    carried_out = {due.proposal for due in of_turn if due.id in paired and paired[due.id].is_done}
    standings = {}
    for due in of_turn:
        if due.is_replaced or any(_is_approved_again(due, later) for later in done_later):
            standings[due.id] = Standing(None, False, True)
        elif due.name:
            standings[due.id] = _of_named(due, paired.get(due.id), due.proposal in carried_out)
        else:
            standings[due.id] = _of_unnamed(due, calls)
    return standings


def _of_named(due: Due, call: Call | None, has_done_sibling: bool) -> Standing:
    if call and call.is_done:
        return Standing(call.effect, False, True)
    # Effects that share an approval may be alternatives, such as a card and a transfer.
    is_passed_over = has_done_sibling and due.turn is Turn.COMPLETED and not due.standing.is_listed
    effect = call.effect if call else due.standing.effect
    return _not_done(due, effect, is_due=bool(effect) or (due.is_declared and not is_passed_over))


def _of_unnamed(due: Due, calls: list[Call]) -> Standing:
    """The approval names no effect, so every effect called after it in its turn must be done."""
    own = [call for call in calls if call.run >= due.run and not call.is_in_later_turn]
    # In a completed turn only the last call counts: an earlier failure was worked around.
    counted = own[-1:] if due.turn is Turn.COMPLETED else own
    for tried in (call for call in counted if not call.is_done):
        if not any(_is_redo(due, later, tried) for later in calls):
            return _not_done(due, tried.effect, is_due=True)
    if own:
        return _not_done(due, own[-1].effect, is_due=False)
    # If the graph reached its end unedited and called no effect, then none was due.
    is_passed_over = due.turn is Turn.COMPLETED and not (due.standing.is_listed or due.is_edited)
    return _not_done(due, None, is_due=due.is_declared and not is_passed_over)


def _not_done(due: Due, effect: int | None, *, is_due: bool) -> Standing:
    if is_due:
        return Standing(effect, due.standing.is_listed or due.turn is not Turn.GOING_ON, False)
    return Standing(effect, False, due.turn in (Turn.COMPLETED, Turn.OVER))


def _pair(named: list[Due], calls: list[Call]) -> dict[int, Call]:
    """Each call counts for one approval of its effect. The closest arguments are paired first."""
    by_effect = {call.effect: call for call in calls}
    candidates = [
        (distance, not call.is_done, due.id, number)
        for due in named
        for number, call in enumerate(calls)
        if (distance := _distance(due, call, by_effect.get(due.standing.effect or 0))) is not None
    ]
    paired: dict[int, int] = {}
    for _, _, due_id, number in sorted(candidates):
        if due_id not in paired and number not in paired.values():
            paired[due_id] = number
    return {due_id: calls[number] for due_id, number in paired.items()}


def _distance(due: Due, call: Call, tried: Call | None) -> int | None:
    """How many arguments differ from the approved ones. None if the call is unrelated."""
    if due.standing.is_closed:
        # A closed row keeps its call: -1 sorts ahead of every other candidate.
        return -1 if call.effect == due.standing.effect else None
    if call.name != due.name:
        return None
    if call.is_in_later_turn:
        is_same = _is_as_approved(due, call) or (tried and _is_redo(due, call, tried))
        return 0 if call.is_done and is_same else None
    if call.run < due.run:
        return None
    differing = _compared(due, call).count(False)
    # A node's state may hold other things under the names of the approval's arguments.
    return differing if call.kind == EffectKind.NODE or not differing else None


def _is_as_approved(due: Due, call: Call) -> bool:
    compared = _compared(due, call)
    return bool(compared) and compared.count(True) == len(due.arguments)


def _compared(due: Due, call: Call) -> list[bool]:
    """For each approved argument that the call has too, whether it is equal."""
    approved = due.arguments if isinstance(due.arguments, Mapping) else {}
    given = call.arguments or {}
    return [_is_equal(approved[name], given[name]) for name in approved.keys() & given.keys()]


def _is_redo(due: Due, call: Call, tried: Call) -> bool:
    is_same = call.arguments == tried.arguments or _is_as_approved(due, call)
    return call.is_done and call.name == tried.name and is_same


def _is_approved_again(due: Due, later: Due) -> bool:
    """Whether `later` approves the same thing. Without arguments, that cannot be known."""
    if not (due.arguments and isinstance(due.arguments, Mapping)):
        return False
    is_alike = (due.action_name, due.name) == (later.action_name, later.name)
    return is_alike and matches_recorded(later.arguments, due.arguments)


def _is_equal(approved: Any, recorded: Any) -> bool:
    """Compares loosely, since a tool converts "500" to a number and a dict to a Pydantic model."""
    plain = to_plain(recorded)
    return matches_recorded(approved, recorded) or str(to_plain(approved)) == str(plain)
