"""What graph authors import. Nothing here needs Django settings, so graph files load anywhere."""

from consistency.approvals.policy import Policy
from consistency.approvals.request import Decision, request_approval
from consistency.checkpoints.pure import pure_node
from consistency.effects.decorators import (
    idempotency_key,
    idempotent_call,
    idempotent_node,
    idempotent_tools,
    llm_node,
)
from consistency.effects.errors import EffectError, NotPerformed, OutcomeUnknown
from consistency.locks.thread_lock import LockLostError, LockTimeoutError, RedisThreadLock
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

__all__ = [
    "AddField",
    "AskAgain",
    "ConvertField",
    "Decision",
    "EffectError",
    "LockLostError",
    "LockTimeoutError",
    "MoveClass",
    "NotPerformed",
    "OutcomeUnknown",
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
