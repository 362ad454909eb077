"""What the ledger needs to know about effects that an earlier version of the graph recorded."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from consistency.effects.records import Intent, Slot

# A node's business key for a given state.
KeyOf = Callable[[dict[str, Any]], str]


class FormerKey(NamedTuple):
    """A call's key, as an earlier version would have had it."""

    node_path: str
    # None if a migration since then cannot be worked backwards.
    fields: dict[str, Any] | None


class EarlierVersions(Protocol):
    async def keyed_slots(self, position: str) -> list[Slot]:
        """The slots that an earlier version filled here with an effect that may have happened."""

    async def find(
        self, intent: Intent, node_path: str, key_of: KeyOf, *, is_global: bool
    ) -> int | None:
        """The node's earlier effect whose key fields, once migrated, give the intent's key."""

    async def erased_versions(
        self, intent: Intent, node_path: str, key: dict[str, Any]
    ) -> list[FormerKey]:
        """The key under each earlier version in which erased threads recorded this node."""

    async def by_keys(self, intent: Intent, keys: list[str]) -> int | None:
        """An erased thread's effect that has one of these business keys."""

    async def former_paths(self, node_path: str) -> set[str]:
        """The other names that this node has had."""

    async def is_migrated(self, shape: int | None) -> bool:
        """Whether migrations lie between the schema with this id and the current schema."""

    async def migrated_state(
        self, shape: int | None, node_path: str, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """The state with which a node's effect was recorded, migrated to the current schema."""

    async def migrated(self, effect: int, shape: int | None, node_path: str, result: Any) -> Any:
        """A recorded state update, migrated to the current schema."""
