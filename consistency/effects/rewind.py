"""The calls that a thread has gone back over, by an edit, a `goto`, a fork or a rollback.

Until the next turn, if a node repeats one of these calls with the same arguments, it gets the
recorded outcome. Each checkpoint stores the list, so a fork, a crash or a rollback finds the list
as it was at that step. The calls are named by the ids of their `EffectUse` rows.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

# The key under which a checkpoint stores its `Rewind`.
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
    # The thread has gone back over copied or imported steps, whose calls are not in its ledger.
    is_blind: bool = False

    def __bool__(self) -> bool:
        return bool(self.undone or self.revisited or self.is_blind)

    @property
    def uses(self) -> frozenset[int]:
        return self.undone | self.revisited

    def undoing(self, uses: Iterable[int]) -> Self:
        return replace(self, undone=self.undone.union(uses), is_fresh=True)

    def revisiting(self, uses: Iterable[int], edited: Iterable[str]) -> Self:
        return replace(self, revisited=self.revisited.union(uses), edited=self.edited.union(edited))

    def blinded(self, is_blind: bool) -> Self:
        return replace(self, is_blind=self.is_blind or is_blind)

    def without(self, uses: Iterable[int]) -> Self:
        gone = frozenset(uses)
        return replace(self, undone=self.undone - gone, revisited=self.revisited - gone)

    def after(self, source: str | None) -> "Rewind":
        """What remains at a checkpoint of the root graph with this source."""
        if source == "input":
            kept = Rewind(self.undone, is_fresh=True, is_blind=self.is_blind)
            return kept if self.is_fresh else Rewind()
        return replace(self, is_fresh=False) if source == "loop" and self.is_fresh else self

    def stamp(self, thread: int, turn: str) -> dict[str, Any]:
        lists = {name: sorted(getattr(self, name)) for name in ("undone", "revisited", "edited")}
        flags = {"is_fresh": self.is_fresh, "is_blind": self.is_blind}
        return {"thread": thread, "turn": turn, **flags, **lists}

    @classmethod
    def stored_in(cls, checkpoint: Mapping[str, Any], thread: int, turn: str = "") -> Self:
        """Read a checkpoint's rewind. One from another thread (a copy or import) `is_blind`.

        Pass `turn` for a subgraph, whose last checkpoint may be from an earlier turn.
        """
        stamp = checkpoint.get(REWIND)
        if not stamp or turn not in ("", stamp["turn"]):
            return cls()
        if stamp["thread"] != thread:
            return cls(is_fresh=stamp["is_fresh"], is_blind=True)
        undone, revisited = frozenset(stamp["undone"]), frozenset(stamp["revisited"])
        is_blind = stamp.get("is_blind", False)
        return cls(undone, revisited, frozenset(stamp["edited"]), stamp["is_fresh"], is_blind)
