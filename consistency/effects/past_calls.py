"""Matches the calls that a thread has gone back over to new calls, each at most once."""

import threading
from collections import defaultdict

from consistency.effects.places import parse_position
from consistency.effects.records import EffectStore, PastCall, Slot

# The nodes from the root graph down, and the effect's label.
Caller = tuple[tuple[str, ...], str]


class PastCalls:
    def __init__(self, store: EffectStore) -> None:
        self._store = store
        self._uses: frozenset[int] = frozenset()
        self._by_caller: dict[Caller, list[PastCall]] = {}
        self._taken: set[int] = set()
        # Sync tools run in parallel, on threads.
        self._lock = threading.Lock()

    async def like(self, slot: Slot, uses: frozenset[int]) -> list[PastCall]:
        """The untaken calls in `uses` that the slot's node made to the same function."""
        if uses != self._uses:
            by_caller = defaultdict(list)
            for call in await self._store.past_calls(uses):
                by_caller[_caller(call.use.slot)].append(call)
            self._by_caller, self._uses = by_caller, uses
        calls = self._by_caller.get(_caller(slot), ())
        return [call for call in calls if call.use.effect not in self._taken]

    def take(self, call: PastCall) -> bool:
        """Claim a past call. False if a parallel call claimed it first."""
        with self._lock:
            is_free = call.use.effect not in self._taken
            self._taken.add(call.use.effect)
        return is_free


def _caller(slot: Slot) -> Caller:
    """Step numbers are left out, since a rewind shifts them."""
    _, levels = parse_position(slot.position)
    return tuple(level[0] for level in levels), slot.label
