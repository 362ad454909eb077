"""The changes that a migration is made of.

Each operation converts a whole state, and also a write: a partial update that a task, an input
or a recorded effect is about to apply to the state.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from langgraph.types import Overwrite

from consistency.base.values.codec import encode
from consistency.base.values.errors import UnstorableValue
from consistency.schemas.errors import MigrationFailed

State = dict[str, Any]
# Maps a field to its reducer, or to None if the deployed graph no longer has that reducer.
Reducers = Mapping[str, Callable[[Any, Any], Any] | None]

MISSING: Any = object()


class Operation:
    def whole(self, state: State) -> State:
        return state

    def write(self, write: State, base: State | None, reducers: Reducers) -> State:
        """`base` is the state that the write goes on top of, if that is known."""
        return self.whole(write)

    def view(self, values: State, base: State) -> State:
        """Convert a subgraph's state or a `Send`'s argument, which has some fields of `base`."""
        return self.whole(values)

    def field_after(self, name: str) -> str | None:
        return name

    def node_after(self, name: str) -> str:
        return name


@dataclass(frozen=True)
class AddField(Operation):
    """Give threads that lack the field this value."""

    name: str
    default: Any = dataclasses.field(repr=False)

    def whole(self, state: State) -> State:
        return state if self.name in state else state | {self.name: copy.deepcopy(self.default)}

    def write(self, write: State, base: State | None, reducers: Reducers) -> State:
        return write


@dataclass(frozen=True)
class RemoveField(Operation):
    name: str

    def whole(self, state: State) -> State:
        return {name: value for name, value in state.items() if name != self.name}

    def field_after(self, name: str) -> str | None:
        return None if name == self.name else name


@dataclass(frozen=True)
class RenameField(Operation):
    old: str
    new: str

    def whole(self, state: State) -> State:
        if self.old in state and self.new in state:
            raise MigrationFailed(f"{self.new!r} already holds a value. Remove that field first.")
        return {self.field_after(name): value for name, value in state.items()}

    def field_after(self, name: str) -> str:
        return self.new if name == self.old else name


@dataclass(frozen=True)
class ConvertField(Operation):
    """Replace the field's value, in threads where it has one."""

    name: str
    convert: Callable[[Any], Any] = dataclasses.field(repr=False)

    def whole(self, state: State) -> State:
        if self.name not in state:
            return state
        return state | {self.name: self._converted(state[self.name])}

    def write(self, write: State, base: State | None, reducers: Reducers) -> State:
        converted, reduce = self.whole(write), reducers.get(self.name)
        if reduce and base and self.name in write and self.name in base:
            held = base[self.name]
            expected = self._converted(reduce(held, write[self.name]))
            if not is_same(reduce(self._converted(held), converted[self.name]), expected):
                raise MigrationFailed(
                    f"a write to {self.name!r} is waiting, and converting it by itself gives "
                    "another result than converting the total."
                )
        return converted

    def _converted(self, value: Any) -> Any:
        if isinstance(value, Overwrite):
            return Overwrite(self._converted(value.value))
        return self.convert(copy.deepcopy(value))


@dataclass(frozen=True)
class RenameNode(Operation):
    old: str
    new: str

    def node_after(self, name: str) -> str:
        return self.new if name == self.old else name


@dataclass(frozen=True)
class AskAgain(Operation):
    """The node asks other questions now. It forgets its answers so far, and starts asking anew."""

    node: str


@dataclass(frozen=True)
class MoveClass(Operation):
    """Values stored as `old`, a dotted name such as "shop.models.Order", are read as `new`."""

    old: str
    new: type


@dataclass(frozen=True)
class WholeState(Operation):
    """A plain function of the state. To convert a write, it is run with and without the write."""

    function: Callable[[State], State]

    def __repr__(self) -> str:
        return f"the function {getattr(self.function, '__name__', type(self.function).__name__)}"

    def whole(self, state: State) -> State:
        result = self.function(copy.deepcopy(state))
        if not isinstance(result, Mapping):
            raise MigrationFailed(f"it returned {type(result).__name__}, not the state as a dict.")
        return dict(result)

    def write(self, write: State, base: State | None, reducers: Reducers) -> State:
        if not write:
            return write
        held = base or {}
        try:
            merged = added_up(held, write, reducers)
            before, after = self.whole(held), self.whole(merged)
        except Exception as error:
            raise _unsafe(write, f"it raised {type(error).__name__} on it") from error
        migrated = {
            name: value
            for name, value in after.items()
            if name in write or not is_same(before.get(name, MISSING), value)
        }
        for name in reducers.keys() & {*write, *migrated}:
            was = held.get(name, MISSING), merged.get(name, MISSING)
            now = before.get(name, MISSING), after.get(name, MISSING)
            if not all(map(is_same, was, now)):
                raise _unsafe(write, f"it changes {name!r}, which has a reducer")
            migrated[name] = write[name]
        if before.keys() - after.keys() or (base is None and not is_same(migrated, write)):
            raise _unsafe(write, "its result depends on the rest of the state")
        return migrated

    def view(self, values: State, base: State) -> State:
        shared = {name: value for name, value in values.items() if not base or name in base}
        after = self.whole(base | shared)
        own = {name: value for name, value in values.items() if name not in shared}
        return {k: v for k, v in after.items() if k in shared or k not in base} | own


def is_same(first: Any, second: Any) -> bool:
    """Compare as encoded, since `==` takes 1 for True, fails for NaN, and raises on arrays."""
    if first is second or first is MISSING or second is MISSING:
        return first is second
    with contextlib.suppress(UnstorableValue):
        if encode(first) == encode(second):
            return True
    # Equal dicts and sets may be in another order.
    with contextlib.suppress(ValueError):
        return type(first) is type(second) and bool(first == second)
    return False


def added_up(state: State, write: State, reducers: Reducers) -> State:
    total = state | write
    for name in write.keys() & state.keys() & reducers.keys():
        reduce = reducers[name]
        if reduce is None:
            raise MigrationFailed(f"{name!r} had a reducer, which the graph no longer has.")
        total[name] = reduce(state[name], write[name])
    return total


def _unsafe(write: State, why: str) -> MigrationFailed:
    return MigrationFailed(
        f"it cannot be applied safely to a waiting write of {', '.join(map(repr, sorted(write)))}: "
        f"{why}. Write it with AddField, RenameField, ConvertField or RemoveField."
    )
