"""What graph authors import. Nothing here needs Django settings, so graph files load anywhere."""

from typing import TYPE_CHECKING, Any

from consistency.approvals.policy import Policy
from consistency.approvals.request import Decision, request_approval
from consistency.base.locks.thread_lock import LockLostError, LockTimeoutError, RedisThreadLock
from consistency.effects.decorators import (
    idempotency_key,
    idempotent_call,
    idempotent_node,
    idempotent_tools,
    llm_node,
)
from consistency.effects.errors import EffectError, NotPerformed, OutcomeUnknown
from consistency.schemas.pure_nodes import pure_node
from consistency.storage.objects.errors import CorruptObject, ParentSuperseded
from consistency.versions.chain import versioned
from consistency.versions.operations import (
    AddField,
    AskAgain,
    ConvertField,
    MoveClass,
    RemoveField,
    RenameField,
    RenameNode,
)

if TYPE_CHECKING:
    from consistency.object_saver.saver import ObjectStoreSaver

__all__ = [
    "AddField",
    "AskAgain",
    "ConvertField",
    "CorruptObject",
    "Decision",
    "EffectError",
    "LockLostError",
    "LockTimeoutError",
    "MoveClass",
    "NotPerformed",
    "ObjectStoreSaver",
    "OutcomeUnknown",
    "ParentSuperseded",
    "Policy",
    "RedisThreadLock",
    "RemoveField",
    "RenameField",
    "RenameNode",
    "idempotency_key",
    "idempotent_call",
    "idempotent_node",
    "idempotent_tools",
    "llm_node",
    "pure_node",
    "request_approval",
    "versioned",
]


def __getattr__(name: str) -> Any:
    """The checkpointer is imported when it is first asked for, since few graph files need it."""
    if name != "ObjectStoreSaver":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from consistency.object_saver.saver import ObjectStoreSaver

    return ObjectStoreSaver
