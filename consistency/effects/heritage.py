"""What the ledger needs to know about effects that an earlier version of the graph recorded."""

from collections.abc import Callable
from typing import Any, Protocol

from consistency.effects.records import Slot

# A node's business key for a given state.
KeyOf = Callable[[dict[str, Any]], str]


class Heritage(Protocol):
    async def keyed_slots(self, position: str) -> list[Slot]:
        """Those that an earlier version filled here, with an effect that may have acted."""

    async def find(
        self, slot: Slot, key: str, node_path: str, key_of: KeyOf, *, is_global: bool
    ) -> int | None:
        """The node's earlier effect whose key fields, once migrated, give this key."""

    async def former_paths(self, node_path: str) -> set[str]:
        """The other names that this node has had."""

    async def migrated(self, effect: int, shape: int | None, node_path: str, result: Any) -> Any:
        """A recorded update of the state, in the present shape."""
