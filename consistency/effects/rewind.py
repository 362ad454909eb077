"""The calls that a thread has gone back over, by an edit, a `goto`, a fork or a rollback.

Until the next turn, a call that the same node makes again with the same arguments gets the recorded
outcome of one of these. Each checkpoint carries the list, so a fork, a crash or a rollback finds
the one that held at that step. The calls are named by the ids of their `EffectUse` rows.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

# Its name in a checkpoint.
REWIND = "rewind"


@dataclass(frozen=True)
class Rewind:
    # Calls whose results have left the state, by a fork or a rollback.
    undone: frozenset[int] = frozenset()
    # Calls whose results are still in the state. An edit or a `goto` leads to them again.
    revisited: frozenset[int] = frozenset()
    # The fields which that edit or command changed.
    edited: frozenset[str] = frozenset()
    # No node has run since the fork or rollback, so new input takes the undone turn's place.
    is_fresh: bool = False

    def __bool__(self) -> bool:
        return bool(self.undone or self.revisited)

    @property
    def uses(self) -> frozenset[int]:
        return self.undone | self.revisited

    def undoing(self, uses: Iterable[int]) -> Self:
        return replace(self, undone=self.undone.union(uses), is_fresh=True)

    def revisiting(self, uses: Iterable[int], edited: Iterable[str]) -> Self:
        return replace(self, revisited=self.revisited.union(uses), edited=self.edited.union(edited))

    def without(self, uses: Iterable[int]) -> Self:
        gone = frozenset(uses)
        return replace(self, undone=self.undone - gone, revisited=self.revisited - gone)

    def after(self, source: str | None) -> "Rewind":
        """What remains at a checkpoint of the root graph with this source."""
        if source == "input":
            return Rewind(self.undone, is_fresh=True) if self.is_fresh else Rewind()
        return replace(self, is_fresh=False) if source == "loop" and self.is_fresh else self

    def stamp(self, thread: int, turn: str) -> dict[str, Any]:
        lists = {name: sorted(getattr(self, name)) for name in ("undone", "revisited", "edited")}
        return {"thread": thread, "turn": turn, "is_fresh": self.is_fresh, **lists}

    @classmethod
    def stored_in(cls, checkpoint: Mapping[str, Any], thread: int, turn: str = "") -> Self:
        """A copied or imported thread has none of its source's calls, so it ignores their ids.

        Give `turn` for a subgraph, whose last checkpoint may be from an earlier one.
        """
        stamp = checkpoint.get(REWIND)
        if not stamp or stamp["thread"] != thread or turn not in ("", stamp["turn"]):
            return cls()
        undone, revisited = frozenset(stamp["undone"]), frozenset(stamp["revisited"])
        return cls(undone, revisited, frozenset(stamp["edited"]), stamp["is_fresh"])
