"""What graph authors import. Nothing here needs Django settings, so graph files load anywhere."""

from consistency.approvals.request import Decision, request_approval
from consistency.locks.thread_lock import LockLostError, LockTimeoutError, RedisThreadLock

__all__ = [
    "Decision",
    "LockLostError",
    "LockTimeoutError",
    "RedisThreadLock",
    "request_approval",
]
